/* The start of a vision transformer: from pixels to tokens. */
#include "nn/ops/image.h"

static tensor *cut_patches(tape *t, const patch_layer *layer) {
    const ragged_shape *shape = &t->rows->shape;
    tensor *out = tape_tensor(t, shape->tokens, layer->projection.weight->columns);
    const cut_patches_args args = {shape->records, layer->image_size, layer->patch_size,
                                   *layer->pixels, t->rows->pixels,   out->data};
    CHECK(shape->tokens == shape->records * patch_rows(&args) && out->width == patch_width(&args));
    t->device->kernels.cut_patches(t->device, &args);
    return out;
}

/* It is its own gradient. */
static void copy_patch_rows(tape *t, const tensor *like, const activation *from, activation *to) {
    LAUNCH(t->device, gather_rows, .rows = like->rows, .width = like->width, .index = t->rows->ids.index, .table = from,
           .table_type = t->device->activation_type, .out = to);
}

typedef struct {
    tensor *x, *out;
} cleared_saved;

static void clear_backward(tape *t, const void *saved) {
    const cleared_saved *s = saved;
    activation *x_grad = device_take(t->device, s->x->bytes);
    copy_patch_rows(t, s->x, s->out->grad, x_grad);
    tape_give_grad(t, s->x, &x_grad);
}

/* The projection's bias is not for the class tokens. */
static tensor *clear_class_tokens(tape *t, tensor *x) {
    tape_read(t, x);
    const cleared_saved s = {x, tape_tensor(t, x->rows, x->width)};
    copy_patch_rows(t, x, x->data, s.out->data);
    RECORD(t, x->needs_grad, s.out, clear_backward, s);
    return s.out;
}

tensor *op_embed_patches(tape *t, const patch_layer *layer) {
    tensor *x = op_linear(t, consume(cut_patches(t, layer)), &layer->projection, NULL);
    x = clear_class_tokens(t, consume(x));
    return op_add_rows(t, consume(x), layer->class_token, 0, &t->rows->prompt_places);
}
