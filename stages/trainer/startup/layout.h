/* How the work is laid over this host's trainers: `replicas` copies of the model, each split over `tensor_parallel`
 * neighbouring processes, and what of its state each one holds. docs/sharding.md describes the keys. */
#pragma once

#include "models/model.h"
#include "parallel/process_group.h"
#include "stages/trainer/reduce/averager_client.h"

enum { OFFLOAD_AUTO = OFFLOAD_ALL + 1 };
enum { RECOMPUTE_FALSE, RECOMPUTE_TRUE, RECOMPUTE_AUTO };
enum { TABLE_HOME_AUTO = TABLE_IN_FILES + 1 };

typedef struct {
    int64_t zero, tensor_parallel, recompute_layers, chunk_tokens, offload_blocks, offload_inputs;
    int recompute, offload, offload_embedding;
    const char *device_memory;
    int64_t limit_bytes; /* from layout_check: device_memory, or 0 */
} layout_settings;

extern const option layout_options[];
bool layout_check(layout_settings *settings, error *err);
const char *layout_offload_name(offload_level level);

/* What a memory plan needs to know of a layout. */
typedef struct {
    sharding sharding;
    parallel_rank tensor;
    memory_savings savings;
    int hosts;
    bool across; /* `sharding` is over the replicas of all of them */
} layout_shape;

/* How many hosts hold one copy of the state between them. */
static inline int layout_sharing_hosts(const layout_shape *shape) {
    return shape->across ? shape->hosts : 1;
}

/* On this host. */
static inline int layout_processes(const layout_shape *shape) {
    return shape->sharding.replica.size / layout_sharing_hosts(shape) * shape->tensor.size;
}

/* Host 0's shape under run.shard_across_hosts, from that without. */
layout_shape layout_across(layout_shape shape);

/* Whether the trainers sum their gradients among themselves, so that the averager sees only figures. */
bool layout_sums_itself(const layout_shape *shape);

/* The key that makes them do so. */
static inline const char *layout_sharding_key(const layout_shape *shape) {
    return shape->tensor.size > 1 ? "tensor_parallel" : shape->sharding.offload ? "offload" : "zero";
}

/* For the `start` record. */
json_t *layout_describe(const layout_shape *shape);

/* The names of a process group's ranks, for saying whom a trainer waits for. */
typedef struct {
    struct layout *layout;
    int first, stride; /* among `names` */
} rank_names;

typedef struct layout {
    stage *stage;
    layout_shape shape;
    bool is_lead;          /* the one trainer that sends the run's records and warnings, and reads its clocks */
    parallel_rank replica; /* among this host's */
    /* NULL where there is nobody else, and all of them if the averager sums. The first two are of all who hold one copy
     * of the state between them. */
    process_group *everyone, *replicas, *tensor_group;
    process_group *all_trainers; /* the trainers of all hosts, for a model that `tracks`; else `everyone` */
    bool tracks;
    int64_t process_group_bytes; /* of the common segment, from its start */

    bridge *bridge; /* to this rank on the other hosts, if a process group needs one */

    process_group *here; /* this host's trainers */
    VECTOR(process_group *) process_groups, nests;
    rank_names rank_names[4];
    text_list names; /* of this host's trainers, and then of the hosts */
    double waited_seconds;
} layout;

/* The shape has no savings yet, and only the offload that is given. Waits for nobody. A model that `tracks` running
 * statistics pools them among the trainers under any layout. */
bool layout_open(layout *self, stage *owner, const layout_settings *settings, device *on, bool tracks, error *err);
/* Once the memory is planned: takes the shape, and opens or drops the process groups as that needs. */
bool layout_settle(layout *self, const layout_shape *chosen, device *on, error *err);
/* After go, before any process group is used. With the first, the trainers learn where their like on other hosts
 * listen. */
bool layout_bridge_hosts(layout *self, averager_client *averagers, error *err);
bool layout_use_nccl(layout *self, bool shares_gpu, error *err);
void layout_close(layout *self);

/* Whether this process takes part in what is about the whole state, such as its hash: all of a process group, or else
 * the first.
 */
static inline bool layout_holds_state(const layout *self) {
    return self->everyone || self->stage->rank == 0;
}

/* Whether there are other hosts, each of which holds the whole state too. */
static inline bool layout_has_other_copies(const layout *self) {
    return self->shape.hosts > 1 && !self->shape.across;
}

/* This trainer's replica among those of all hosts, each of which has the same shape. */
static inline parallel_rank layout_replica_in_run(const layout *self) {
    const parallel_rank here = self->replica;
    return (parallel_rank){self->stage->host_rank * here.size + here.rank, self->stage->hosts * here.size};
}

/* Each of these returns once `everyone` has called it. The sums are in rank order. The last is about this host alone,
 * so it can be used before go. */
void layout_meet(layout *self);
double layout_sum(layout *self, double term);
uint64_t layout_sum_bits(layout *self, uint64_t term);
int64_t layout_greatest(layout *self, int64_t value);
/* Also waits for what the process groups have queued on a GPU, with a deadline. */
void layout_await(layout *self);

double layout_take_waited_seconds(layout *self);
