/* The state table: everything that outlives a step, by name. A checkpoint is one snapshot of it, and a resume one
 * restore. To make something survive, add it to run_state and to the list in state.c. */
#pragma once

#include "models/model.h"
#include "nn/optim/loss_scale.h"
#include "nn/optim/optimizer.h"

/* So that a count of steps or batches can always go on. */
#define MOST_STEPS (INT64_MAX / 2)

enum { RECENT_STEPS = 10 };

/* Of the scheduled validations alone, so that one that the user asks for cannot move the run's end. */
typedef struct {
    double best_loss; /* NaN before the first */
    int64_t best_step;
    int64_t misses; /* validations since then */
    int64_t owed;   /* 1 while this step's validation is yet to be counted */
} patience_count;

typedef struct {
    int64_t step;                  /* the last one done */
    int64_t steps;                 /* the length that the schedule was laid over */
    int64_t updates;               /* applied, which is Adam's count */
    int64_t skipped;               /* updates that were not applied */
    int64_t failed_in_a_row;       /* steps with a gradient that was not finite */
    int64_t recent_failures;       /* a bit for each of the last RECENT_STEPS, set if it was such a step */
    int64_t owes_evaluation;       /* 1 while this step's validation is due and not done */
    int64_t valid_step, test_step; /* last evaluated, or -1 */
    double valid_loss, best_loss;  /* NaN before the first */
    patience_count patience;
    int64_t told_to_finish; /* 1 once the vote has said so, until the run's length changes */
    loss_scale scaling;
    int64_t gpu_pass_tokens;          /* what micro_batch = auto went by; 0 on a CPU */
    int64_t norm_replicas, norm_rows; /* the replicas and the micro-batch of a model with batch norm; else 0 */
    json_t *task_losses;              /* the last of each task, by name */
    json_t *cursor;                   /* the loader's, after the last step trained on */
    json_t *swarm;                    /* a peer's `head` of the chain, and its data rank as `seat`; else NULL */
} run_state;

typedef struct {
    char *name;
    const tensor_view *view;
    state_slot which;
    dtype type; /* as it is saved */
} state_tensor;

typedef struct {
    run_state run;
    model *model;
    VECTOR(state_tensor) tensors; /* of what trains or is tracked; the weights first */
    size_t weights;
} state_table;

/* The state before step 1. The optimizer must have allocated its state slots. */
void state_init(state_table *state, model *of);

/* Counts a step that had targets. It `failed` if its loss or gradient was not finite. */
void state_note_step(run_state *run, bool failed);

json_t *state_scalars(const state_table *state);

/* A checkpoint of another optimizer gives only its weights and scalars, and clears *same_optimizer. */
bool state_restore(state_table *state, const char *checkpoint, bool *same_optimizer, error *err);
