#include "compute/cpu/cpu.h"

KERNEL(balance_begin) {
    (void)on;
    const balance_state *s = &args->state;
    memset(s->chosen, 0, (size_t)(s->records * s->experts) * sizeof *s->chosen);
    for (int64_t r = 0; r < s->records; r++) {
        const int32_t first = s->offsets[r], end = s->offsets[r + 1];
        double weight = 0;
        int32_t record = -1;
        for (int32_t token = first; token < end; token++) {
            if (args->target_places[token] < 0)
                continue;
            record = (int32_t)r;
            weight += args->target_weights ? args->target_weights[args->target_places[token]] : 1;
        }
        for (int32_t token = first; token < end; token++)
            s->token_records[token] = record;
        const double rows = (double)(args->layers * (end - first));
        s->factors[r] = record < 0 ? 0 : (float)(weight * (double)s->experts / (rows * rows));
    }
}

/* A probability is exp(logit - highest) * share. */
typedef struct {
    float highest, share;
} softmax_terms;

INLINE softmax_terms softmax_of(const float *logits, int64_t count) {
    const float highest = row_highest(logits, count);
    vec sum = {0};
    LANEWISE(count, sum += vec_only(vec_exp(vec_load(logits + i, n) - highest), n););
    return (softmax_terms){highest, 1 / vec_sum(sum)};
}

INLINE vec probabilities_of(softmax_terms terms, const float *logits, int64_t n) {
    return vec_exp(vec_load(logits, n) - terms.highest) * terms.share;
}

INLINE vec load_counts(const int32_t *counts, int64_t n) {
    vec_mask whole = {0};
    memcpy(&whole, counts, (size_t)n * sizeof *counts);
    return __builtin_convertvector(whole, vec);
}

KERNEL(balance_add) {
    const balance_state *s = &args->state;
#pragma omp parallel for num_threads(threads_for(on, s->tokens * s->experts))
    for (int64_t token = 0; token < s->tokens; token++) {
        const float *logits = args->logits + token * s->experts;
        float *sums = s->probabilities + token * s->experts;
        const softmax_terms terms = softmax_of(logits, s->experts);
        LANEWISE(s->experts, {
            const vec own = probabilities_of(terms, logits + i, n);
            vec_store(sums + i, args->accumulate ? own + vec_load(sums + i, n) : own, n);
        });
    }
    for (int64_t token = 0; token < s->tokens; token++) {
        const int64_t r = s->token_records[token];
        for (int64_t j = 0; j < args->top_k && r >= 0; j++) {
            const int32_t expert = args->choices[token * args->top_k + j];
            s->chosen[r * s->experts + expert]++;
            args->load[expert]++;
        }
    }
}

KERNEL(balance_sum) {
    (void)on;
    const balance_state *s = &args->state;
    double loss = 0;
    for (int64_t token = 0; token < s->tokens; token++) {
        const int64_t r = s->token_records[token];
        if (r < 0)
            continue;
        const float *sums = s->probabilities + token * s->experts;
        vec dot = {0};
        LANEWISE(s->experts, dot += vec_load(sums + i, n) * load_counts(s->chosen + r * s->experts + i, n););
        loss += (double)s->factors[r] * vec_sum(dot);
    }
    *args->loss += (float)loss;
}

KERNEL(balance_grad) {
    const balance_state *s = &args->state;
#pragma omp parallel for num_threads(threads_for(on, s->tokens * s->experts))
    for (int64_t token = 0; token < s->tokens; token++) {
        const int64_t r = s->token_records[token];
        float *grad = args->logits_grad + token * s->experts;
        if (!args->accumulate)
            memset(grad, 0, (size_t)s->experts * sizeof *grad);
        if (r < 0)
            continue;
        const float *logits = args->logits + token * s->experts;
        const int32_t *chosen = s->chosen + r * s->experts;
        const softmax_terms terms = softmax_of(logits, s->experts);
        vec dot = {0};
        LANEWISE(s->experts, dot += vec_only(probabilities_of(terms, logits + i, n) * load_counts(chosen + i, n), n););
        const float mean = vec_sum(dot), factor = args->factor * s->factors[r];
        LANEWISE(s->experts, {
            const vec slope = probabilities_of(terms, logits + i, n) * (load_counts(chosen + i, n) - mean);
            vec_store(grad + i, vec_load(grad + i, n) + factor * slope, n);
        });
    }
}
