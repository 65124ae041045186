/*
 * schedule.c
 *	  Calls for schedulers: admitting nodes, passes, and waiting for room.
 */
#include "postgres.h"

#include "utils/timestamp.h"

#include "core/pg/settings.h"
#include "core/store/wait.h"
#include "pool/records.h"

/* May free the node that it is given, and no other. */
typedef void (*NodeVisitor)(Partition *part, WorkNode *node, void *arg);

typedef struct Pass
{
	NameMap *in_flight;
	int64 dropped;
} Pass;

/* A run's holds, taken together. */
typedef struct Outlook
{
	TimestampTz oldest_reading; /* NEVER if nothing is held */
	bool admissible;
} Outlook;

/* False if memory is full. */
static bool
decide(const PoolRef *ref, const Applicant *applicant, Duration lease,
	   Admission *admission, Reading *hold)
{
	Pool *pool = ref->pool;
	WorkNode *node = node_find(ref->part, applicant);
	bool defined = pool != NULL && visible_limits(pool)->defined;
	Capacity capacity;

	*admission = defined ? ADMISSION_ADMITTED : ADMISSION_UNREAD;
	if (!defined ||
		session_to_resume(ref->part, pool, applicant->branch, applicant->share))
	{
		if (node != NULL)
			node_end_wait(ref->part, node);
		return true;
	}

	capacity = pool_measure(pool);
	if (capacity.admits > 0 || (node_is_placed_in(node, pool) && !capacity.closed))
		return node_place(ref->part, pool, applicant, lease);

	*admission = ADMISSION_HELD;
	*hold = capacity.reading;
	return node_hold(ref->part, pool, applicant, hold);
}

Admission
pool_admit(const Applicant *applicant, Duration lease, Reading *hold, Bytes *resume)
{
	PoolRef ref = pool_ref(applicant->scope, applicant->identity);
	Admission admission;
	WorkNode *node;

	node_gather(&ref, applicant, true);
	for (;; pool_make_room(&ref))
	{
		pool_lock(&ref, false);
		if (decide(&ref, applicant, lease, &admission, hold))
			break;
		pool_unlock(&ref);
	}

	node = admission == ADMISSION_HELD ? NULL : node_find(ref.part, applicant);
	*resume = node ? blob_copy(ref.part->arena, node->resume) : NO_BYTES;
	pool_unlock(&ref);
	return admission;
}

/* Returns the reading that holds the node, or else the present one. */
Reading
pool_requeue(const Applicant *applicant, Bytes resume)
{
	PoolRef ref = pool_ref(applicant->scope, applicant->identity);
	Reading reading;
	WorkNode *node;

	if (!arena_could_hold(ref.part->arena, resume.len, PG_INT32_MAX))
		report_memory_full(&pool_store);
	for (;; pool_make_room(&ref))
	{
		reading = pool_measure(pool_lock_defined(&ref)).reading;
		if (node_set_resume(ref.part, applicant, resume))
			break;
		pool_unlock(&ref);
	}

	node = node_find(ref.part, applicant);
	if (node != NULL && node->pool == ref.pool && node->standing == STANDING_HELD)
		reading = node->reading;
	else if (node != NULL && node_last_stood_in(node, ref.pool))
		node_stand_down(ref.part, node);
	else if (node != NULL)
		node_end_wait(ref.part, node);
	pool_unlock(&ref);

	node_gather(&ref, applicant, false);
	return reading;
}

bool
pool_withdraw(Scope scope, Bytes run, Bytes node)
{
	NameBuffer buffer;
	HashedName name = node_name(scope, run, node, &buffer);
	Partition *part = NULL;
	bool found = false;

	while ((part = next_partition_with(&pool_store, &name, part)) != NULL)
	{
		WorkNode *record = entry_find(partition_lock(part), &name);

		if (record != NULL)
			node_destroy(part, record);
		partition_unlock(part);
		found |= record != NULL;
	}
	return found;
}

static void
visit_run(Scope scope, Bytes run, NodeVisitor visitor, void *arg)
{
	HashedName name = run_name(scope, run);
	Partition *part = NULL;

	while ((part = next_partition_with(&pool_store, &name, part)) != NULL)
	{
		Run *record = entry_find(partition_lock(part), &name);
		dlist_node *link = record ? record->nodes.head.next : NULL;

		/* The last node may take the run along, so count instead of looking. */
		for (int32 left = record ? record->nnodes : 0; left > 0; left--)
		{
			WorkNode *node = dlist_container(WorkNode, run_link, link);

			link = link->next;
			visitor(part, node, arg);
		}
		partition_unlock(part);
	}
}

static Bytes
own_name(Partition *part, const WorkNode *node)
{
	Bytes run;
	Bytes name;

	split_pair(entry_copy_name(part, &node->entry), &run, &name);
	return name;
}

static void
start_pass(Partition *part, WorkNode *node, void *arg)
{
	Pass *pass = arg;
	HashedName name = make_name(0, 0, own_name(part, node));
	bool listed = name_map_find(pass->in_flight, &name) != NULL;

	if (listed)
		node_touch(part, node);
	if (listed && node->standing == STANDING_PLACED)
		return;
	pass->dropped += node->standing == STANDING_PLACED;
	node_stand_down(part, node);
}

int64
pool_begin_pass(Scope scope, Bytes run, const Bytes *in_flight, int count)
{
	HashedName *names = palloc(count * sizeof(HashedName));
	Pass pass = {0};

	for (int i = 0; i < count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		names[i] = make_name(0, 0, in_flight[i]);
		if (name_map_find(pass.in_flight, &names[i]) == NULL)
			name_map_add(&pass.in_flight, CurrentMemoryContext, &names[i]);
	}
	visit_run(scope, run, start_pass, &pass);
	return pass.dropped;
}

static void
consider_hold(Partition *part, WorkNode *node, void *arg)
{
	Outlook *outlook = arg;
	Bytes branch;

	if (node->standing != STANDING_HELD)
		return;
	outlook->oldest_reading = Min(outlook->oldest_reading, node->read_at);
	outlook->admissible |= pool_measure(node->pool).admits > 0;
	if (outlook->admissible || !node->share || blob_is_null(node->branch))
		return;

	branch = blob_copy(part->arena, node->branch);
	outlook->admissible = session_to_resume(part, node->pool, branch, true) != NULL;
	pfree(unconstify(char *, branch.data));
}

static Outlook
run_outlook(Scope scope, Bytes run)
{
	Outlook outlook = {.oldest_reading = NEVER};

	visit_run(scope, run, consider_hold, &outlook);
	return outlook;
}

/* False if nothing is held. */
bool
pool_next_read(Scope scope, Bytes run, Duration *sleep)
{
	Outlook outlook = run_outlook(scope, run);
	Duration left;

	if (outlook.oldest_reading == NEVER)
		return false;
	left = outlook.oldest_reading + setting_duration(pool_poll) - GetCurrentTimestamp();
	*sleep = outlook.admissible ? 0 : Max(left, 0);
	return true;
}

bool
pool_wait(Scope scope, Bytes run, Duration wait)
{
	TimestampTz deadline = wait_deadline(wait);

	for (;;)
	{
		Outlook outlook;

		watch_store(&pool_store);
		outlook = run_outlook(scope, run);
		if (outlook.admissible || outlook.oldest_reading == NEVER ||
			GetCurrentTimestamp() >= deadline)
		{
			stop_waiting();
			return outlook.admissible;
		}
		wait_for_store(&pool_store, deadline);
	}
}

static void
surface(Partition *part, WorkNode *node, void *arg)
{
	List **due = arg;
	HeldNode *held;

	if (node->standing != STANDING_HELD ||
		(node->surfaced_at != 0 &&
		 part->now < node->surfaced_at + setting_duration(pool_surface_every)))
		return;
	held = palloc(sizeof(HeldNode));
	*held = (HeldNode){own_name(part, node), entry_copy_name(part, &node->pool->entry),
					   node->reading};
	*due = lappend(*due, held);
	node->surfaced_at = part->now;
}

static int
compare_held(const ListCell *a, const ListCell *b)
{
	Bytes left = ((HeldNode *) lfirst(a))->node;
	Bytes right = ((HeldNode *) lfirst(b))->node;
	int order = memcmp(left.data, right.data, Min(left.len, right.len));

	return order != 0 ? order : (int) left.len - (int) right.len;
}

/* A list of HeldNode, by name. */
List *
pool_surface_waits(Scope scope, Bytes run)
{
	List *due = NIL;

	visit_run(scope, run, surface, &due);
	list_sort(due, compare_held);
	return due;
}
