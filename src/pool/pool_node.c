/*
 * pool_node.c
 *	  Nodes: units of queued work, with their placements, holds and resume values.
 */
#include "postgres.h"

#include "core/timer.h"
#include "core/wait.h"
#include "pool/records.h"

HashedName
run_name(Scope scope, Bytes run)
{
	return make_name(KIND_RUN, scope, run);
}

HashedName
node_name(Scope scope, Bytes run, Bytes node, NameBuffer *buffer)
{
	return make_pair_name(KIND_NODE, scope, run, node, buffer);
}

void
node_touch(Partition *part, WorkNode *node)
{
	timer_arm(part, TIMER_AGE, &node->age, part->now);
}

/* NULL also if the applicant names no node.  Counts as asking about it. */
WorkNode *
node_find(Partition *part, const Applicant *applicant)
{
	NameBuffer buffer;
	HashedName name;
	WorkNode *node;

	if (!is_scheduled(applicant))
		return NULL;
	name = node_name(applicant->scope, applicant->run, applicant->node, &buffer);
	node = entry_find(part, &name);
	if (node != NULL)
		node_touch(part, node);
	return node;
}

/* NULL if memory is full.  If the caller gives it nothing to keep, node_tidy() it. */
static WorkNode *
node_find_or_create(Partition *part, const Applicant *applicant)
{
	WorkNode *node = node_find(part, applicant);
	NameBuffer buffer;
	HashedName name;
	Run *run;

	if (node != NULL)
		return node;
	name = node_name(applicant->scope, applicant->run, applicant->node, &buffer);
	node = entry_create(part, &name, sizeof(WorkNode));
	if (node == NULL)
		return NULL;

	name = run_name(applicant->scope, applicant->run);
	run = entry_find(part, &name);
	if (run == NULL && (run = entry_create(part, &name, sizeof(Run))) != NULL)
		dlist_init(&run->nodes);
	if (run == NULL)
	{
		entry_destroy(part, &node->entry);
		return NULL;
	}
	node->run = run;
	run->nnodes++;
	dlist_push_tail(&run->nodes, &node->run_link);
	node_touch(part, node);
	store_count(&pool_store, METRIC_ENTRIES, 1);
	return node;
}

/* Ends its placement or hold.  The pool stays, but may become evictable. */
static void
detach(Partition *part, WorkNode *node)
{
	Pool *pool = node->pool;

	if (node->standing == STANDING_NONE)
		return;
	dlist_delete(&node->pool_link);
	blob_free(part->arena, &node->branch);
	if (node->standing == STANDING_PLACED)
	{
		timer_disarm(part, TIMER_DEADLINE, &node->placement);
		pool->nplacements--;
		pool_notify(part, pool, false);
	}
	else
	{
		pool->nholds--;
		wake_watchers(&pool_store);
	}
	node->standing = STANDING_NONE;
	node->pool = NULL;
	if (pool->committed.defined)
		pool_tidy(part, pool);
}

void
node_destroy(Partition *part, WorkNode *node)
{
	detach(part, node);
	timer_disarm(part, TIMER_AGE, &node->age);
	blob_free(part->arena, &node->resume);
	dlist_delete(&node->run_link);
	if (--node->run->nnodes == 0)
		entry_destroy(part, &node->run->entry);
	entry_destroy(part, &node->entry);
	store_count(&pool_store, METRIC_ENTRIES, -1);
}

/* Frees it if there is nothing to remember. */
void
node_tidy(Partition *part, WorkNode *node)
{
	if (node->standing == STANDING_NONE && blob_is_null(node->resume) &&
		node->surfaced_at == 0)
		node_destroy(part, node);
}

/* Ends its placement or hold, but not its surfacing cadence.  May free it. */
void
node_stand_down(Partition *part, WorkNode *node)
{
	detach(part, node);
	node_tidy(part, node);
}

/* The same, and its next hold is a new wait. */
void
node_end_wait(Partition *part, WorkNode *node)
{
	node->surfaced_at = 0;
	node_stand_down(part, node);
}

/* NULL, with nothing changed, if memory is full. */
static WorkNode *
attach(Partition *part, Pool *pool, const Applicant *applicant, Standing standing)
{
	WorkNode *node = node_find_or_create(part, applicant);
	Blob branch;

	if (node == NULL)
		return NULL;
	if (!blob_store(part->arena, &branch, applicant->branch))
	{
		node_tidy(part, node);
		return NULL;
	}

	if (node->pool != pool || node->standing != standing)
	{
		/* A wait that has been surfaced goes on from one pass to the next. */
		if (standing == STANDING_PLACED || node->surfaced_at == 0)
			node->since = part->now;
		detach(part, node);
		node->pool = pool;
		node->standing = standing;
		dlist_push_tail(&pool->nodes, &node->pool_link);
		pool->nplacements += standing == STANDING_PLACED;
		pool->nholds += standing == STANDING_HELD;
		pool_tidy(part, pool);
	}
	blob_free(part->arena, &node->branch);
	node->branch = branch;
	node->share = applicant->share;
	node->read_at = part->now;
	return node;
}

/* Makes or renews a placement.  False if memory is full. */
bool
node_place(Partition *part, Pool *pool, const Applicant *applicant, Duration lease)
{
	WorkNode *node = attach(part, pool, applicant, STANDING_PLACED);

	if (node == NULL)
		return false;
	node->surfaced_at = 0;
	timer_arm(part, TIMER_DEADLINE, &node->placement, part->now + lease);
	return true;
}

/* False if memory is full. */
bool
node_hold(Partition *part, Pool *pool, const Applicant *applicant,
		  const Reading *reading)
{
	WorkNode *node = attach(part, pool, applicant, STANDING_HELD);

	if (node == NULL)
		return false;
	node->reading = *reading;
	return true;
}

void
node_timer_fired(Partition *part, TimerKind kind, Timer *timer)
{
	if (kind == TIMER_AGE)
		node_destroy(part, record_of(WorkNode, age, timer));
	else
		node_stand_down(part, record_of(WorkNode, placement, timer));
}

/*
 * Gives the node a resume value, or none.  With keep, only if it has none.  False,
 * with nothing changed, if memory is full.
 */
bool
node_set_resume(Partition *part, const Applicant *applicant, Bytes resume, bool keep)
{
	WorkNode *node =
		resume.data ? node_find_or_create(part, applicant) : node_find(part, applicant);
	bool stored;
	Blob blob;

	if (node == NULL)
		return resume.data == NULL;
	if (keep && !blob_is_null(node->resume))
		return true;
	stored = blob_store(part->arena, &blob, resume);
	if (stored)
	{
		blob_free(part->arena, &node->resume);
		node->resume = blob;
	}
	node_tidy(part, node);
	return stored;
}

static void
carry_resume(const PoolRef *home, const Applicant *applicant, Bytes resume)
{
	for (;; pool_make_room(home))
	{
		bool stored =
			node_set_resume(partition_lock(home->part), applicant, resume, true);

		partition_unlock(home->part);
		if (stored)
			return;
	}
}

/* Forgets the node in one partition, which must not be locked. */
bool
node_forget_in(Partition *part, const HashedName *name)
{
	WorkNode *node;

	if (!entry_may_exist(part, name))
		return false;
	node = entry_find(partition_lock(part), name);
	if (node != NULL)
		node_destroy(part, node);
	partition_unlock(part);
	return node != NULL;
}

/*
 * A node stands in one pool at a time.  If it was last asked about under an identity
 * in another partition, this brings it home.  Call it with nothing locked.
 */
void
node_gather(const PoolRef *home, const Applicant *applicant, bool keep_resume)
{
	NameBuffer buffer;
	HashedName name =
		node_name(applicant->scope, applicant->run, applicant->node, &buffer);

	for (int i = 0; i < NUM_PARTITIONS; i++)
	{
		Partition *part = store_partition(&pool_store, i);
		Bytes resume = NO_BYTES;
		WorkNode *stray;

		if (part == home->part || !entry_may_exist(part, &name))
			continue;
		stray = entry_find(partition_lock(part), &name);
		if (stray != NULL && keep_resume)
			resume = blob_copy(part->arena, stray->resume);
		partition_unlock(part);

		/* Copy first, so that running out of memory loses nothing. */
		if (resume.data != NULL)
			carry_resume(home, applicant, resume);
		if (stray != NULL)
			node_forget_in(part, &name);
	}
}
