/* Language modelling in which every record counts the same, however many targets it has. */
#include "objectives/cross_entropy.h"

typedef struct {
    bool mean_per_record;
} record_mean_settings;

static record_mean_settings settings;

static const option options[] = {
    {"mean_per_record", OPTION_AT(record_mean_settings, mean_per_record), .fallback = "false", .peers_agree = true,
     .help = "Average the loss within each record first, and then over the records."},
    {0},
};

static bool applies(learning_problem problem) {
    return settings.mean_per_record && causal_lm_objective.applies(problem);
}

static void choose_targets(const data_batch *batch, int64_t record, batch_targets *out) {
    const size_t first = out->all.count;
    causal_lm_objective.choose_targets(batch, record, out);
    for (size_t i = first; i < out->all.count; i++)
        out->all.items[i].weight = 1 / (float)(out->all.count - first);
}

/* A record counts as 1, so the step divides by the number of records that have a target. */
static record_loss score(const head_results *results, int64_t record, named_sums *sums) {
    const int64_t count = targets_count(results->targets, record);
    named_sums_add(sums, "scored_tokens", (double)count);
    return count ? (record_loss){-record_log_probability(results, record) / (double)count, 1} : (record_loss){0};
}

const objective record_mean_objective = {
    .applies = applies,
    .options = (const option_group[]){{options, &settings}, {cross_entropy_options, &cross_entropy_values}, {0}},
    .arrays = (const array_spec *const[]){&labels_array, NULL},
    .weighs_targets = true,
    .choose_targets = choose_targets,
    .forward = cross_entropy_forward,
    .score = score,
    .metrics = (const metric[]){{.field = "tokens_per_record", .sum = "scored_tokens"}, {0}},
};
