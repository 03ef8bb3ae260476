#include "compute/ref/ref.h"

KERNEL(balance_begin) {
    const balance_state *s = &args->state;
    for (int64_t r = 0; r < s->records; r++) {
        double weight = 0;
        bool has_target = false;
        for (int32_t token = s->offsets[r]; token < s->offsets[r + 1]; token++) {
            const int32_t place = args->target_places[token];
            has_target |= place >= 0;
            weight += place < 0 ? 0 : args->target_weights ? args->target_weights[place] : 1;
        }
        for (int32_t token = s->offsets[r]; token < s->offsets[r + 1]; token++)
            s->token_records[token] = has_target ? (int32_t)r : -1;
        const double rows = (double)(args->layers * (s->offsets[r + 1] - s->offsets[r]));
        s->factors[r] = has_target ? (float)(weight * (double)s->experts / (rows * rows)) : 0;
        for (int64_t e = 0; e < s->experts; e++)
            s->chosen[r * s->experts + e] = 0;
    }
}

/* So that exp(logit - the result) is a probability. */
static double log_sum_exp(const float *logits, int64_t count) {
    double highest = -INFINITY, sum = 0;
    for (int64_t e = 0; e < count; e++)
        highest = fmax(highest, logits[e]);
    for (int64_t e = 0; e < count; e++)
        sum += exp(logits[e] - highest);
    return highest + log(sum);
}

KERNEL(balance_add) {
    const balance_state *s = &args->state;
    for (int64_t token = 0; token < s->tokens; token++) {
        const float *logits = args->logits + token * s->experts;
        float *sums = s->probabilities + token * s->experts;
        const double shift = log_sum_exp(logits, s->experts);
        for (int64_t e = 0; e < s->experts; e++)
            sums[e] = (float)(exp(logits[e] - shift) + (args->accumulate ? sums[e] : 0));
        for (int64_t j = 0; j < args->top_k && s->token_records[token] >= 0; j++) {
            const int32_t expert = args->choices[token * args->top_k + j];
            s->chosen[s->token_records[token] * s->experts + expert]++;
            args->load[expert]++;
        }
    }
}

KERNEL(balance_sum) {
    const balance_state *s = &args->state;
    double loss = 0;
    for (int64_t token = 0; token < s->tokens; token++) {
        const int64_t r = s->token_records[token];
        for (int64_t e = 0; e < s->experts && r >= 0; e++)
            loss += (double)s->factors[r] * s->chosen[r * s->experts + e] * s->probabilities[token * s->experts + e];
    }
    *args->loss += (float)loss;
}

KERNEL(balance_grad) {
    const balance_state *s = &args->state;
    for (int64_t token = 0; token < s->tokens; token++) {
        const int64_t r = s->token_records[token];
        const float *logits = args->logits + token * s->experts;
        float *grad = args->logits_grad + token * s->experts;
        const double shift = log_sum_exp(logits, s->experts);
        double mean = 0;
        for (int64_t e = 0; e < s->experts && r >= 0; e++)
            mean += exp(logits[e] - shift) * s->chosen[r * s->experts + e];
        for (int64_t e = 0; e < s->experts; e++) {
            const double slope =
                r < 0 ? 0 : s->factors[r] * exp(logits[e] - shift) * (s->chosen[r * s->experts + e] - mean);
            grad[e] = (float)(args->factor * slope + (args->accumulate ? grad[e] : 0));
        }
    }
}
