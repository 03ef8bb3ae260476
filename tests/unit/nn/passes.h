/* One pass of a model under an objective, as a trainer's engine makes it. */
#pragma once

#include "models/model.h"
#include "objectives/objective.h"

static inline const objective *usual_objective(const model *of) {
    return objective_choose((learning_problem){.has_classes = of->tuning.classes != NULL});
}

/* Forward, and backward if the tape is recording, over the rows that are loaded. */
static inline void run_loaded_pass(model *of, const objective *goal, tape *t) {
    objective_forward(goal, t, blocks_forward(&of->blocks, t), &of->output);
    if (t->recording)
        blocks_backward(&of->blocks, t, NULL);
}

/* As ragged_load, with the objective's targets. */
static inline int64_t load_records(const objective *goal, tape *t, const data_batch *batch, batch_place place,
                                   int64_t first, int64_t end) {
    batch_targets targets = {0};
    objective_choose_targets(goal, batch, &targets);
    const int64_t next = ragged_load(t->rows, t->device, batch, &targets, place, first, end);
    targets_free(&targets);
    return next;
}
