#include "nn/ops/head.h"

#include "nn/ops/lora.h"
#include "nn/ops/split.h"

/* Each chunk passes over the whole weight three times, so it should be tall; its logits should not be huge. A GPU needs
 * thousands of rows to hide the pass over the float gradient. A frozen weight has none, and its run is one that memory
 * matters to. */
static int64_t chunk_rows(const tape *t, int64_t outputs, bool trains) {
    const int64_t capacity = t->rows->capacity.tokens,
                  most = MIN(capacity, t->chunk_tokens ? t->chunk_tokens : capacity);
    if (t->device->traits.wants_long_passes)
        return MIN(most, MAX(512, MIN(capacity / 4, (INT64_C(1) << 30) / outputs)));
    return MIN(most, MAX(64, MIN(512, (32 << 20) / outputs) / (trains ? 1 : 2)));
}

/* The same on every rank, whose shares of the vocabulary may differ by one. */
static int64_t widest_stride(const tape *t, const parameter *weight) {
    return parameter_padded_rows(&(parameter){.rows = divide_up(weight->whole_rows, split_place(t, weight).size)});
}

/* From the statistics of this rank's logits to those of the whole vocabulary. */
static void merge_statistics(tape *t, process_group *sharers, const softmax_sums_args *softmax, int64_t most_rows) {
    const int64_t row_bytes = sizeof(softmax_statistics), bytes = process_group_size(sharers) * most_rows * row_bytes;
    softmax_statistics *all = device_take(t->device, bytes);
    all_gather(sharers, STREAM_MAIN, softmax->statistics, all, softmax->rows * row_bytes);
    LAUNCH(t->device, softmax_merge, .parts = process_group_size(sharers), .rows = softmax->rows, .of_parts = all,
           .out = softmax->statistics);
    device_release(t->device, all, bytes);
}

/* A weight is followed by rows of zeros, which align the logits. A bias is not. */
static int64_t logit_stride(const output_layer *layer) {
    return layer->bias ? layer->weight->rows : parameter_padded_rows(layer->weight);
}

static const float *bias_values(const output_layer *layer) {
    return layer->bias ? parameter_values(layer->bias) : NULL;
}

static product logit_product(const tape *t, const output_layer *layer, int64_t rows) {
    product p = product_of(t, layer->weight, false, rows);
    if (layer->logits.divisor != 0)
        p.factor = 1 / layer->logits.divisor;
    return p;
}

static product chunk_product(const tape *t, const output_layer *layer, int64_t first, int64_t rows) {
    const parameter *weight = layer->weight;
    product p = logit_product(t, layer, rows);
    p.out_stride = logit_stride(layer);
    p.outputs = t->device->traits.row_alignment > 1 ? p.out_stride : weight->rows;
    p.fillers = MIN(MAX(first + rows - (t->rows->shape.targets - t->rows->fillers.targets), 0), rows);
    return p;
}

/* ---- The product of a chunk, under an adapter ---- */

typedef struct {
    const output_layer *layer;
    lora_product lora;     /* whose `layer` is NULL without LoRA */
    activation *x_grad;    /* apart from x, which LoRA's backward pass reads to the end */
    activation *of_tokens; /* the logits of the token rows */
    int64_t lowered_bytes, unscaled_bytes, of_tokens_bytes;
} head_product;

static activation *take_if(device *on, int64_t bytes) {
    return bytes ? device_take(on, bytes) : NULL;
}

/* With room for `rows` at a time. */
static head_product head_product_open(tape *t, const output_layer *layer, int64_t rows) {
    device *on = t->device;
    head_product made = {layer, .lora = {.layer = layer->lora}};
    if (layer->lora) {
        lora_prepare(t, layer->lora);
        made.lora.x_bytes = activation_bytes(on, rows * layer->weight->columns);
        made.lowered_bytes = activation_bytes(on, rows * layer->lora->downs->rows);
        made.unscaled_bytes = layer->lora->dora ? activation_bytes(on, rows * logit_stride(layer)) : 0;
    }
    made.of_tokens_bytes = layer->tokens.rows ? activation_bytes(on, rows * layer->tokens.rows->rows) : 0;
    made.lora.lowered = take_if(on, made.lowered_bytes);
    made.lora.unscaled = take_if(on, made.unscaled_bytes);
    made.x_grad = take_if(on, t->recording ? made.lora.x_bytes : 0);
    made.of_tokens = take_if(on, made.of_tokens_bytes);
    return made;
}

static void head_product_close(tape *t, const head_product *self) {
    device_release(t->device, self->of_tokens, self->of_tokens_bytes);
    device_release(t->device, self->x_grad, self->lora.x_bytes);
    device_release(t->device, self->lora.unscaled, self->unscaled_bytes);
    device_release(t->device, self->lora.lowered, self->lowered_bytes);
}

static product token_product(const tape *t, const head_product *self) {
    product p = product_of(t, self->layer->tokens.rows, false, self->lora.base.rows);
    p.fillers = self->lora.base.fillers, p.factor = self->lora.base.factor;
    return p;
}

static void move_token_logits(tape *t, const head_product *self, activation *logits, bool takes) {
    const token_rows *tokens = &self->layer->tokens;
    LAUNCH(t->device, move_columns, .rows = self->lora.base.rows, .count = tokens->rows->rows,
           .stride = self->lora.base.out_stride, .ids = tokens->ids, .held = split_rows(t, self->layer->weight),
           .few = self->of_tokens, .all = logits, .takes = takes);
}

/* `p` is over the targets from `first` on, whose rows start at x. */
static void head_product_forward(tape *t, head_product *self, const product *p, int64_t first, const activation *x,
                                 activation *logits) {
    self->lora.base = *p, self->lora.first_row = first, self->lora.x = x;
    if (self->lora.layer)
        lora_forward(t, &self->lora, NULL, bias_values(self->layer), logits);
    else
        product_forward(t, p, x, NULL, bias_values(self->layer), logits);
    if (!self->of_tokens)
        return;
    const product own = token_product(t, self);
    product_forward(t, &own, x, NULL, NULL, self->of_tokens);
    move_token_logits(t, self, logits, false);
}

/* Overwrites x with its gradient. */
static void head_product_backward(tape *t, const head_product *self, activation *x, activation *logits_grad) {
    const output_layer *layer = self->layer;
    const product *p = &self->lora.base;
    if (self->lora.layer) {
        lora_backward(t, &self->lora, logits_grad, self->x_grad, false);
        LAUNCH(t->device, copy_columns, p->rows, p->in_stride, p->in_stride, self->x_grad, .out = x);
    } else if (self->of_tokens) {
        const product own = token_product(t, self);
        const parameter *partial = is_split(layer->weight) ? own.weight : NULL;
        move_token_logits(t, self, logits_grad, true);
        partial_gradient_begin(t, partial);
        product_weight_grad(t, &own, x, self->of_tokens);
        partial_gradient_end(t, partial);
        product_input_grad(t, p, logits_grad, x, false);
        product_input_grad(t, &own, self->of_tokens, x, true);
    } else {
        bias_backward(t, layer->bias, &(tensor){p->rows, p->out_stride, .grad = logits_grad});
        product_weight_grad(t, p, x, logits_grad);
        product_input_grad(t, p, logits_grad, x, false);
    }
}

/* ---- The loss ---- */

/* Leaves the statistics of the whole vocabulary and, when recording, turns the logits into their gradient. */
static void take_softmax(tape *t, const parameter *weight, const softmax_grad_args *softmax, int64_t most_rows) {
    if (t->recording && !is_split(weight)) {
        LAUNCH(t->device, cross_entropy, .of = softmax->of, .scale = softmax->scale, .weights = softmax->weights);
        return;
    }
    t->device->kernels.softmax_sums(t->device, &softmax->of);
    if (is_split(weight))
        merge_statistics(t, t->tensor_group, &softmax->of, most_rows);
    if (t->recording)
        LAUNCH(t->device, softmax_grad, .of = softmax->of, .scale = softmax->scale, .weights = softmax->weights);
}

/* Over the targets from `first` on. */
static softmax_grad_args chunk_softmax(const tape *t, const product *p, head_options options, float cap, int64_t first,
                                       activation *logits) {
    const ragged_batch *rows = t->rows;
    return (softmax_grad_args){.of = {.rows = p->rows,
                                      .width = p->weight->rows,
                                      .stride = p->out_stride,
                                      .labels = rows->target_labels + first,
                                      .logits = logits,
                                      .statistics = rows->statistics + first,
                                      .first = split_rows(t, p->weight).first,
                                      .whole_width = (int32_t)p->weight->whole_rows,
                                      .smoothing = options.smoothing,
                                      .ranks_labels = options.ranks_labels,
                                      .cap = cap},
                               .scale = t->gradient_scale,
                               .weights = rows->target_weights ? rows->target_weights + first : NULL};
}

static void fit_values(tape *t, const product *p, value_loss_kind kind, int64_t first, activation *logits) {
    const ragged_batch *rows = t->rows;
    const int64_t width = p->weight->rows, start = MIN(first, rows->capacity.value_records) * width;
    CHECK(width == rows->capacity.value_width);
    LAUNCH(t->device, value_loss, .rows = p->rows, .width = width, .stride = p->out_stride, .kind = kind,
           .tokens = rows->target_rows + first, .wanted = rows->label_values + start, .logits = logits,
           .outputs = rows->outputs + start, .with_gradient = t->recording, .scale = t->gradient_scale / (float)width);
}

/* When recording, `picked` ends up holding its own gradient, or this rank's term of it. */
static void chunked_loss(tape *t, tensor *picked, const output_layer *layer, head_options options) {
    const parameter *weight = layer->weight;
    device *on = t->device;
    const int64_t stride = logit_stride(layer), most = chunk_rows(t, widest_stride(t, weight), !weight->group->frozen);
    const int64_t logit_bytes = activation_bytes(on, most * stride);
    const int64_t chunk =
        MIN(most, round_up(divide_up(picked->rows, MAX(divide_up(picked->rows, most), 1)), on->traits.row_alignment));
    head_product head = head_product_open(t, layer, most);
    activation *logits = device_take(on, logit_bytes);
    for (int64_t first = 0; first < picked->rows; first += chunk) {
        const product p = chunk_product(t, layer, first, MIN(chunk, picked->rows - first));
        const softmax_grad_args softmax = chunk_softmax(t, &p, options, layer->logits.cap, first, logits);
        activation *x = activation_at(on, picked->data, first * picked->width);
        head_product_forward(t, &head, &p, first, x, logits);
        if (options.fits_values)
            fit_values(t, &p, options.value_loss, first, logits);
        else
            take_softmax(t, weight, &softmax, most);
        if (options.ranks_labels && !t->recording && t->rows->predictions)
            LAUNCH(on, argmax, .rows = p.rows, .width = weight->rows, .stride = stride, .logits = logits,
                   .out = t->rows->predictions + first);
        if (t->recording)
            head_product_backward(t, &head, x, logits);
    }
    device_release(on, logits, logit_bytes);
    head_product_close(t, &head);
}

typedef struct {
    const parameter *weight;
    tensor *x, *picked;
} head_saved;

static void head_backward(tape *t, const void *saved) {
    const head_saved *s = saved;
    all_reduce_activations(split_process_group(t, s->weight), s->picked->data, s->picked->rows * s->picked->width);
    bool accumulate;
    activation *x_grad = tape_grad(t, s->x, &accumulate);
    LAUNCH(t->device, gather_rows, .rows = s->x->rows, .width = s->x->width, .index = t->rows->target_places,
           .table = s->picked->data, .table_type = t->device->activation_type, .addend = accumulate ? x_grad : NULL,
           .out = x_grad);
}

static tensor *pick_targets(tape *t, tensor *x) {
    tape_read(t, x);
    tensor *picked = tape_tensor(t, t->rows->shape.targets, x->width);
    LAUNCH(t->device, gather_rows, .rows = picked->rows, .width = x->width, .index = t->rows->target_rows,
           .table = x->data, .table_type = t->device->activation_type, .out = picked->data);
    return picked;
}

void op_head(tape *t, tensor *x, const output_layer *layer, head_options options) {
    CHECK(!is_split(layer->weight) || !(layer->bias || options.ranks_labels || options.fits_values));
    CHECK(layer->logits.cap == 0 || !(options.ranks_labels || options.fits_values));
    /* A filler target would add to a bias's gradient, unless it has a weight, which is 0. */
    CHECK(!layer->bias || !t->rows->capacity.filler_tokens || t->rows->target_weights);
    const head_saved s = {layer->weight, x, pick_targets(t, x)};
    chunked_loss(t, s.picked, layer, options);
    RECORD(t, true, NULL, head_backward, s);
}

/* An adapter's kernels work on activations, so these logits are rounded as a training pass's are. */
static void adapted_logits(tape *t, const tensor *picked, const output_layer *layer, float *out) {
    enum { CHUNK_ROWS = 64 };
    device *on = t->device;
    const int64_t most = MIN(CHUNK_ROWS, t->rows->capacity.tokens), outputs = layer->weight->rows;
    head_product head = head_product_open(t, layer, most);
    activation *logits = device_take(on, activation_bytes(on, most * outputs));
    for (int64_t first = 0; first < picked->rows; first += most) {
        const product p = logit_product(t, layer, MIN(most, picked->rows - first));
        head_product_forward(t, &head, &p, first, activation_at(on, picked->data, first * picked->width), logits);
        LAUNCH(on, scale_columns, p.rows, outputs, outputs, logits, .shift = 1, .out = out + first * outputs,
               .float_out = true);
    }
    device_release(on, logits, activation_bytes(on, most * outputs));
    head_product_close(t, &head);
}

void op_logits(tape *t, tensor *x, const output_layer *layer, float *out) {
    CHECK(!t->recording);
    const tensor *picked = pick_targets(t, x);
    const product p = logit_product(t, layer, picked->rows);
    matmul_args args = product_forward_args(&p, picked->data);
    args.out = out, args.float_out = true, args.bias = bias_values(layer);
    if (layer->lora || layer->tokens.rows)
        adapted_logits(t, picked, layer, out);
    else
        product_run(t, &p, &args);
    if (layer->logits.cap != 0)
        LAUNCH(t->device, soft_cap, .count = p.rows * p.outputs, .cap = layer->logits.cap, .x = out);
    tape_record(t, false, NULL, NULL, NULL, 0);
}
