#include "compute/cpu/cpu.h"

/* An insertion sort that keeps only the best. */
static void choose(const expert_groups *groups, const float *logits, int32_t *choices) {
    const int64_t last = groups->top_k - 1;
    uint64_t to_beat = 0;
    for (int32_t e = 0; e < groups->experts; e++) {
        const uint64_t rank = route_rank(logits[e], e);
        if (rank < to_beat)
            continue;
        int64_t at = MIN(e, last);
        for (; at > 0 && route_rank(logits[choices[at - 1]], choices[at - 1]) < rank; at--)
            choices[at] = choices[at - 1];
        choices[at] = e;
        if (e >= last)
            to_beat = route_rank(logits[choices[last]], choices[last]);
    }
}

/* A counting sort, which fills each group from its end. */
static void sort_choices(const expert_groups *groups) {
    memset(groups->offsets, 0, (size_t)(groups->experts + 1) * sizeof(int32_t));
    for (int64_t choice = 0; choice < expert_rows(groups); choice++)
        groups->offsets[groups->choices[choice]]++;
    for (int64_t e = 0; e < groups->experts; e++)
        groups->offsets[e + 1] += groups->offsets[e];
    for (int32_t choice = (int32_t)expert_rows(groups); choice-- > 0;) {
        const int32_t row = --groups->offsets[groups->choices[choice]];
        groups->choice_rows[choice] = row;
        groups->row_choices[row] = choice;
        groups->row_tokens[row] = choice / (int32_t)groups->top_k;
    }
}

/* One token's. */
typedef struct {
    const float *logits;
    const int32_t *choices;
    float highest, inverse_sum;
} softmax;

static softmax softmax_of(const route_args *args, int64_t token) {
    const expert_groups *groups = &args->groups;
    const float *logits = args->logits + token * groups->experts;
    const int32_t *choices = groups->choices + token * groups->top_k;
    const float highest = logits[choices[0]];
    vec sum = {0};
    if (args->rescales)
        for (int64_t j = 0; j < groups->top_k; j++)
            sum[0] += expf(logits[choices[j]] - highest);
    else
        LANEWISE(groups->experts, sum += vec_only(vec_exp(vec_load(logits + i, n) - highest), n););
    return (softmax){logits, choices, highest, 1 / vec_sum(sum)};
}

static float share_of(const softmax *of, int64_t j) {
    return expf(of->logits[of->choices[j]] - of->highest) * of->inverse_sum;
}

static float weight_of(const route_args *args, const softmax *of, int64_t j) {
    return share_of(of, j) * (args->scales ? args->scales[of->choices[j]] : 1);
}

KERNEL(route) {
    const expert_groups *groups = &args->groups;
#pragma omp parallel for num_threads(threads_for(on, groups->tokens * groups->experts))
    for (int64_t token = 0; token < groups->tokens; token++) {
        choose(groups, args->logits + token * groups->experts, groups->choices + token * groups->top_k);
        const softmax of = softmax_of(args, token);
        for (int64_t j = 0; j < groups->top_k; j++)
            args->weights[token * groups->top_k + j] = weight_of(args, &of, j);
    }
    sort_choices(groups);
}

static void add_logits_grad(const route_args *args, const softmax *of, const float *weights_grad, float *grad) {
    float mean = 0;
    for (int64_t j = 0; j < args->groups.top_k; j++)
        mean += weight_of(args, of, j) * weights_grad[j];
    for (int64_t j = 0; j < args->groups.top_k; j++)
        grad[of->choices[j]] +=
            weight_of(args, of, j) * weights_grad[j] - (args->rescales ? share_of(of, j) * mean : 0);
    if (!args->rescales)
        LANEWISE(args->groups.experts, {
            const vec shares = vec_exp(vec_load(of->logits + i, n) - of->highest) * of->inverse_sum;
            vec_store(grad + i, vec_load(grad + i, n) - shares * mean, n);
        });
}

KERNEL(route_grad) {
    const expert_groups *groups = &args->forward.groups;
#pragma omp parallel for num_threads(threads_for(on, groups->tokens * groups->experts))
    for (int64_t token = 0; token < groups->tokens; token++) {
        const softmax of = softmax_of(&args->forward, token);
        const int64_t first = token * groups->top_k;
        for (int64_t j = 0; args->scales_grad && j < groups->top_k; j++)
            args->workspace[groups->choice_rows[first + j]] = share_of(&of, j) * args->weights_grad[first + j];
        if (!args->logits_grad)
            continue;
        float *grad = args->logits_grad + token * groups->experts;
        if (!args->accumulate)
            memset(grad, 0, (size_t)groups->experts * sizeof *grad);
        add_logits_grad(&args->forward, &of, args->weights_grad + first, grad);
    }
    for (int64_t e = 0; args->scales_grad && e < groups->experts; e++) {
        vec sum = {0};
        LANEWISE(expert_size(groups, e), sum += vec_load(args->workspace + groups->offsets[e] + i, n););
        args->scales_grad[e] += vec_sum(sum) * args->factor;
    }
}

KERNEL(combine) {
    const expert_groups *groups = &args->groups;
    const int64_t width = args->width;
#pragma omp parallel for num_threads(threads_for(on, expert_rows(groups) * width))
    for (int64_t token = 0; token < groups->tokens; token++)
        LANEWISE(width, {
            vec sum = {0};
            for (int64_t choice = token * groups->top_k; choice < (token + 1) * groups->top_k; choice++) {
                vec term = vec_load(args->x + groups->choice_rows[choice] * width + i, n);
                if (args->bias)
                    term += vec_load(args->bias + groups->choices[choice] * width + i, n);
                sum = vec_fma(term, vec_of(args->weights ? args->weights[choice] : 1), sum);
            }
            const int64_t at = token * width + i;
            vec_store(args->out + at, args->addend ? sum + vec_load(args->addend + at, n) : sum, n);
        });
}

KERNEL(combine_grad) {
    const expert_groups *groups = &args->groups;
    const int64_t hidden_width = args->hidden_width, width = args->width;
#pragma omp parallel for num_threads(threads_for(on, expert_rows(groups) * hidden_width))
    for (int64_t row = 0; row < expert_rows(groups); row++) {
        const int64_t choice = groups->row_choices[row];
        float *hidden = args->hidden + row * hidden_width, *hidden_grad = args->hidden_grad + row * hidden_width;
        args->weights_grad[choice] = row_dot(hidden, hidden_grad, hidden_width);
        if (args->bias)
            args->weights_grad[choice] += row_dot(args->bias + groups->choices[choice] * width,
                                                  args->out_grad + groups->row_tokens[row] * width, width);
        row_scale(hidden, hidden, args->weights[choice], hidden_width);
        row_scale(hidden_grad, hidden_grad, args->weights[choice], hidden_width);
    }
}
