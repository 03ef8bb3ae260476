#include "nn/ops.h"
#include "nn/products.h"

/* Each chunk passes over the whole weight three times, so it should be tall; its logits should not be huge. */
static int64_t chunk_rows(const tape *t, int64_t vocabulary) {
    const int64_t tallest = 512, shortest = 64, most_logits = 32 << 20;
    return MIN(t->capacity, MAX(shortest, MIN(tallest, most_logits / vocabulary)));
}

/* When recording, `picked` ends up holding its own gradient. */
static void chunked_loss(tape *t, tensor *picked, const parameter *weight, const ragged_batch *rows) {
    const int64_t vocabulary = weight->rows, most = chunk_rows(t, vocabulary);
    const int64_t logit_bytes = most * vocabulary * (int64_t)sizeof(float);
    const int64_t statistic_bytes = most * (int64_t)sizeof(softmax_statistics);
    float *logits = device_take(t->device, logit_bytes);
    softmax_statistics *statistics = device_take(t->device, statistic_bytes);
    for (int64_t first = 0, count; first < picked->rows; first += count) {
        count = divide_up(picked->rows - first, divide_up(picked->rows - first, most));
        float *x = picked->data + first * picked->width;
        const int32_t *labels = rows->target_labels + first;
        product_forward(t, weight, count, x, NULL, NULL, logits);
        LAUNCH(t->device, softmax_exp, count, vocabulary, labels, logits, statistics);
        LAUNCH(t->device, cross_entropy, count, vocabulary, labels, statistics, logits, t->recording, rows->loss);
        if (t->recording)
            product_backward(t->device, weight, count, x, logits, x, false);
    }
    device_release(t->device, statistics, statistic_bytes);
    device_release(t->device, logits, logit_bytes);
}

typedef struct {
    const ragged_batch *rows;
    tensor *x, *picked;
} head_saved;

static void head_backward(tape *t, const void *saved) {
    const head_saved *s = saved;
    bool accumulate;
    float *x_grad = tape_grad(t, s->x, &accumulate);
    if (!accumulate)
        device_zero(t->device, x_grad, s->x->rows * s->x->width * (int64_t)sizeof(float));
    LAUNCH(t->device, scatter_rows, s->picked->rows, s->x->width, s->rows->target_rows, -1, s->picked->data, x_grad);
}

void op_head(tape *t, tensor *x, const parameter *weight, const ragged_batch *rows) {
    head_saved s = {rows, x, tape_tensor(t, rows->targets, x->width)};
    LAUNCH(t->device, gather_rows, rows->targets, x->width, rows->target_rows, x->data, s.picked->data);
    if (rows->logits)
        product_forward(t, weight, rows->targets, s.picked->data, NULL, NULL, rows->logits);
    else
        chunked_loss(t, s.picked, weight, rows);
    RECORD(t, head_backward, s);
}
