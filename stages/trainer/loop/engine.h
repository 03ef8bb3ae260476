/* A model with the buffers to train it. The trainer and the memory plan run this same code. */
#pragma once

#include "cuda_graph.h"
#include "models/model.h"
#include "nn/optim/optimizer.h"
#include "nn/store/shard_prefetch.h"
#include "objectives/objective.h"

typedef enum { PHASE_FORWARD, PHASE_BACKWARD, PHASE_OPTIMIZER, PHASE_COUNT } phase;

/* What has been done since the tally was last taken. */
typedef struct {
    double loss, flops;
    int64_t rows, tokens, targets;
    named_sums named; /* the objective's and the blocks' */
    double seconds[PHASE_COUNT];
    int64_t peak_bytes[PHASE_COUNT];
    path_counts calls;
    bool abandoned; /* remote layers were waited for in vain, so the rest is void, and so is the gradient */
} engine_tally;

typedef struct pass_schedule pass_schedule;

typedef struct {
    phase which;
    stream_mark *start, *end;
} timed_phase;

typedef struct {
    device *device;
    model *model;
    const objective *objective;
    VECTOR(metric) metrics; /* the objective's, the blocks', and a zeroed one */
    tape tape;
    ragged_batch rows;
    engine_tally tally;
    VECTOR(record_loss) results; /* of the batch that was last collected */
    float *gradient;
    process_group *replicas;
    const pass_schedule *schedule; /* local passes, unless its owner sets another */
    void *schedule_state;

    batch_targets targets;          /* of the batch under way */
    softmax_statistics *statistics; /* on the host, one for each of those */
    int32_t *predictions;           /* the same, if the rows have them */
    float *outputs;                 /* the same, with value_width for each */
    int64_t statistics_room, statistics_count;
    double phase_start;
    VECTOR(timed_phase) timings; /* that a GPU has yet to report */
    cuda_graph_cache cuda_graphs;
} engine;

/* Takes over the device. The model has at least `positions`, even if a record has fewer. */
engine *engine_new(const model_spec *spec, const objective *goal, device *on, ragged_capacity capacity,
                   int64_t positions, frozen_home frozen);
void engine_free(engine *self);
/* Gives it the process groups that its model's layout calls for, which may be NULL. */
void engine_connect(engine *self, process_group *replicas, process_group *tensor_group, bool trains);
/* Call it on all ranks once the weights are loaded: all-gathers each rank's shard to where the ops read it. */
void engine_gather_weights(engine *self);
/* Adds the gradient, in `shared` if that is given, and the optimizer's state. */
void engine_prepare_training(engine *self, const optimizer_settings *optimizer, float *shared);

static inline int64_t engine_gradient_bytes(const engine *self) {
    return self->model->parameters.flat_count * (int64_t)sizeof(float);
}

typedef struct {
    int64_t micro_rows;
    bool trains; /* also run backward, adding to the gradient */
    double loss_scale;
    batch_place place;
    const gradient_listener *listener; /* told by the last micro-batch; or NULL */
} engine_job;

/* Records [first, end) of a batch. */
typedef struct {
    const data_batch *batch;
    int64_t first, end;
    bool is_last;
} micro_batch;

/* How a batch's micro-batches get through the model. The local schedule runs each one forward and backward before the
 * next, and skips layers that are remote, which serves to plan memory. remote/remote_schedule.h is the other. */
struct pass_schedule {
    bool fills_buffers; /* a micro-batch may have more than micro_rows, if they are short and the device gains by it */
    /* The engine's `rows` hold the micro-batch. */
    void (*add)(engine *, const engine_job *, micro_batch);
    /* After the last one; may be NULL. Returns false if the batch was abandoned, and its results are void. */
    bool (*finish)(engine *, const engine_job *);
};

/* Queues a batch in micro-batches, with gradient accumulation. */
void engine_run(engine *self, const data_batch *batch, const engine_job *job);
/* Around the ops of a pass over the rows that are loaded. */
void engine_prepare_tape(engine *self, const engine_job *job);
void engine_fetch_statistics(engine *self);
/* Waits for the device, and has the objective score that batch. */
void engine_collect(engine *self, const data_batch *batch);
/* Of the batch that was last collected. */
head_results engine_head_results(const engine *self, const data_batch *batch);
engine_tally engine_take_tally(engine *self);
/* Takes in the times, peaks and calls of `more`, and nothing about its rows. */
void engine_tally_add_costs(engine_tally *total, const engine_tally *more);

/* Applies the gradient and clears it; with no `step`, only clears it. The CPU's time for this is tallied at once, a
 * GPU's by the next engine_collect. */
void engine_update(engine *self, const optimizer_settings *optimizer, const optimizer_step *step);
