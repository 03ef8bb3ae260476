#include "compute/ref/ref.h"

KERNEL(softmax_sums) {
    for (int64_t r = 0; r < args->rows; r++) {
        const float *logits = args->logits + r * args->stride;
        int32_t best = 0;
        for (int32_t j = 1; j < args->width; j++)
            best = logits[j] > logits[best] ? j : best;
        double sum = 0;
        for (int64_t j = 0; j < args->width; j++)
            sum += exp((double)logits[j] - logits[best]);
        const int32_t label = softmax_label_column(args, r);
        args->statistics[r] =
            (softmax_statistics){logits[best], (float)sum, label < 0 ? 0 : logits[label], args->first + best};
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
        args->out[r] = (softmax_statistics){top->highest, (float)sum, (float)label_logit, top->best};
    }
}

KERNEL(softmax_grad) {
    const softmax_sums_args *of = &args->of;
    for (int64_t r = 0; r < of->rows; r++) {
        const softmax_statistics *row = &of->statistics[r];
        float *logits = of->logits + r * of->stride;
        for (int64_t j = 0; j < of->stride; j++) {
            double probability = j < of->width ? exp((double)logits[j] - row->highest) / row->sum : 0;
            logits[j] = (float)((probability - (j == softmax_label_column(of, r))) * args->scale);
        }
    }
}

KERNEL(cross_entropy) {
    ref_softmax_sums(on, &args->of);
    ref_softmax_grad(on, args);
}

KERNEL(class_loss) {
    const double spread = args->smoothing / (double)args->width, kept = 1 - (double)args->smoothing;
    for (int64_t r = 0; r < args->rows; r++) {
        const float *logits = args->logits + r * args->width;
        const int32_t label = args->labels[r];
        softmax_statistics row = {.highest = -INFINITY};
        double sum = 0, total = 0;
        for (int64_t j = 0; j < args->width; j++) {
            row.highest = fmaxf(row.highest, logits[j]);
            row.best += class_precedes(logits[j], j, logits[label], label);
            total += logits[j];
        }
        for (int64_t j = 0; j < args->width; j++)
            sum += exp((double)logits[j] - row.highest);
        row.sum = (float)sum;
        row.label_logit = (float)(kept * logits[label] + spread * total);
        args->statistics[r] = row;
        for (int64_t j = 0; args->logits_grad && j < args->width; j++)
            args->logits_grad[r * args->width + j] =
                (float)((exp((double)logits[j] - row.highest) / sum - spread - (j == label) * kept) * args->scale);
    }
}
