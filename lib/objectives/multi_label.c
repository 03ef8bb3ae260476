/* Several labels a record: each class is a yes or no of its own, with the loss of PyTorch's BCEWithLogitsLoss. */
#include <math.h>

#include "objectives/label_values.h"

static bool applies(learning_problem problem) {
    return problem.head == HEAD_MULTI_LABEL;
}

static void forward(tape *t, tensor *hidden, const output_layer *output) {
    op_head(t, hidden, output, (head_options){.fits_values = true, .value_loss = LOSS_BINARY});
}

/* A record is a hit if all of its classes are right. */
static record_loss score(const head_results *results, int64_t record, named_sums *sums) {
    const record_values values = values_of_record(results, record);
    double total = 0;
    bool is_hit = true;
    for (int64_t id = 0; id < values.count; id++) {
        const double logit = values.outputs[id];
        total += fmax(logit, 0) - logit * values.wanted[id] + log1p(exp(-fabs(logit)));
        is_hit &= values_have_class(&values, id) == values_predict_class(&values, id);
    }
    named_sums_add(sums, "hits", is_hit && !isnan(total));
    return (record_loss){total / (double)values.count, 1};
}

const objective multi_label_objective = {
    .applies = applies,
    .options = (const option_group[]){{0}},
    .arrays = (const array_spec *const[]){&label_values_array, NULL},
    .choose_targets = choose_values,
    .forward = forward,
    .score = score,
    .metrics = (const metric[]){{.field = "accuracy", .sum = "hits"}, {0}},
};
