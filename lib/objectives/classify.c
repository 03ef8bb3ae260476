/* Text classification: each record has one class. */
#include "objectives/cross_entropy.h"

static bool applies(learning_problem problem) {
    return !problem.reads_images && problem.has_classes;
}

static record_loss score(const head_results *results, int64_t record, named_sums *sums) {
    named_sums_add(sums, "hits", class_is_in_top(results, record, 1));
    return cross_entropy_score(results, record, sums);
}

const objective classify_objective = {
    .applies = applies,
    .options = (const option_group[]){{cross_entropy_options, &cross_entropy_values}, {0}},
    .arrays = (const array_spec *const[]){&label_array, NULL},
    .choose_targets = choose_class,
    .forward = cross_entropy_forward_ranked,
    .score = score,
    .metrics = (const metric[]){{.field = "accuracy", .sum = "hits"}, {0}},
};
