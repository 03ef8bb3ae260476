/* Regression: each output is a number to predict, with the loss of PyTorch's MSELoss. */
#include "objectives/label_values.h"

static bool applies(learning_problem problem) {
    return problem.head == HEAD_REGRESSION;
}

static void forward(tape *t, tensor *hidden, const output_layer *output) {
    op_head(t, hidden, output, (head_options){.fits_values = true, .value_loss = LOSS_SQUARED});
}

static record_loss score(const head_results *results, int64_t record, named_sums *sums) {
    (void)sums;
    const record_values values = values_of_record(results, record);
    double total = 0;
    for (int64_t id = 0; id < values.count; id++) {
        const double miss = (double)values.outputs[id] - values.wanted[id];
        total += miss * miss;
    }
    return (record_loss){total / (double)values.count, 1};
}

const objective regression_objective = {
    .applies = applies,
    .options = (const option_group[]){{0}},
    .arrays = (const array_spec *const[]){&label_values_array, NULL},
    .choose_targets = choose_values,
    .forward = forward,
    .score = score,
};
