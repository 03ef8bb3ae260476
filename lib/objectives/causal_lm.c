/* Language modelling: each token predicts the label of the next, unless that is ignored. */
#include "objectives/cross_entropy.h"

static bool applies(learning_problem problem) {
    return !problem.reads_images && !problem.has_classes;
}

static void choose_targets(const data_batch *batch, int64_t record, batch_targets *out) {
    const int32_t *labels = batch_integers(batch, &labels_array) + batch_first_token(batch, record);
    const int64_t length = batch_record_length(batch, record);
    for (int64_t next = 1; next < length; next++)
        if (labels[next] != LABEL_IGNORED)
            targets_add(out, next - 1, labels[next], 1);
}

const objective causal_lm_objective = {
    .applies = applies,
    .options = (const option_group[]){{cross_entropy_options, &cross_entropy_values}, {0}},
    .arrays = (const array_spec *const[]){&labels_array, NULL},
    .choose_targets = choose_targets,
    .forward = cross_entropy_forward,
    .score = cross_entropy_score,
};
