/* The all-reduce of the replicas' gradients, and the step's verdict. It overlaps with backward: each parameter group is
 * a bucket, which is sent as soon as the last micro-batch has added to it. */
#pragma once

#include "parallel/nccl.h"
#include "shards.h"
#include "stages/trainer/loop/engine.h"
#include "stages/trainer/startup/placement.h"

/* The first three are the choices of trainer.reduce. */
typedef enum {
    ROUTE_AUTO,
    ROUTE_HOST,  /* the averager sums in shared memory; a CPU's gradient lives there, and a GPU's is copied there */
    ROUTE_NCCL,  /* the trainers all-reduce by NCCL, and the averager sees only their summaries */
    ROUTE_ALONE, /* a lone trainer works the verdict out itself, and waits for nobody */
    /* ZeRO, offload and tensor parallelism: nn/store/shard_prefetch.h reduce-scatters into each rank's state slots. The
     * averager, if there is one, sees only the summaries. */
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

    /* A swarm sets these. They matter only under ROUTE_HOST. */
    bool leaves_sum;    /* no update follows a verdict, so the sum behind it is not fetched */
    bool norms_its_own; /* this gradient is the whole sum: its norm is taken here, with a lone run's bits */

    /* The step under way. */
    int64_t step;
    double *square_sum, *fetched_square_sum; /* on the device, and on the host */
    VECTOR(pending_bucket) pending;          /* on their way from a GPU to the segment */
    size_t announced;                        /* how many of those the averager has been told of */
    const float *sum;                        /* the averager's, once it is known */
    gradient_listener listener;
} reducer;

/* ---- reducer_setup.c ---- */

/* Settles the route. */
bool reducer_init(reducer *self, layout *laid_out, averager_client *averager, reduce_route wanted,
                  const placement *where, error *err);
/* Sets *shared to the shared memory in which the gradient must live, or to NULL if it lives on the device. */
bool reducer_prepare(reducer *self, engine *of, float **shared, error *err);
/* Joins NCCL's groups before the first step, and leaves them after the last verdict. */
void reducer_join(reducer *self);
void reducer_leave(reducer *self);
_Noreturn void reducer_fail_in_nccl(const reducer *self, const error *cause);

/* ---- reducer.c ---- */

/* Call these before and after the engine_run of `step`, whose job takes the listener. That may be NULL. */
const gradient_listener *reducer_begin(reducer *self, int64_t step);
void reducer_end(reducer *self);
/* After engine_collect. Takes over this trainer's summary. */
step_verdict reducer_verdict(reducer *self, step_summary own, step_votes votes, double clip);
/* The summed gradient, flat and on the device. It is valid from the verdict until the update. NULL if the sum lies in
 * the store's state slots. */
const float *reducer_gradient(const reducer *self);

/* For a sum that comes with no verdict: brings it from the averager's segment to the device, and returns it there. */
const float *reducer_take_sum(reducer *self);
