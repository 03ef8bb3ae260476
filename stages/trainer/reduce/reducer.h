/* From this trainer's gradient to the step's verdict. Each group is passed on as backward finishes it. */
#pragma once

#include "parallel/nccl.h"
#include "shards.h"
#include "stages/trainer/loop/engine.h"
#include "stages/trainer/startup/placement.h"

/* The first three are the option's choices. */
typedef enum {
    ROUTE_AUTO,
    ROUTE_HOST,  /* the averager sums, in shared memory: where a CPU's gradient lives, and a GPU's is copied to */
    ROUTE_NCCL,  /* the trainers sum among themselves, and the averager sees only figures */
    ROUTE_ALONE, /* a lone trainer works the verdict out itself, and waits for nobody */
    /* ZeRO, offload and tensor parallelism: nn/store/shard_prefetch.h sums into each owner's state slots, and the
     * averager, if there is one, sees only figures */
    ROUTE_PROCESS_GROUP,
} reduce_route;

#define ROUTE_CHOICES "auto|host|nccl"

typedef struct {
    const parameter_group *group;
    stream_mark *copied;
} pending_bucket;

typedef struct {
    stage *stage;
    layout *layout;
    averager_client *averager_client;
    reduce_route route;
    bool shares_gpu, process_groups_use_nccl;
    port *averager; /* NULL when alone */
    engine *engine;
    nccl_group *nccl; /* all trainers of all hosts; under ROUTE_PROCESS_GROUP, those of this rank */
    shards shards;    /* under ROUTE_PROCESS_GROUP, with several hosts that each hold the whole state */

    /* The owner's to set, under ROUTE_HOST. */
    bool leaves_sum;    /* no update follows a verdict, so the sum behind it is not fetched */
    bool norms_its_own; /* its gradient is the whole sum, so it takes the norm, which then has a lone run's bits */

    /* The step under way. */
    int64_t step;
    double *square_sum, *fetched_square_sum; /* on the device, and on the host */
    VECTOR(pending_bucket) pending;          /* on their way from a GPU to the segment */
    size_t announced;                        /* of those */
    const float *sum;                        /* the averager's, once it is known */
    gradient_listener listener;
} reducer;

/* ---- reducer_setup.c ---- */

/* Settles the route. */
bool reducer_init(reducer *self, layout *laid_out, averager_client *averager, reduce_route wanted,
                  const placement *where, error *err);
/* Where the gradient must live: in *shared, or on the device if that is NULL. */
bool reducer_prepare(reducer *self, engine *of, float **shared, error *err);
/* Before the first step, and after the last verdict. */
void reducer_join(reducer *self);
void reducer_leave(reducer *self);
_Noreturn void reducer_fail_in_nccl(const reducer *self, const error *cause);

/* ---- reducer.c ---- */

/* Around the engine_run of `step`. The listener may be NULL. */
const gradient_listener *reducer_begin(reducer *self, int64_t step);
void reducer_end(reducer *self);
/* After engine_collect. Takes over this trainer's summary. */
step_verdict reducer_verdict(reducer *self, step_summary own, step_votes votes, double clip);
/* The summed gradient on the device, flat, from the verdict until the update; NULL if it lies in the store's state
 * slots. */
const float *reducer_gradient(const reducer *self);

/* For a sum that comes with no verdict: brings it from the averager's segment to the device, and returns it there. */
const float *reducer_take_sum(reducer *self);
