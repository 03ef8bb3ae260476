#include "objectives/cross_entropy.h"

#include <math.h>

#define AT(field) OPTION_AT(cross_entropy_settings, field)
const option cross_entropy_options[] = {
    {"label_smoothing", AT(label_smoothing), .fallback = "0", .max = 1, .training_only = true, .peers_agree = true,
     .help = "The share of each training label that is spread evenly over all classes, or over the vocabulary. "
             "Evaluation has none, and multi_label and regression take none."},
    {0},
};

cross_entropy_settings cross_entropy_values;

static float smoothing_of(const tape *t) {
    return t->recording ? (float)cross_entropy_values.label_smoothing : 0;
}

void cross_entropy_forward(tape *t, tensor *hidden, const output_layer *output) {
    op_head(t, hidden, output, (head_options){.smoothing = smoothing_of(t)});
}

void cross_entropy_forward_ranked(tape *t, tensor *hidden, const output_layer *output) {
    op_head(t, hidden, output, (head_options){.smoothing = smoothing_of(t), .ranks_labels = true});
}

double record_log_probability(const head_results *results, int64_t record) {
    /* A GPU stands idle meanwhile, so one logarithm serves many sums. Each is below 2^31. */
    enum { FACTORS = 32 };
    const int64_t start = targets_first(results->targets, record),
                  end = start + targets_count(results->targets, record);
    double total = 0;
    for (int64_t first = start; first < end; first += FACTORS) {
        double product = 1;
        for (int64_t i = first; i < MIN(first + FACTORS, end); i++) {
            const softmax_statistics *of = &results->statistics[i];
            product *= of->sum;
            total += (double)of->label_logit - of->highest;
        }
        total -= log(product);
    }
    return total;
}

record_loss cross_entropy_score(const head_results *results, int64_t record, named_sums *sums) {
    (void)sums;
    return (record_loss){-record_log_probability(results, record), targets_count(results->targets, record)};
}

void choose_class(const data_batch *batch, int64_t record, batch_targets *out) {
    targets_add(out, batch_record_length(batch, record) - 1, batch_integers(batch, &label_array)[record], 1);
}

bool class_is_in_top(const head_results *results, int64_t record, int32_t count) {
    return results->statistics[targets_first(results->targets, record)].label_rank < count;
}
