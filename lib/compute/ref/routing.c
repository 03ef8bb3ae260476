#include "compute/ref/ref.h"

static void choose(const expert_groups *groups, const float *logits, int32_t *choices) {
    uint64_t last = UINT64_MAX;
    for (int64_t j = 0; j < groups->top_k; j++) {
        uint64_t best = 0;
        for (int32_t e = 0; e < groups->experts; e++)
            if (j == 0 || route_rank(logits[e], e) < last)
                best = MAX(best, route_rank(logits[e], e));
        choices[j] = route_ranked_expert(last = best);
    }
}

static void sort_choices(const expert_groups *groups) {
    int32_t row = 0;
    for (int32_t e = 0; e < groups->experts; e++) {
        groups->offsets[e] = row;
        for (int32_t choice = 0; choice < expert_rows(groups); choice++) {
            if (groups->choices[choice] != e)
                continue;
            groups->choice_rows[choice] = row;
            groups->row_choices[row] = choice;
            groups->row_tokens[row++] = choice / (int32_t)groups->top_k;
        }
    }
    groups->offsets[groups->experts] = row;
}

/* Which of the token's choices the expert is, as a choice's number; or -1. */
static int64_t choice_of(const expert_groups *groups, int64_t token, int64_t expert) {
    for (int64_t choice = token * groups->top_k; choice < (token + 1) * groups->top_k; choice++)
        if (groups->choices[choice] == expert)
            return choice;
    return -1;
}

/* An expert's term in the token's softmax. */
static double term(const route_args *args, int64_t token, int64_t expert) {
    const float *logits = args->logits + token * args->groups.experts;
    if (args->rescales && choice_of(&args->groups, token, expert) < 0)
        return 0;
    return exp((double)logits[expert] - logits[args->groups.choices[token * args->groups.top_k]]);
}

static double sum_of_terms(const route_args *args, int64_t token) {
    double sum = 0;
    for (int64_t e = 0; e < args->groups.experts; e++)
        sum += term(args, token, e);
    return sum;
}

static double scale_of(const route_args *args, int64_t expert) {
    return args->scales ? args->scales[expert] : 1;
}

KERNEL(route) {
    const expert_groups *groups = &args->groups;
    for (int64_t token = 0; token < groups->tokens; token++) {
        int32_t *choices = groups->choices + token * groups->top_k;
        choose(groups, args->logits + token * groups->experts, choices);
        const double sum = sum_of_terms(args, token);
        for (int64_t j = 0; j < groups->top_k; j++)
            args->weights[token * groups->top_k + j] =
                (float)(term(args, token, choices[j]) / sum * scale_of(args, choices[j]));
    }
    sort_choices(groups);
}

/* The gradient of an expert's share of the softmax. */
static double share_grad(const route_grad_args *args, int64_t token, int64_t expert) {
    const int64_t choice = choice_of(&args->forward.groups, token, expert);
    return choice < 0 ? 0 : args->weights_grad[choice] * scale_of(&args->forward, expert);
}

KERNEL(route_grad) {
    const route_args *of = &args->forward;
    const expert_groups *groups = &of->groups;
    for (int64_t token = 0; args->logits_grad && token < groups->tokens; token++) {
        const double sum = sum_of_terms(of, token);
        double mean = 0;
        for (int64_t e = 0; e < groups->experts; e++)
            mean += term(of, token, e) / sum * share_grad(args, token, e);
        float *grad = args->logits_grad + token * groups->experts;
        for (int64_t e = 0; e < groups->experts; e++)
            grad[e] = (float)(term(of, token, e) / sum * (share_grad(args, token, e) - mean) +
                              (args->accumulate ? grad[e] : 0));
    }
    for (int64_t e = 0; args->scales_grad && e < groups->experts; e++) {
        double sum = 0;
        for (int64_t row = groups->offsets[e]; row < groups->offsets[e + 1]; row++) {
            const int64_t token = groups->row_tokens[row];
            sum += args->weights_grad[groups->row_choices[row]] * term(of, token, e) / sum_of_terms(of, token);
        }
        args->scales_grad[e] += (float)(sum * args->factor);
    }
}

KERNEL(combine) {
    const expert_groups *groups = &args->groups;
    const int64_t width = args->width;
    for (int64_t token = 0; token < groups->tokens; token++) {
        for (int64_t i = 0; i < width; i++) {
            double sum = args->addend ? args->addend[token * width + i] : 0;
            for (int64_t choice = token * groups->top_k; choice < (token + 1) * groups->top_k; choice++) {
                const double bias = args->bias ? args->bias[groups->choices[choice] * width + i] : 0;
                sum += (args->weights ? args->weights[choice] : 1) *
                       (args->x[groups->choice_rows[choice] * width + i] + bias);
            }
            args->out[token * width + i] = (float)sum;
        }
    }
}

KERNEL(combine_grad) {
    const expert_groups *groups = &args->groups;
    for (int64_t row = 0; row < expert_rows(groups); row++) {
        const int64_t choice = groups->row_choices[row];
        double sum = 0;
        for (int64_t at = row * args->hidden_width; at < (row + 1) * args->hidden_width; at++) {
            sum += (double)args->hidden[at] * args->hidden_grad[at];
            args->hidden[at] *= args->weights[choice];
            args->hidden_grad[at] *= args->weights[choice];
        }
        for (int64_t i = 0; args->bias && i < args->width; i++)
            sum += (double)args->bias[groups->choices[choice] * args->width + i] *
                   args->out_grad[groups->row_tokens[row] * args->width + i];
        args->weights_grad[choice] = (float)sum;
    }
}
