#include "compute/ref/ref.h"

static float capped(float logit, float cap) {
    return cap != 0 ? (float)(cap * tanh((double)logit / cap)) : logit;
}

KERNEL(soft_cap) {
    for (int64_t i = 0; i < args->count; i++)
        args->x[i] = capped(args->x[i], args->cap);
}

KERNEL(softmax_sums) {
    for (int64_t r = 0; r < args->rows; r++) {
        const float *logits = args->logits + r * args->stride;
        const int32_t label = softmax_label_column(args, r);
        softmax_statistics row = {capped(logits[0], args->cap),
                                  .label_logit = label < 0 ? 0 : capped(logits[label], args->cap)};
        double sum = 0, total = 0;
        for (int64_t j = 0; j < args->width; j++) {
            const float logit = capped(logits[j], args->cap);
            row.highest = logit > row.highest ? logit : row.highest;
            row.label_rank += args->ranks_labels && softmax_precedes(logit, j, row.label_logit, label);
            total += logit;
        }
        for (int64_t j = 0; j < args->width; j++)
            sum += exp((double)capped(logits[j], args->cap) - row.highest);
        row.sum = (float)sum;
        if (args->smoothing > 0)
            row.label_logit = (float)((1 - (double)args->smoothing) * row.label_logit + softmax_spread(args) * total);
        args->statistics[r] = row;
    }
}

KERNEL(softmax_merge) {
    for (int64_t r = 0; r < args->rows; r++) {
        const softmax_statistics *parts = args->of_parts + r, *top = parts;
        for (int64_t at = 0; at < args->parts * args->rows; at += args->rows)
            top = parts[at].highest > top->highest ? &parts[at] : top;
        double sum = 0, label_logit = 0;
        for (int64_t at = 0; at < args->parts * args->rows; at += args->rows) {
            sum += parts[at].sum * exp((double)parts[at].highest - top->highest);
            label_logit += parts[at].label_logit;
        }
        args->out[r] = (softmax_statistics){top->highest, (float)sum, (float)label_logit, 0};
    }
}

KERNEL(softmax_grad) {
    const softmax_sums_args *of = &args->of;
    for (int64_t r = 0; r < of->rows; r++) {
        const softmax_statistics *row = &of->statistics[r];
        float *logits = of->logits + r * of->stride;
        for (int64_t j = 0; j < of->width; j++) {
            const double logit = capped(logits[j], of->cap), slope = of->cap != 0 ? 1 - pow(logit / of->cap, 2) : 1;
            const double probability = exp(logit - row->highest) / row->sum;
            const double wanted = softmax_spread(of) + (j == softmax_label_column(of, r)) * (1 - (double)of->smoothing);
            logits[j] = (float)((probability - wanted) * softmax_row_scale(args, r) * slope);
        }
        for (int64_t j = of->width; j < of->stride; j++)
            logits[j] = 0;
    }
}

KERNEL(cross_entropy) {
    ref_softmax_sums(on, &args->of);
    ref_softmax_grad(on, args);
}
