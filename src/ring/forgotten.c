/*
 * forgotten.c
 *	  Ids that were forgotten, but whose pending touches have yet to be dropped.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "ring/forgotten.h"

typedef struct ForgottenId
{
	HashedName id;
	int64 last_order; /* touches after this one count again */
} ForgottenId;

void
forgotten_add(Forgotten **set, Bytes id, int64 last_order)
{
	HashedName name = make_name(0, 0, id);
	ForgottenId *entry;

	if (*set == NULL)
	{
		MemoryContext context = AllocSetContextCreate(
			TopTransactionContext, "morphreg forgotten ids", ALLOCSET_SMALL_SIZES);

		*set = MemoryContextAllocZero(context, sizeof(Forgotten));
		(*set)->context = context;
	}
	entry = name_map_find((*set)->ids, &name);
	if (entry == NULL)
	{
		entry = named_alloc((*set)->context, sizeof(ForgottenId), &name);
		name_map_add(&(*set)->ids, (*set)->context, &entry->id);
	}
	entry->last_order = last_order;
	(*set)->ncalls++;
}

bool
forgotten_covers(const Forgotten *set, Bytes id, int64 order)
{
	HashedName name = make_name(0, 0, id);
	ForgottenId *entry = name_map_find(set->ids, &name);

	return entry != NULL && order <= entry->last_order;
}

void
forgotten_free(Forgotten **set)
{
	if (*set != NULL)
		MemoryContextDelete((*set)->context);
	*set = NULL;
}
