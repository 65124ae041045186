/*
 * instance.c
 *	  The directory's records: making, filing and freeing them.
 */
#include "postgres.h"

#include "core/store/wait.h"
#include "core/ticket/lifetime.h"
#include "directory/instance.h"

StaticAssertDecl(sizeof(Instance) <= DIRECTORY_BLOCK_SIZE &&
					 sizeof(Ticket) <= DIRECTORY_BLOCK_SIZE,
				 "every record must fit in a block");

HashedName
census_name(Scope scope)
{
	return make_name(KIND_CENSUS, scope, bytes_of("", 0));
}

HashedName
type_name(Scope scope, Bytes type)
{
	return make_name(KIND_TYPE, scope, type);
}

static void
free_census_if_empty(Partition *part, Census *census)
{
	if (census->ninstances == 0)
		entry_destroy(part, &census->entry);
}

static TypeGroup *
create_group(Partition *part, const HashedName *name)
{
	HashedName database = census_name(name->space);
	Census *census = entry_find(part, &database);
	TypeGroup *group;

	if (census == NULL)
		census = entry_create(part, &database, sizeof(Census));
	if (census == NULL)
		return NULL;
	group = entry_create(part, name, sizeof(TypeGroup));
	if (group == NULL)
	{
		free_census_if_empty(part, census);
		return NULL;
	}
	group->census = census;
	dlist_init(&group->filed);
	return group;
}

/*
 * An instance with no state and no tickets: filed, or private if the name's key is
 * empty.  NULL if memory is full.
 */
Instance *
instance_alloc(Partition *part, const HashedName *name, int64 id)
{
	Instance *instance = entry_create(part, name, sizeof(Instance));
	HashedName group_name;
	TypeGroup *group;
	Bytes type;
	Bytes key;

	if (instance == NULL)
		return NULL;
	split_pair(name->bytes, &type, &key);
	group_name = type_name(name->space, type);
	group = entry_find(part, &group_name);
	if (group == NULL)
		group = create_group(part, &group_name);
	if (group == NULL)
	{
		entry_destroy(part, &instance->entry);
		return NULL;
	}

	instance->group = group;
	group->ninstances++;
	group->census->ninstances++;
	dlist_init(&instance->holders.tickets);
	handle_add(part, &instance->handle, HANDLE_RECORD, id);
	if (key.len > 0)
	{
		instance->filing = FILING_FILED;
		dlist_push_tail(&group->filed, &instance->filed_link);
	}
	else
		entry_hide(part, &instance->entry, KIND_KEYLESS, id);
	return instance;
}

void
instance_free(Partition *part, Instance *instance)
{
	TypeGroup *group = instance->group;
	Census *census = group->census;

	wake_waiters(part, channel_of(&instance->holders));
	if (instance->filing == FILING_FILED)
		dlist_delete(&instance->filed_link);
	handle_remove(part, &instance->handle);
	blob_free(part->arena, &instance->state);
	blob_free(part->arena, &instance->owner);
	entry_destroy(part, &instance->entry);

	if (--group->ninstances == 0)
		entry_destroy(part, &group->entry);
	census->ninstances--;
	free_census_if_empty(part, census);
}

static void
give_up_key(Partition *part, Instance *instance)
{
	instance->filing = FILING_UNFILED;
	entry_hide(part, &instance->entry, KIND_KEYLESS, instance_id(instance));
}

/* A guard cannot stop this, but it does put off the successor. */
void
instance_unfile(Partition *part, Instance *instance)
{
	if (instance->filing != FILING_FILED)
		return;
	dlist_delete(&instance->filed_link);
	if (instance->holders.guarded > 0)
		instance->filing = FILING_FENCED;
	else
		give_up_key(part, instance);
	wake_waiters(part, channel_of(&instance->holders));
}

/* May this transaction file another instance under this one's key? */
bool
instance_yield_key(Partition *part, Instance *instance)
{
	if (instance->filing == FILING_FENCED && !guarded_by_others(&instance->holders))
		give_up_key(part, instance);
	return instance->filing == FILING_UNFILED;
}

void
instance_poison(Partition *part, Instance *instance)
{
	instance->hydration = HYDRATION_POISONED;
	store_count(&directory_store, METRIC_POISONED, 1);
	wake_waiters(part, channel_of(&instance->holders));
}

/* Returns it, of whatever database, with its partition locked; or NULL, unlocked. */
Instance *
instance_lock(int64 id, Partition **part)
{
	Handle *handle = handle_lock(&directory_store, HANDLE_RECORD, id, part);

	return handle ? record_of(Instance, handle, handle) : NULL;
}
