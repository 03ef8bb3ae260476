#include "nn/ops/chunks.h"

typedef struct {
    rowwise_part part;
    tensor *x, *second, *residual, *out;
} chunks_saved;

/* While a chunk is open, the tape's pass is its rows alone. */
typedef struct {
    int64_t first, count;
    ragged_batch rows, *whole;
    tape_mark before;
} chunk;

static void chunk_open(tape *t, chunk *self, const chunks_saved *s, int64_t first) {
    const int64_t count = MIN(t->chunk_tokens, s->x->rows - first);
    *self = (chunk){first, count, *t->rows, t->rows, tape_here(t)};
    ragged_batch *rows = t->rows = &self->rows;
    const int64_t real = s->x->rows - (s->part.on_targets ? rows->fillers.targets : rows->fillers.tokens);
    rows->capacity.tokens = t->chunk_tokens;
    rows->shape.tokens = rows->shape.targets = count;
    rows->fillers.tokens = rows->fillers.targets = MIN(MAX(first + count - real, 0), count);
    rows->token_keys += first;
    if (rows->target_keys)
        rows->target_keys += first;
}

static void chunk_close(tape *t, const chunk *self) {
    tape_rewind(t, self->before, NULL);
    t->rows = self->whole;
}

static void copy_rows(tape *t, const tensor *piece, const activation *from, activation *to, bool accumulate) {
    LAUNCH(t->device, copy_columns, .rows = piece->rows, .width = piece->width, .stride = piece->width, .x = from,
           .out = to, .accumulate = accumulate);
}

static activation *rows_in(const tape *t, const chunk *at, const tensor *whole, const activation *array) {
    return activation_at(t->device, array, at->first * whole->width);
}

static tensor *piece_of(tape *t, const chunk *at, const tensor *whole) {
    if (!whole)
        return NULL;
    tensor *piece = tape_tensor(t, at->count, whole->width);
    copy_rows(t, piece, rows_in(t, at, whole, whole->data), piece->data, false);
    piece->needs_grad = whole->needs_grad;
    t->claimed = t->tensors.count; /* so that it outlives the records of the part */
    return piece;
}

/* Returns whether x had a gradient already. */
static bool prepare_grad(tape *t, tensor *x) {
    bool accumulate = false;
    if (x && x->needs_grad)
        tape_grad(t, x, &accumulate);
    return accumulate;
}

static void hand_back_grad(tape *t, const chunk *at, const tensor *piece, const tensor *whole, bool accumulate) {
    if (whole && whole->needs_grad)
        copy_rows(t, piece, piece->grad, rows_in(t, at, whole, whole->grad), accumulate);
}

static tensor *run_again(tape *t, const rowwise_part *part, tensor *x, tensor *second) {
    const double flops = t->flops;
    t->skipped_producer = part->producer;
    t->repeating = true;
    tensor *again = part->forward(t, part->weights, x, second, NULL);
    t->repeating = false;
    t->skipped_producer = NULL;
    t->flops = flops;
    return again;
}

static void chunks_backward(tape *t, const void *saved) {
    const chunks_saved *s = saved;
    device_release(t->device, s->out->data, s->out->bytes); /* its readers are done, and x may take its place */
    s->out->data = NULL;
    tape_restore(t, s->x);
    const bool adds_to_x = prepare_grad(t, s->x), adds_to_second = prepare_grad(t, s->second);
    for (int64_t first = 0; first < s->x->rows; first += t->chunk_tokens) {
        chunk at;
        chunk_open(t, &at, s, first);
        tensor *x = piece_of(t, &at, s->x), *second = piece_of(t, &at, s->second);
        tensor *again = run_again(t, &s->part, x, second);
        bool accumulate;
        activation *grad = tape_grad(t, again, &accumulate);
        copy_rows(t, again, rows_in(t, &at, s->out, s->out->grad), grad, accumulate);
        tape_unwind(t, at.before.nodes);
        hand_back_grad(t, &at, x, s->x, adds_to_x);
        hand_back_grad(t, &at, second, s->second, adds_to_second);
        chunk_close(t, &at);
    }
    if (s->residual && s->residual->needs_grad)
        tape_give_grad(t, s->residual, &s->out->grad);
}

/* Returns whether the result needs a gradient. */
static bool run_chunks(tape *t, const chunks_saved *s) {
    bool needs_grad = false;
    for (int64_t first = 0; first < s->x->rows; first += t->chunk_tokens) {
        chunk at;
        chunk_open(t, &at, s, first);
        tensor *x = piece_of(t, &at, s->x), *second = piece_of(t, &at, s->second);
        const tensor *result = s->part.forward(t, s->part.weights, x, second, piece_of(t, &at, s->residual));
        copy_rows(t, result, result->data, rows_in(t, &at, s->out, s->out->data), false);
        needs_grad |= result->needs_grad;
        chunk_close(t, &at);
    }
    return needs_grad;
}

tensor *op_in_chunks(tape *t, rowwise_part part, tensor *x, tensor *second, tensor *residual) {
    CHECK(tape_takes_chunks(t) && x->data);
    const chunks_saved s = {part, x, second, residual, tape_tensor(t, x->rows, x->width)};
    s.out->producer = part.producer;
    /* A block that runs again for backward, and ends with this part, has no use for the result. */
    const bool needs_grad = part.producer == t->skipped_producer || run_chunks(t, &s);
    /* The inputs are declared last, since the part's own ops would release what is consumed. */
    tape_save_or_remake(t, x, needs_grad);
    tape_save_if(t, second, needs_grad);
    tape_read(t, residual);
    RECORD(t, needs_grad, s.out, chunks_backward, s);
    return s.out;
}
