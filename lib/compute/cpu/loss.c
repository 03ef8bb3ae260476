#include "compute/cpu/cpu.h"

static float exp_sum(const float *x, float shift, int64_t count) {
    vec sum = {0};
    LANEWISE(count, sum += vec_only(vec_exp(vec_load(x + i, n) - shift), n););
    return vec_sum(sum);
}

static float plain_sum(const float *x, int64_t count) {
    vec sum = {0};
    LANEWISE(count, sum += vec_only(vec_load(x + i, n), n););
    return vec_sum(sum);
}

static void cap_logits(float *out, const float *logits, float cap, int64_t count) {
    const float inverse = 1 / cap;
    LANEWISE(count, vec_store(out + i, cap * vec_tanh(vec_load(logits + i, n) * inverse), n););
}

static float capped(float logit, float cap) {
    if (cap != 0)
        cap_logits(&logit, &logit, cap, 1);
    return logit;
}

enum { PIECE = 1024 }; /* a float sum over a whole vocabulary would lose the small terms */

static void sum_row(const softmax_sums_args *args, int64_t r) {
    const float *logits = args->logits + r * args->stride;
    const int32_t label = softmax_label_column(args, r);
    softmax_statistics row = {-INFINITY, .label_logit = label < 0 ? 0 : capped(logits[label], args->cap)};
    for (int64_t at = 0; at < args->width; at += PIECE) {
        const float here = row_highest(logits + at, MIN(PIECE, args->width - at));
        row.highest = here > row.highest ? here : row.highest;
    }
    row.highest = capped(row.highest, args->cap); /* a cap keeps the order */
    double sum = 0, total = 0;
    for (int64_t at = 0; at < args->width; at += PIECE) {
        const int64_t count = MIN(PIECE, args->width - at);
        float after_cap[PIECE];
        if (args->cap != 0)
            cap_logits(after_cap, logits + at, args->cap, count);
        const float *piece = args->cap != 0 ? after_cap : logits + at;
        sum += exp_sum(piece, row.highest, count);
        if (args->smoothing > 0)
            total += plain_sum(piece, count);
    }
    row.sum = (float)sum;
    for (int64_t j = 0; args->ranks_labels && j < args->width; j++)
        row.label_rank += softmax_precedes(logits[j], j, row.label_logit, label);
    if (args->smoothing > 0)
        row.label_logit = (float)((1 - (double)args->smoothing) * row.label_logit + softmax_spread(args) * total);
    args->statistics[r] = row;
}

static void turn_into_gradient(const softmax_grad_args *args, int64_t r) {
    const softmax_sums_args *of = &args->of;
    float *logits = of->logits + r * of->stride;
    const float scale = softmax_row_scale(args, r), spread = scale * softmax_spread(of);
    const float highest = of->statistics[r].highest, share = scale / of->statistics[r].sum;
    const int32_t label = softmax_label_column(of, r);
    float label_slope = 1;
    if (of->cap != 0) {
        const float cap = of->cap, inverse = 1 / cap;
        const float at_label = label < 0 ? 0 : vec_tanh(vec_of(logits[label] * inverse))[0];
        label_slope = 1 - at_label * at_label;
        LANEWISE(of->width, {
            const vec squashed = vec_tanh(vec_load(logits + i, n) * inverse);
            vec_store(logits + i, (vec_exp(cap * squashed - highest) * share - spread) * (1 - squashed * squashed), n);
        });
    } else {
        LANEWISE(of->width, vec_store(logits + i, vec_exp(vec_load(logits + i, n) - highest) * share - spread, n););
    }
    if (label >= 0)
        logits[label] -= scale * (1 - of->smoothing) * label_slope;
    memset(logits + of->width, 0, (size_t)(of->stride - of->width) * sizeof(float));
}

KERNEL(soft_cap) {
#pragma omp parallel for num_threads(threads_for(on, args->count))
    for (int64_t at = 0; at < args->count; at += PIECE)
        cap_logits(args->x + at, args->x + at, args->cap, MIN(PIECE, args->count - at));
}

KERNEL(softmax_sums) {
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t r = 0; r < args->rows; r++)
        sum_row(args, r);
}

/* A few numbers a row: there is nothing to gain. */
KERNEL(softmax_merge) {
    ref_kernels.softmax_merge(on, args);
}

KERNEL(softmax_grad) {
#pragma omp parallel for num_threads(threads_for(on, args->of.rows * args->of.width))
    for (int64_t r = 0; r < args->of.rows; r++)
        turn_into_gradient(args, r);
}

KERNEL(cross_entropy) {
#pragma omp parallel for num_threads(threads_for(on, args->of.rows * args->of.width))
    for (int64_t r = 0; r < args->of.rows; r++) {
        sum_row(&args->of, r);
        turn_into_gradient(args, r);
    }
}
