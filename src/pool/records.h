/*
 * records.h
 *	  Pools in shared memory.  Everything about a pool is in its identity's partition,
 *	  and needs that lock.
 */
#ifndef MORPHREG_POOL_RECORDS_H
#define MORPHREG_POOL_RECORDS_H

#include "core/durable/claim.h"
#include "core/store/eviction.h"
#include "pool/pool.h"

#define POOL_BLOCK_SIZE 256

enum
{
	/* Named within a scope. */
	KIND_POOL,
	KIND_RUN,
	KIND_NODE,

	/* Named within a pool. */
	KIND_SLOT,
	KIND_BRANCH,
	KIND_SHARED_SESSION,
	KIND_SESSION
};

enum
{
	METRIC_WAITING = FIRST_OWN_METRIC,
	METRIC_OPENED,
	METRIC_EXHAUSTED
};

/* The parts of a ticket's or an arrival's packed labels. */
enum
{
	LABEL_NODE,
	LABEL_RUN,
	LABEL_BRANCH,
	NUM_LABELS
};

typedef struct Limits
{
	int32 size;
	int32 overflow; /* or UNLIMITED */
	bool defined;
	bool dropped; /* at some point in the claimant's transaction */
} Limits;

/*
 * The limits are a cache of the table "pools".  A pool that is not defined has a
 * record only for as long as something refers to it.
 */
typedef struct Pool
{
	Entry entry;
	Limits committed;
	Limits draft;			/* what the claimant sees */
	TimestampTz dropped_at; /* if the draft says so */
	Claim claim;
	int32 nslots;
	int32 nidle;
	int32 nmaintaining;
	int32 noverflow;
	int32 nplacements;
	int32 nholds;
	int32 nclaimants; /* sessions opened under the claim */
	int32 narrivals;
	int32 nbranches;
	int32 numbered; /* the slots from 1 to this all exist */
	bool pinned;	/* against being freed under the caller */
	MinHeap idle_by_number;
	MinHeap idle_by_maintenance;
	dlist_head sessions;
	dlist_head nodes;	 /* placed or held */
	dlist_head arrivals; /* waiters, first come first */
	dlist_head branches; /* least recently used first */
	QueueNode disuse;	 /* while nothing would be lost with it but warm slots */
} Pool;

/* Named by its number. */
typedef struct Slot
{
	Entry entry;
	MinHeapNode by_number;
	MinHeapNode by_maintenance;
	TimestampTz maintained_at;
	int32 number;
	bool idle;
	bool warm;
} Slot;

/* If it is shared, named by its branch. */
typedef struct Session
{
	Entry entry;
	Handle handle; /* its fence */
	Holders holders;
	Pool *pool;
	Slot *slot; /* NULL for overflow */
	dlist_node link;
	Claim opened_under;
	bool maintenance;
} Session;

typedef struct PoolTicket
{
	Ticket ticket;
	TimestampTz since;
	Blob labels;
	int32 pid;
} PoolTicket;

/* A caller that waits in pool_open. */
typedef struct Arrival
{
	dlist_node link;
	TimestampTz since;
	Blob labels;
	int32 pid;
	bool is_claimant; /* it sees the draft's limits */
} Arrival;

/* A run's nodes in one partition. */
typedef struct Run
{
	Entry entry;
	dlist_head nodes;
	int32 nnodes;
} Run;

typedef enum Standing
{
	STANDING_NONE,
	STANDING_PLACED,
	STANDING_HELD
} Standing;

/* Named by (run, node), in the partition of the identity last asked about. */
typedef struct WorkNode
{
	Entry entry;
	Run *run;
	dlist_node run_link;
	Pool *pool; /* NULL with no standing */
	dlist_node pool_link;
	Timer placement; /* its lease */
	Timer age;		 /* when it was last asked about */
	Blob resume;
	Blob branch;
	Reading reading; /* that holds it */
	TimestampTz read_at;
	TimestampTz since;		 /* it has had this standing */
	TimestampTz surfaced_at; /* 0 if not yet, in this wait */
	uint32 pool_hash;		 /* of the identity that it last stood in */
	uint8 standing;
	bool share;
} WorkNode;

/* One call's hold on a pool. */
typedef struct PoolRef
{
	HashedName name;
	Partition *part;
	Pool *pool; /* valid while locked; NULL if there is no record */
} PoolRef;

static inline const Limits *
visible_limits(const Pool *pool)
{
	return claimed_by_me(&pool->claim) ? &pool->draft : &pool->committed;
}

static inline Session *
session_of(const Ticket *ticket)
{
	return record_of(Session, holders, ticket->holders);
}

/* A node without a run is only a label. */
static inline bool
is_scheduled(const Applicant *applicant)
{
	return applicant->node.len > 0 && applicant->run.len > 0;
}

static inline bool
node_is_placed_in(const WorkNode *node, const Pool *pool)
{
	return node != NULL && node->pool == pool && node->standing == STANDING_PLACED;
}

/* A wait in another identity is a new one, whether or not the node had to move. */
static inline bool
node_last_stood_in(const WorkNode *node, const Pool *pool)
{
	return node->pool_hash == pool->entry.hash;
}

/* pool.c */
extern PoolRef pool_ref(Scope scope, Bytes identity);
extern bool pool_lock(PoolRef *ref, bool even_if_undefined);
extern Pool *pool_lock_defined(PoolRef *ref);
extern void pool_unlock(PoolRef *ref);
extern void pool_make_room(const PoolRef *ref);
extern Capacity pool_measure_as(const Pool *pool, bool claimant);
extern Capacity pool_measure(const Pool *pool);
extern Capacity pool_measure_for_placed(const WorkNode *node);
extern int32 slots_to_keep(const Pool *pool);
extern void pool_notify(Partition *part, Pool *pool, bool everyone);
extern void pool_tidy(Partition *part, Pool *pool);
extern void pool_forget_nodes(Partition *part, Pool *pool, TimestampTz until);
extern void pool_forget_slots(Partition *part, Pool *pool);

/* define.c */
extern struct TableSpec pools;
extern Limits read_definition(Bytes identity);

/* slot.c */
extern Slot *slot_take(Partition *part, Pool *pool, const Reading *reading,
					   Bytes branch);
extern Slot *slot_take_for_maintenance(Pool *pool, TimestampTz not_since);
extern void slot_return(Partition *part, Pool *pool, Slot *slot);
extern void slots_trim(Partition *part, Pool *pool, int32 keep);
extern void branch_remember(Partition *part, Pool *pool, Bytes branch,
							const Slot *slot);
extern void branches_trim(Partition *part, Pool *pool, int32 keep);

/* session.c */
extern Bytes applicant_labels(const Applicant *applicant);
extern PoolTicket *pool_ticket_alloc(Partition *part, Bytes labels);
extern void pool_ticket_free(Partition *part, PoolTicket *ticket);
extern Session *session_to_resume(Partition *part, Pool *pool, Bytes branch,
								  bool share);
extern Session *session_alloc(Partition *part, Pool *pool, Bytes shared_branch);
extern void session_start(Partition *part, Session *session, Slot *slot,
						  bool maintenance);
extern void session_ticket_gone(Partition *part, Ticket *ticket);
extern bool sessions_have_tickets(Pool *pool);
extern int64 sessions_evict(Partition *part, Pool *pool);

/* node.c */
extern HashedName run_name(Scope scope, Bytes run);
extern HashedName node_name(Scope scope, Bytes run, Bytes node, NameBuffer *buffer);
extern WorkNode *node_find(Partition *part, const Applicant *applicant);
extern void node_touch(Partition *part, WorkNode *node);
extern void node_tidy(Partition *part, WorkNode *node);
extern bool node_set_resume(Partition *part, const Applicant *applicant, Bytes resume);
extern void node_clear_resume_elsewhere(const Partition *home,
										const Applicant *applicant);
extern bool node_place(Partition *part, Pool *pool, const Applicant *applicant,
					   Duration lease);
extern bool node_hold(Partition *part, Pool *pool, const Applicant *applicant,
					  const Reading *reading);
extern void node_stand_down(Partition *part, WorkNode *node);
extern void node_end_wait(Partition *part, WorkNode *node);
extern void node_destroy(Partition *part, WorkNode *node);
extern void node_timer_fired(Partition *part, TimerKind kind, Timer *timer);
extern void node_gather(const PoolRef *home, const Applicant *applicant,
						bool keep_resume);

#endif
