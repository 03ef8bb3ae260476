/* From this trainer's gradient to the step's verdict. Each group is passed on as backward finishes it. */
#pragma once

#include "collective/nccl.h"
#include "engine.h"
#include "placement.h"
#include "shards.h"

/* The first three are the option's choices. */
typedef enum {
    ROUTE_AUTO,
    ROUTE_HOST,  /* the averager sums, in shared memory: where a CPU's gradient lives, and a GPU's is copied to */
    ROUTE_NCCL,  /* the trainers sum among themselves, and the averager sees only figures */
    ROUTE_ALONE, /* a lone trainer works the verdict out itself, and waits for nobody */
    /* ZeRO, offload and tensor parallelism: nn/traffic.h sums into each owner's planes, and the averager, if there is
     * one, sees only figures */
    ROUTE_TEAM,
} reduce_route;

#define ROUTE_CHOICES "auto|host|nccl"

typedef struct {
    const parameter_group *group;
    gpu_mark *copied;
} pending_bucket;

typedef struct {
    stage *stage;
    layout *layout;
    reduce_route route;
    bool shares_gpu, teams_use_nccl;
    bool contributes; /* to a swarm, so the sum behind a verdict is of no use to it */
    bool is_lone;     /* there, so it takes the norm as it would outside one */
    port *averager;   /* NULL when alone */
    engine *engine;
    int64_t step;
    int64_t round;                           /* the averager's answers so far */
    json_t *unanswered;                      /* this round's messages, for an averager that restarts */
    double *square_sum, *fetched_square_sum; /* on the device, and on the host */
    nccl_group *nccl;                        /* all trainers of all hosts; under ROUTE_TEAM, those of this rank */
    shards shards;                           /* under ROUTE_TEAM, with several hosts that each hold the whole state */
    VECTOR(pending_bucket) pending;          /* this step's, on their way from a GPU to the segment */
    size_t announced;
    const float *sum; /* the averager's, once it is known */
    gradient_listener listener;
    double waited_seconds;
} reducer;

/* Settles the route. */
bool reducer_init(reducer *self, layout *laid_out, reduce_route wanted, const placement *where, error *err);
/* Where the gradient must live: in *shared, or on the device if that is NULL. */
bool reducer_prepare(reducer *self, engine *of, float **shared, error *err);
/* After go, before any team is used: the trainers learn through the averagers where their like listen. */
bool reducer_bridge_hosts(reducer *self, error *err);
/* After that, and after the last verdict. */
void reducer_join(reducer *self);
void reducer_leave(reducer *self);

/* Around the engine_run of `step`. The listener may be NULL. */
const gradient_listener *reducer_begin(reducer *self, int64_t step);
void reducer_end(reducer *self);

/* Both take over this trainer's summary (collective/verdict.h) and return a new reference. The first follows
 * engine_collect. */
json_t *reducer_verdict(reducer *self, json_t *summary, double clip);
json_t *reducer_total(reducer *self, int64_t step, const char *split, json_t *summary);

/* In a swarm: takes over the fields of the question `next`, and returns the averager's order. */
json_t *reducer_order(reducer *self, int64_t step, json_t *question);
/* Brings what the averager has left in its segment to where the second finds it, on the device. */
void reducer_take_sum(reducer *self);
const float *reducer_sum(const reducer *self);

/* The summed gradient on the device, flat, from the verdict until the update; NULL if it lies in the store's planes. */
const float *reducer_gradient(const reducer *self);
