#include "compute/ref/ref.h"

KERNEL(softmax_sums) {
    for (int64_t r = 0; r < args->rows; r++) {
        const float *logits = args->logits + r * args->stride;
        const int32_t label = softmax_label_column(args, r);
        softmax_statistics row = {logits[0], .label_logit = label < 0 ? 0 : logits[label]};
        double sum = 0, total = 0;
        for (int64_t j = 0; j < args->width; j++) {
            row.highest = logits[j] > row.highest ? logits[j] : row.highest;
            row.label_rank += args->ranks_labels && softmax_precedes(logits[j], j, row.label_logit, label);
            total += logits[j];
        }
        for (int64_t j = 0; j < args->width; j++)
            sum += exp((double)logits[j] - row.highest);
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
            const double probability = exp((double)logits[j] - row->highest) / row->sum;
            const double wanted = softmax_spread(of) + (j == softmax_label_column(of, r)) * (1 - (double)of->smoothing);
            logits[j] = (float)((probability - wanted) * softmax_row_scale(args, r));
        }
        for (int64_t j = of->width; j < of->stride; j++)
            logits[j] = 0;
    }
}

KERNEL(cross_entropy) {
    ref_softmax_sums(on, &args->of);
    ref_softmax_grad(on, args);
}
