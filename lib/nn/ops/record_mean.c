/* Mean pooling, for a classifier. */
#include "nn/ops/ops.h"

typedef struct {
    tensor *x, *out;
} mean_saved;

static void average(tape *t, const tensor *like, const activation *x, activation *out) {
    LAUNCH(t->device, record_mean, .tokens = like->rows, .records = t->rows->shape.records, .width = like->width,
           .offsets = t->rows->offsets, .x = x, .out = out);
}

static void mean_backward(tape *t, const void *saved) {
    const mean_saved *s = saved;
    average(t, s->out, s->out->grad, s->out->grad);
    tape_give_grad(t, s->x, &s->out->grad);
}

tensor *op_record_mean(tape *t, tensor *x) {
    CHECK(!t->rows->cache && x->rows == t->rows->shape.tokens);
    tape_read(t, x);
    const activation *values = x->data;
    const mean_saved s = {x, tape_tensor_reusing(t, x)};
    average(t, s.out, values, s.out->data);
    RECORD(t, x->needs_grad, s.out, mean_backward, s);
    return s.out;
}
