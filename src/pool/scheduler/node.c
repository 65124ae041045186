/*
 * node.c
 *	  Nodes: units of queued work, with their placements, holds and resume values.
 */
#include "postgres.h"

#include "core/store/timer.h"
#include "core/store/wait.h"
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

static HashedName
applicant_node_name(const Applicant *applicant, NameBuffer *buffer)
{
	return node_name(applicant->scope, applicant->run, applicant->node, buffer);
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
	name = applicant_node_name(applicant, &buffer);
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
	name = applicant_node_name(applicant, &buffer);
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
		if (!node_last_stood_in(node, pool))
			node->surfaced_at = 0;

		/* A wait that has been surfaced goes on from one pass to the next. */
		if (standing == STANDING_PLACED || node->surfaced_at == 0)
			node->since = part->now;
		detach(part, node);
		node->pool = pool;
		node->pool_hash = pool->entry.hash;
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
	WorkNode *node = kind == TIMER_AGE ? record_of(WorkNode, age, timer)
									   : record_of(WorkNode, placement, timer);

	if (kind != TIMER_AGE)
		node_stand_down(part, node);
	else if (node->standing == STANDING_PLACED)
		node_touch(part, node); /* its lease is a promise, and what waiters sleep by */
	else
		node_destroy(part, node);
}

/* Gives the node a resume value, or none.  False, with no change, if memory is full. */
bool
node_set_resume(Partition *part, const Applicant *applicant, Bytes resume)
{
	WorkNode *node =
		resume.data ? node_find_or_create(part, applicant) : node_find(part, applicant);
	bool stored;
	Blob blob;

	if (node == NULL)
		return resume.data == NULL;
	stored = blob_store(part->arena, &blob, resume);
	if (stored)
	{
		blob_free(part->arena, &node->resume);
		node->resume = blob;
	}
	node_tidy(part, node);
	return stored;
}

/* For a node that may have moved to another identity.  Call it with nothing locked. */
void
node_clear_resume_elsewhere(const Partition *home, const Applicant *applicant)
{
	NameBuffer buffer;
	HashedName name = applicant_node_name(applicant, &buffer);
	Partition *part = NULL;

	while ((part = next_partition_with(&pool_store, &name, part)) != NULL)
		if (part != home)
		{
			node_set_resume(partition_lock(part), applicant, NO_BYTES);
			partition_unlock(part);
		}
}

/* Both partitions are locked, and share an arena.  False if memory is full. */
static bool
hand_over_resume(Partition *home, const Applicant *applicant, WorkNode *stray)
{
	WorkNode *node;

	if (blob_is_null(stray->resume))
		return true;
	node = node_find_or_create(home, applicant);
	if (node != NULL && blob_is_null(node->resume))
	{
		node->resume = stray->resume;
		stray->resume = NO_BLOB;
	}
	return node != NULL;
}

/* Forgets the node in another partition, if it is there.  False if memory is full. */
static bool
gather_from(Partition *away, Partition *home, const HashedName *name,
			const Applicant *applicant, bool keep_resume)
{
	WorkNode *stray;
	bool done;

	partitions_lock(home, away);
	stray = entry_find(away, name);
	done = stray == NULL || !keep_resume || hand_over_resume(home, applicant, stray);
	if (done && stray != NULL)
		node_destroy(away, stray);
	partitions_unlock(home, away);
	return done;
}

/*
 * A node stands in one pool at a time.  If it was last asked about under an identity
 * in another partition, this brings it home.  Call it with nothing locked.
 */
void
node_gather(const PoolRef *home, const Applicant *applicant, bool keep_resume)
{
	NameBuffer buffer;
	HashedName name = applicant_node_name(applicant, &buffer);
	Partition *part = NULL;

	while ((part = next_partition_with(&pool_store, &name, part)) != NULL)
	{
		if (part == home->part)
			continue;
		while (!gather_from(part, home->part, &name, applicant, keep_resume))
			pool_make_room(home);
	}
}
