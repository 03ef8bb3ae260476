#include "nn/ops/lora.h"

#include "nn/ops/split.h"

static const low_rank *parts_end(const linear_layer *layer) {
    return layer->low_ranks + layer->low_rank_count;
}

#define EACH_PART(part, layer) for (const low_rank *part = (layer)->low_ranks; part < parts_end(layer); part++)

/* ---- DoRA's norms ----
 *
 * Only the matmul kernel can read a quantised weight, so all that they need of it comes from products. */

enum { BAND_OUTPUTS = 128 };

static activation *identity_new(device *on) {
    const int64_t count = (int64_t)BAND_OUTPUTS * BAND_OUTPUTS, bytes = activation_bytes(on, count);
    float *host = NEW_ARRAY(float, count);
    for (int64_t i = 0; i < count; i += BAND_OUTPUTS + 1)
        host[i] = 1;
    dtype_narrow(on->activation_type, host, host, count);
    activation *identity = device_take(on, bytes);
    device_write(on, identity, host, bytes);
    free(host);
    return identity;
}

static process_group *input_sharers(const tape *t, const linear_layer *layer) {
    return linear_splits_inputs(layer) ? split_process_group(t, layer->weight) : NULL;
}

/* Once, since the weight is frozen. */
static void measure_weight(tape *t, const linear_layer *layer) {
    device *on = t->device;
    const product p = product_of(t, layer->weight, layer->transposed, 0);
    const int64_t inputs = product_inputs(&p), band_bytes = activation_bytes(on, BAND_OUTPUTS * inputs);
    activation *identity = identity_new(on), *band = device_take(on, band_bytes);
    for (int64_t first = 0; first < p.outputs; first += BAND_OUTPUTS) {
        const int64_t rows = MIN(BAND_OUTPUTS, p.outputs - first), stride = p.weight->columns;
        const void *from = dtype_at(p.weight->type, parameter_values(p.weight), p.transposed ? first : first * stride);
        LAUNCH(on, matmul, .m = rows, .n = inputs, .k = rows, .a = {identity, BAND_OUTPUTS, false},
               .b = {from, stride, p.transposed}, .b_type = p.weight->type, .factor = 1, .out = band,
               .out_stride = inputs);
        LAUNCH(on, norm_sums, .shape = {rows, 1, inputs, .stride = inputs}, .x = band,
               .out = layer->dora->squares + first);
    }
    device_release(on, band, band_bytes);
    device_release(on, identity, activation_bytes(on, (int64_t)BAND_OUTPUTS * BAND_OUTPUTS));
    all_reduce_floats(input_sharers(t, layer), layer->dora->squares, p.outputs);
    layer->dora->has_squares = true;
}

static void compute_scales(tape *t, const linear_layer *layer, const low_rank *part) {
    device *on = t->device;
    const parameter *downs = layer->downs;
    const int64_t rank = part->up->columns, outputs = part->up->rows, inputs = downs->columns;
    const int64_t down_bytes = activation_bytes(on, rank * inputs), gram_start = round_up(rank * outputs, 64);
    const int64_t sums = gram_start + rank * rank;
    const void *down = dtype_at(downs->type, parameter_values(downs), part->first_rank * inputs);
    activation *loaded = device_take(on, down_bytes);
    float *cross = device_take(on, sums * (int64_t)sizeof(float)), *gram = cross + gram_start;
    LAUNCH(on, load_values, .count = rank * inputs, .values = down, .type = downs->type, .out = loaded);
    product weight = product_of(t, layer->weight, layer->transposed, rank);
    weight.first_output = part->first_output, weight.outputs = weight.out_stride = outputs;
    matmul_args args = product_forward_args(&weight, loaded);
    args.out = cross, args.float_out = true;
    on->kernels.matmul(on, &args);
    LAUNCH(on, matmul, .m = rank, .n = rank, .k = inputs, .a = {loaded, inputs, false}, .b = {down, inputs, true},
           .b_type = downs->type, .factor = 1, .out = gram, .out_stride = rank, .float_out = true);
    all_reduce_floats(input_sharers(t, layer), cross, rank * outputs);
    all_reduce_floats(input_sharers(t, layer), gram, rank * rank);
    const dora_norms *norms = layer->dora;
    LAUNCH(on, dora_scales, .outputs = outputs, .rank = rank, .squares = norms->squares + part->first_output,
           .cross = cross, .gram = gram, .up = parameter_values(part->up), .up_type = part->up->type,
           .scale = part->scale, .magnitudes = parameter_values(part->magnitude),
           .inverse_norms = norms->inverse_norms + part->first_output, .scales = norms->scales + part->first_output);
    device_release(on, cross, sums * (int64_t)sizeof(float));
    device_release(on, loaded, down_bytes);
}

void lora_prepare(tape *t, const linear_layer *layer) {
    dora_norms *norms = layer->dora;
    if (!norms || t->repeating || (t->weights_version && t->weights_version == norms->weights_version))
        return;
    if (!norms->has_squares)
        measure_weight(t, layer);
    norms->weights_version = t->weights_version;
    EACH_PART (part, layer)
        compute_scales(t, layer, part);
}

/* ---- The products ---- */

static dropout_mask mask_of(const tape *t, const lora_product *p, const low_rank *part) {
    dropout_mask mask = tape_mask(t, part->dropout);
    if (mask.rate > 0)
        mask.token_keys += p->first_row;
    return mask;
}

/* Under dropout each module has its own mask, as in peft, and so its own product with A. Otherwise they share one. */
static bool drops(const tape *t, const lora_product *p) {
    return mask_of(t, p, p->layer->low_ranks).rate > 0;
}

static product product_with(const tape *t, const lora_product *p, const parameter *factor) {
    product made = product_of(t, factor, false, p->base.rows);
    made.fillers = p->base.fillers;
    return made;
}

static product lowering(const tape *t, const lora_product *p, const low_rank *part) {
    product down = product_with(t, p, p->layer->downs);
    if (drops(t, p))
        down.first_output = part->first_rank, down.outputs = part->up->columns;
    return down;
}

static product raising(const tape *t, const lora_product *p, const low_rank *part) {
    product up = product_with(t, p, part->up);
    up.in_stride = p->layer->downs->rows;
    up.out_stride = p->base.out_stride;
    up.factor = part->scale * p->base.factor;
    return up;
}

/* With the module's rows of the layer's own weight. */
static product base_part(const lora_product *p, const low_rank *part) {
    product own = p->base;
    own.first_output = part->first_output, own.outputs = part->up->rows;
    return own;
}

static activation *lowered_of(const tape *t, const lora_product *p, const low_rank *part) {
    return activation_at(t->device, p->lowered, part->first_rank);
}

static activation *columns_of(const tape *t, const activation *all, const low_rank *part) {
    return activation_at(t->device, all, part->first_output);
}

/* x under the part's mask, in a buffer to release; NULL if nothing is dropped. Backward makes it again. */
static activation *dropped_input(tape *t, const lora_product *p, const low_rank *part) {
    if (!drops(t, p))
        return NULL;
    activation *dropped = device_take(t->device, p->x_bytes);
    LAUNCH(t->device, dropout, .rows = p->base.rows, .width = product_inputs(&p->base), .mask = mask_of(t, p, part),
           .x = p->x, .out = dropped);
    return dropped;
}

/* On the module's columns: out = (DoRA's factors + shift) x + addend. */
static scale_columns_args scaling(const tape *t, const lora_product *p, const low_rank *part, const activation *x,
                                  float shift, activation *out) {
    return (scale_columns_args){p->base.rows,
                                part->up->rows,
                                p->base.out_stride,
                                columns_of(t, x, part),
                                p->layer->dora->scales + part->first_output,
                                shift,
                                .out = columns_of(t, out, part)};
}

static void raise_into(tape *t, const lora_product *p, const low_rank *part, activation *out) {
    const product up = raising(t, p, part);
    product_forward(t, &up, lowered_of(t, p, part), columns_of(t, out, part), NULL, columns_of(t, out, part));
}

/* In `out`, which may be NULL, the scaled z of the dropped input takes the place of that input's plain product. */
static void scale_dropped(tape *t, const lora_product *p, const low_rank *part, const activation *dropped,
                          activation *out) {
    const product own = base_part(p, part);
    product_forward(t, &own, dropped, NULL, NULL, columns_of(t, p->unscaled, part));
    scale_columns_args args = scaling(t, p, part, p->unscaled, 0, out ? out : p->unscaled);
    args.addend = args.out;
    if (out)
        LAUNCH(t->device, scale_columns, args.rows, args.width, args.stride, args.x, .shift = -1, .addend = args.out,
               .out = args.out);
    raise_into(t, p, part, p->unscaled);
    if (out)
        t->device->kernels.scale_columns(t->device, &args);
}

static void forward_dropped(tape *t, const lora_product *p, activation *out) {
    EACH_PART (part, p->layer) {
        const product down = lowering(t, p, part);
        activation *dropped = dropped_input(t, p, part);
        product_forward(t, &down, dropped, NULL, NULL, lowered_of(t, p, part));
        if (p->layer->dora)
            scale_dropped(t, p, part, dropped, out);
        else if (out)
            raise_into(t, p, part, out);
        device_release(t->device, dropped, p->x_bytes);
    }
}

void lora_forward(tape *t, const lora_product *p, const activation *addend, const float *bias, activation *out) {
    const linear_layer *layer = p->layer;
    const bool scales_all = layer->dora && !drops(t, p);
    activation *sum = scales_all ? p->unscaled : out;
    if (sum)
        product_forward(t, &p->base, p->x, scales_all ? NULL : addend, scales_all ? NULL : bias, sum);
    if (!layer->low_rank_count)
        return;
    if (drops(t, p)) {
        forward_dropped(t, p, out);
        return;
    }
    const product down = lowering(t, p, layer->low_ranks);
    product_forward(t, &down, p->x, NULL, NULL, p->lowered);
    for (const low_rank *part = layer->low_ranks; sum && part < parts_end(layer); part++)
        raise_into(t, p, part, sum);
    if (scales_all && out)
        LAUNCH(t->device, scale_columns, .rows = p->base.rows, .width = linear_outputs(layer),
               .stride = p->base.out_stride, .x = sum, .scales = layer->dora->scales, .bias = bias, .addend = addend,
               .out = out);
}

/* On a split layer one factor is split with it. The other is replicated, and sees only this rank's terms. */
static const parameter *if_replicated(const parameter *factor, const parameter *other) {
    return is_split(other) ? factor : NULL;
}

/* Overwrites z with its gradient. */
static void magnitudes_backward(tape *t, const lora_product *p, const activation *out_grad) {
    const linear_layer *layer = p->layer;
    EACH_PART (part, layer) {
        partial_gradient_begin(t, if_replicated(part->magnitude, layer->downs));
        LAUNCH(t->device, column_dots, .rows = p->base.rows, .width = part->up->rows, .stride = p->base.out_stride,
               .a = columns_of(t, out_grad, part), .b = columns_of(t, p->unscaled, part),
               .weights = layer->dora->inverse_norms + part->first_output, .factor = tape_unscale(t),
               .out = parameter_gradient(part->magnitude));
        partial_gradient_end(t, if_replicated(part->magnitude, layer->downs));
    }
    LAUNCH(t->device, scale_columns, .rows = p->base.rows, .width = linear_outputs(layer), .stride = p->base.out_stride,
           .x = out_grad, .scales = layer->dora->scales, .out = p->unscaled);
}

/* Overwrites the module's columns of `lowered` with their gradient. */
static void raising_backward(tape *t, const lora_product *p, const low_rank *part, const activation *sum_grad) {
    const product up = raising(t, p, part);
    partial_gradient_begin(t, if_replicated(part->up, p->layer->downs));
    product_weight_grad(t, &up, lowered_of(t, p, part), columns_of(t, sum_grad, part));
    partial_gradient_end(t, if_replicated(part->up, p->layer->downs));
    product_input_grad(t, &up, columns_of(t, sum_grad, part), lowered_of(t, p, part), false);
}

/* Adds to `x_grad`, unless that is NULL. */
static void lowering_backward(tape *t, const lora_product *p, const low_rank *part, const activation *out_grad,
                              activation *x_grad) {
    const product down = lowering(t, p, part);
    activation *dropped = dropped_input(t, p, part), *lowered_grad = lowered_of(t, p, part);
    product_weight_grad(t, &down, dropped ? dropped : p->x, lowered_grad);
    if (x_grad)
        product_input_grad(t, &down, lowered_grad, dropped ? dropped : x_grad, !dropped);
    if (x_grad && dropped && p->layer->dora) {
        const product own = base_part(p, part);
        const scale_columns_args args = scaling(t, p, part, out_grad, -1, p->unscaled);
        t->device->kernels.scale_columns(t->device, &args);
        product_input_grad(t, &own, args.out, dropped, true);
    }
    if (x_grad && dropped)
        LAUNCH(t->device, dropout, .rows = p->base.rows, .width = product_inputs(&p->base), .mask = mask_of(t, p, part),
               .x = dropped, .addend = x_grad, .out = x_grad);
    device_release(t->device, dropped, p->x_bytes);
}

void lora_backward(tape *t, const lora_product *p, const activation *out_grad, activation *x_grad, bool accumulate) {
    const linear_layer *layer = p->layer;
    if (layer->dora)
        magnitudes_backward(t, p, out_grad);
    const activation *sum_grad = layer->dora ? p->unscaled : out_grad;
    if (x_grad)
        product_input_grad(t, &p->base, layer->dora && !drops(t, p) ? sum_grad : out_grad, x_grad, accumulate);
    if (!layer->low_rank_count)
        return;
    EACH_PART (part, layer)
        raising_backward(t, p, part, sum_grad);
    partial_gradient_begin(t, if_replicated(layer->downs, layer->low_ranks[0].up));
    for (int i = 0; i < (drops(t, p) ? layer->low_rank_count : 1); i++)
        lowering_backward(t, p, &layer->low_ranks[i], out_grad, x_grad);
    partial_gradient_end(t, if_replicated(layer->downs, layer->low_ranks[0].up));
}
