#include "nn/ops/experts.h"

#include "nn/ops/split.h"

typedef struct {
    const expert_mlps *mlps;
    routing chosen;
    tensor *x, *residual, *out;
    tensor *gate_input; /* `gate_up`'s results for each token's choices; its rows are the groups' */
} experts_saved;

/* ---- Memory that is given back within the op ---- */

typedef struct {
    void *data;
    int64_t bytes;
} temporary;

static temporary take(tape *t, int64_t bytes) {
    return (temporary){device_take(t->device, bytes), bytes};
}

static temporary take_rows(tape *t, const expert_groups *groups, int64_t width) {
    return take(t, activation_bytes(t->device, t->rows->capacity.tokens * groups->top_k * width));
}

static void release(tape *t, temporary used) {
    device_release(t->device, used.data, used.bytes);
}

/* ---- The three products of the experts' matrices: out = factor * x W[e]^T, and its two gradients ---- */

typedef struct {
    const expert_groups *groups;
    const void *values;
    dtype type;
    bool transposed; /* W[e] is stored as [in, out] */
    int64_t outputs, inputs;
    float factor;
} matrices;

static matrices matrices_of(const expert_groups *groups, const parameter *weight, bool transposed) {
    CHECK(weight->rows % groups->experts == 0);
    const int64_t rows = weight->rows / groups->experts, columns = weight->columns;
    return (matrices){groups,     parameter_values(weight),    weight->type,
                      transposed, transposed ? columns : rows, transposed ? rows : columns,
                      1};
}

static void count_flops(tape *t, const matrices *of) {
    const int64_t rows = (of->groups->tokens - t->rows->fillers.tokens) * of->groups->top_k;
    t->flops += 2 * (double)rows * (double)of->outputs * (double)of->inputs;
}

static void multiply(tape *t, const matrices *of, grouped_operand x, const float *bias, activation *out,
                     bool accumulate) {
    LAUNCH(t->device, grouped_matmul, .groups = *of->groups, .n = of->outputs, .k = of->inputs, .a = x, .b = of->values,
           .b_transposed = !of->transposed, .b_type = of->type, .factor = of->factor, .bias = bias, .out = out,
           .accumulate = accumulate);
    count_flops(t, of);
}

static void multiply_back(tape *t, const matrices *of, grouped_operand out_grad, activation *x_grad, bool accumulate) {
    matrices back = *of;
    back.transposed = !of->transposed, back.outputs = of->inputs, back.inputs = of->outputs;
    multiply(t, &back, out_grad, NULL, x_grad, accumulate);
}

static void add_weight_grad(tape *t, const matrices *of, grouped_operand x, grouped_operand out_grad, float *grad,
                            bool overwrites) {
    if (!grad)
        return;
    const bool turned = of->transposed;
    LAUNCH(t->device, grouped_weight_grad, .groups = *of->groups, .m = turned ? of->inputs : of->outputs,
           .n = turned ? of->outputs : of->inputs, .a = turned ? x : out_grad, .b = turned ? out_grad : x,
           .factor = of->factor * tape_unscale(t), .out = grad, .overwrites = overwrites);
    count_flops(t, of);
}

static grouped_operand by_row(const activation *data) {
    return (grouped_operand){data, false};
}

static grouped_operand by_token(const activation *data) {
    return (grouped_operand){data, true};
}

/* ---- A grouped_linear, with its LoRA ---- */

typedef struct {
    const grouped_linear *layer;
    matrices weight, lora_a, lora_b;
    temporary separated;    /* lora_b as [experts, out, rank] */
    temporary lowered;      /* x A^T */
    temporary lowered_grad; /* from projection_input_grad on */
} projection;

static bool layer_trains(const grouped_linear *layer) {
    return parameter_trains(layer->weight) || parameter_trains(layer->bias) || parameter_trains(layer->lora_a);
}

static projection projection_begin(tape *t, const expert_groups *groups, const grouped_linear *layer) {
    projection p = {layer, .weight = matrices_of(groups, layer->weight, layer->transposed)};
    if (!layer->lora_a)
        return p;
    p.lora_a = matrices_of(groups, layer->lora_a, false);
    const parameter *b = layer->lora_b;
    const int64_t rank = p.lora_a.outputs;
    CHECK(p.lora_a.inputs == p.weight.inputs && b->rows == p.weight.outputs && b->columns == rank * groups->experts);
    p.separated = take(t, dtype_bytes(b->type, parameter_elements(b)));
    p.lowered = take_rows(t, groups, rank);
    p.lora_b = (matrices){groups, p.separated.data, b->type, false, b->rows, rank, layer->lora_scale};
    LAUNCH(t->device, separate_experts, .groups = *groups, .count = b->rows * rank, .type = b->type,
           .from = parameter_values(b), .to = p.separated.data);
    return p;
}

static void projection_end(tape *t, const projection *p) {
    release(t, p->lowered_grad);
    release(t, p->lowered);
    release(t, p->separated);
}

static void project(tape *t, const expert_groups *groups, const grouped_linear *layer, grouped_operand x,
                    const float *bias, activation *out) {
    const projection p = projection_begin(t, groups, layer);
    multiply(t, &p.weight, x, bias, out, false);
    if (layer->lora_a) {
        multiply(t, &p.lora_a, x, NULL, p.lowered.data, false);
        multiply(t, &p.lora_b, by_row(p.lowered.data), NULL, out, true);
    }
    projection_end(t, &p);
}

/* `x_grad` may be NULL. */
static void projection_input_grad(tape *t, projection *p, grouped_operand out_grad, activation *x_grad) {
    if (x_grad)
        multiply_back(t, &p->weight, out_grad, x_grad, false);
    if (!p->layer->lora_a)
        return;
    p->lowered_grad = take(t, p->lowered.bytes);
    multiply_back(t, &p->lora_b, out_grad, p->lowered_grad.data, false);
    if (x_grad)
        multiply_back(t, &p->lora_a, by_row(p->lowered_grad.data), x_grad, true);
}

static void add_lora_b_grad(tape *t, const projection *p, grouped_operand x, grouped_operand out_grad) {
    const parameter *b = p->layer->lora_b;
    const double flops = t->flops;
    multiply(t, &p->lora_a, x, NULL, p->lowered.data, false);
    t->flops = flops; /* the count is of the model's work, which making a result again does not add to */
    const temporary grad = take(t, parameter_elements(b) * (int64_t)sizeof(float));
    add_weight_grad(t, &p->lora_b, by_row(p->lowered.data), out_grad, grad.data, true);
    LAUNCH(t->device, interleave_experts, .groups = *p->weight.groups, .count = b->rows * p->lora_b.inputs,
           .from = grad.data, .to = parameter_gradient(b));
    release(t, grad);
}

/* On a split layer one factor is split with it. The other is replicated, and sees only this rank's terms. */
static void projection_weight_grads(tape *t, const projection *p, grouped_operand x, grouped_operand out_grad) {
    const grouped_linear *layer = p->layer;
    add_weight_grad(t, &p->weight, x, out_grad, parameter_gradient(layer->weight), false);
    if (!parameter_trains(layer->lora_a))
        return;
    const parameter *replicated = !is_split(layer->weight)  ? NULL
                                  : is_split(layer->lora_a) ? layer->lora_b
                                                            : layer->lora_a;
    partial_gradient_begin(t, replicated);
    add_weight_grad(t, &p->lora_a, x, by_row(p->lowered_grad.data), parameter_gradient(layer->lora_a), false);
    add_lora_b_grad(t, p, x, out_grad);
    partial_gradient_end(t, replicated);
}

static void add_bias_grad(tape *t, const projection *p, grouped_operand out_grad, const activation *weights) {
    if (parameter_trains(p->layer->bias))
        LAUNCH(t->device, grouped_bias_grad, .groups = *p->weight.groups, .width = p->weight.outputs, .x = out_grad,
               .weights = weights, .factor = tape_unscale(t), .out = parameter_gradient(p->layer->bias));
}

/* ---- The op ---- */

static process_group *sharers_of(const tape *t, const experts_saved *s) {
    return split_process_group(t, s->mlps->down.weight);
}

/* It must enter the sum over the ranks once. */
static const float *down_bias(const tape *t, const experts_saved *s) {
    return process_group_rank(sharers_of(t, s)) == 0 ? parameter_values(s->mlps->down.bias) : NULL;
}

static int64_t hidden_width(const experts_saved *s) {
    return s->gate_input->width / s->chosen.groups.top_k / gate_inputs(s->mlps->gate);
}

static temporary make_hidden(tape *t, const experts_saved *s) {
    const temporary hidden = take_rows(t, &s->chosen.groups, hidden_width(s));
    LAUNCH(t->device, gate, .kind = s->mlps->gate, .rows = expert_rows(&s->chosen.groups), .width = hidden_width(s),
           .x = s->gate_input->data, .out = hidden.data, .clamp = s->mlps->clamp);
    return hidden;
}

static void give_weights_grad(tape *t, const experts_saved *s, activation *grad) {
    tensor *weights = s->chosen.weights;
    if (!weights->needs_grad) {
        device_release(t->device, grad, weights->bytes);
        return;
    }
    all_reduce_activations(sharers_of(t, s), grad, weights->rows * weights->width);
    tape_give_grad(t, weights, &grad);
}

/* Leaves the gradient of the gate's input in that input's place. */
static void down_backward(tape *t, const experts_saved *s) {
    const expert_groups *groups = &s->chosen.groups;
    const tensor *weights = s->chosen.weights;
    const grouped_operand out_grad = by_token(s->out->grad);
    const temporary hidden = make_hidden(t, s), hidden_grad = take(t, hidden.bytes);
    projection down = projection_begin(t, groups, &s->mlps->down);
    projection_input_grad(t, &down, out_grad, hidden_grad.data);
    activation *weights_grad = device_take(t->device, weights->bytes);
    LAUNCH(t->device, combine_grad, .groups = *groups, .hidden_width = hidden_width(s), .width = s->out->width,
           .hidden = hidden.data, .hidden_grad = hidden_grad.data, .weights = weights->data, .bias = down_bias(t, s),
           .out_grad = s->out->grad, .weights_grad = weights_grad);
    give_weights_grad(t, s, weights_grad);
    projection_weight_grads(t, &down, by_row(hidden.data), out_grad);
    add_bias_grad(t, &down, out_grad, weights->data);
    projection_end(t, &down);
    LAUNCH(t->device, gate_grad, .kind = s->mlps->gate, .rows = expert_rows(groups), .width = hidden_width(s),
           .x = s->gate_input->data, .out_grad = hidden_grad.data, .x_grad = s->gate_input->data,
           .clamp = s->mlps->clamp);
    release(t, hidden_grad);
    release(t, hidden);
}

static void add_input_grad(tape *t, const experts_saved *s, const activation *of_rows) {
    bool accumulate;
    activation *grad = tape_grad(t, s->x, &accumulate);
    /* What x's gradient holds by now is whole on every rank, and must enter the sum once. */
    LAUNCH(t->device, combine, .groups = s->chosen.groups, .width = s->x->width, .x = of_rows,
           .addend = accumulate && process_group_rank(sharers_of(t, s)) == 0 ? grad : NULL, .out = grad);
    all_reduce_activations(sharers_of(t, s), grad, s->x->rows * s->x->width);
}

static void gate_up_backward(tape *t, const experts_saved *s) {
    const grouped_operand out_grad = by_row(s->gate_input->data);
    const temporary of_rows = s->x->needs_grad ? take_rows(t, &s->chosen.groups, s->x->width) : (temporary){0};
    projection gate_up = projection_begin(t, &s->chosen.groups, &s->mlps->gate_up);
    projection_input_grad(t, &gate_up, out_grad, of_rows.data);
    if (s->x->needs_grad)
        add_input_grad(t, s, of_rows.data);
    release(t, of_rows);
    if (layer_trains(gate_up.layer))
        tape_restore(t, s->x);
    projection_weight_grads(t, &gate_up, by_token(s->x->data), out_grad);
    add_bias_grad(t, &gate_up, out_grad, NULL);
    projection_end(t, &gate_up);
}

static void experts_backward(tape *t, const void *saved) {
    const experts_saved *s = saved;
    down_backward(t, s);
    gate_up_backward(t, s);
    if (s->residual && s->residual->needs_grad)
        tape_give_grad(t, s->residual, &s->out->grad);
}

/* Where the ranks have terms to sum, the residual comes last, as in op_linear. */
static void down_forward(tape *t, const experts_saved *s) {
    const expert_groups *groups = &s->chosen.groups;
    const tensor *out = s->out;
    const temporary hidden = make_hidden(t, s), of_rows = take_rows(t, groups, out->width);
    process_group *sharers = sharers_of(t, s);
    project(t, groups, &s->mlps->down, by_row(hidden.data), NULL, of_rows.data);
    LAUNCH(t->device, combine, .groups = *groups, .width = out->width, .x = of_rows.data,
           .weights = s->chosen.weights->data, .bias = down_bias(t, s),
           .addend = s->residual && !sharers ? s->residual->data : NULL, .out = out->data);
    release(t, of_rows);
    release(t, hidden);
    all_reduce_activations(sharers, out->data, out->rows * out->width);
    if (sharers && s->residual)
        LAUNCH(t->device, add, .count = out->rows * out->width, .a = out->data, .b = s->residual->data,
               .out = out->data);
}

tensor *op_experts(tape *t, tensor *x, const routing *chosen, const expert_mlps *mlps, tensor *residual) {
    const expert_groups *groups = &chosen->groups;
    const matrices gate_up = matrices_of(groups, mlps->gate_up.weight, mlps->gate_up.transposed),
                   down = matrices_of(groups, mlps->down.weight, mlps->down.transposed);
    CHECK(x->rows == groups->tokens && x->width == gate_up.inputs);
    CHECK(gate_up.outputs == down.inputs * gate_inputs(mlps->gate));
    const bool needs_grad = layer_trains(&mlps->gate_up) || layer_trains(&mlps->down) || x->needs_grad ||
                            chosen->weights->needs_grad || (residual && residual->needs_grad);
    tape_save_or_remake(t, x, layer_trains(&mlps->gate_up));
    tape_save_if(t, chosen->weights, needs_grad);
    tape_read(t, residual);
    experts_saved s = {mlps, *chosen, x, residual, .out = tape_tensor(t, x->rows, down.outputs)};
    s.out->producer = mlps;
    s.gate_input = tape_tensor(t, x->rows, groups->top_k * gate_up.outputs);
    tape_save_if(t, consume(s.gate_input), needs_grad);
    project(t, groups, &mlps->gate_up, by_token(x->data), parameter_values(mlps->gate_up.bias), s.gate_input->data);
    if (mlps != t->skipped_producer)
        down_forward(t, &s);
    RECORD(t, needs_grad, s.out, experts_backward, s);
    return s.out;
}
