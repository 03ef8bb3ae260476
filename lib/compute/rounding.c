/* 16-bit precision on a CPU: the kernels work on floats, and each activation that they store is then rounded. That
 * gives a GPU's numbers, its overflows included, but not its saving in memory. */
#define FLOAT_ACTIVATIONS
#include "compute/device.h"
#include "compute/tables.h"

static void round_rows(const device *on, float *x, int64_t rows, int64_t width, int64_t stride) {
#pragma omp parallel for num_threads(threads_for(on, rows *width))
    for (int64_t row = 0; row < rows; row++)
        dtype_round(on->settings.precision.activations, x + row * stride, width);
}

static void round_flat(const device *on, float *x, int64_t count) {
    const int64_t piece = 4096;
#pragma omp parallel for num_threads(threads_for(on, count))
    for (int64_t at = 0; at < count; at += piece)
        dtype_round(on->settings.precision.activations, x + at, MIN(piece, count - at));
}

static void round_norm(const device *on, float *x, const norm_shape *shape) {
    round_rows(on, x, shape->rows, shape->groups * shape->width, shape->stride);
}

static void round_tokens(const device *on, float *x, const attention_shape *shape, int64_t width) {
    round_rows(on, x, shape->tokens, width, width);
}

static void round_paged_attention(const device *on, const paged_attention_args *args) {
    round_flat(on, args->out, args->in.of.tokens * args->in.layout.heads * args->in.layout.head_width);
}

static void round_resumed_rule(const device *on, const resume_delta_rule_args *args) {
    round_flat(on, args->out, args->of.tokens * args->layout.value_heads * args->layout.value_width);
}

static void round_delta_rule(const device *on, const delta_rule_args *args) {
    const delta_layout *layout = &args->shape.layout;
    round_flat(on, args->out, args->shape.tokens * layout->value_heads * layout->value_width);
}

static void round_delta_rule_grad(const device *on, const delta_rule_grad_args *args) {
    const delta_shape *shape = &args->forward.shape;
    round_flat(on, args->qkv_grad, shape->tokens * delta_qkv_width(&shape->layout));
    round_flat(on, args->ab_grad, shape->tokens * 2 * shape->layout.value_heads);
}

static void round_gate_grad(const device *on, const gate_grad_args *args) {
    round_flat(on, args->x_grad, args->rows * gate_stride(args->kind, args->width, args->up));
    if (args->up)
        round_flat(on, args->up_grad, args->rows * args->width);
}

static void round_logits_grad(const device *on, const route_grad_args *args) {
    if (args->logits_grad)
        round_flat(on, args->logits_grad, args->forward.groups.tokens * args->forward.groups.experts);
}

static void round_combine_grad(const device *on, const combine_grad_args *args) {
    round_flat(on, args->hidden, expert_rows(&args->groups) * args->hidden_width);
    round_flat(on, args->hidden_grad, expert_rows(&args->groups) * args->hidden_width);
    round_flat(on, args->weights_grad, expert_rows(&args->groups));
}

static void round_convolution_grads(const device *on, const causal_convolve_grad_args *args) {
    float *const grads[] = {args->x_grad, args->in_gate_grad, args->out_gate_grad};
    for (size_t i = 0; i < COUNT(grads); i++)
        round_rows(on, grads[i], grads[i] ? args->of.rows : 0, args->of.channels, args->of.stride);
}

static void round_gated_norm_grads(const device *on, const gated_norm_grad_args *args) {
    const int64_t width = args->of.heads * args->of.width;
    round_flat(on, args->grad, args->of.rows * width);
    round_rows(on, args->gates_grad, args->of.rows, width, args->of.gate_stride);
}

/* Each kernel that stores activations, and which they are. */
#define STORES(S)                                                                                                     \
    S(matmul, round_rows(on, args->out, args->float_out ? 0 : args->m, args->n, args->out_stride))                    \
    S(scale_columns, round_rows(on, args->out, args->float_out ? 0 : args->rows, args->width, args->stride))          \
    S(add, round_flat(on, args->out, args->count))                                                                    \
    S(gather_rows, round_rows(on, args->out, args->rows, args->width, args->width))                                   \
    S(dropout, round_rows(on, args->out, args->rows, args->width, args->width))                                       \
    S(normalize, round_norm(on, args->out, &args->shape))                                                             \
    S(normalize_grad, round_norm(on, args->x_grad, &args->shape))                                                     \
    S(rope, round_rows(on, args->x, args->rows, args->heads * args->head_width, args->stride))                        \
    S(attention, round_tokens(on, args->out, &args->shape, args->shape.layout.heads * args->shape.layout.head_width)) \
    S(attention_grad,                                                                                                 \
      round_tokens(on, args->qkv_grad, &args->forward.shape, attention_qkv_width(&args->forward.shape.layout)))       \
    S(paged_attention, round_paged_attention(on, args))                                                               \
    S(resume_convolution, round_flat(on, args->out, args->of.rows * args->of.channels))                               \
    S(resume_delta_rule, round_resumed_rule(on, args))                                                                \
    S(delta_rule, round_delta_rule(on, args))                                                                         \
    S(delta_rule_grad, round_delta_rule_grad(on, args))                                                               \
    S(copy_columns, round_rows(on, args->out, args->accumulate ? args->rows : 0, args->width, copy_out_stride(args))) \
    S(multiply, round_flat(on, args->out, args->count))                                                               \
    S(gate, round_rows(on, args->out, args->rows, args->width, args->width))                                          \
    S(gate_grad, round_gate_grad(on, args))                                                                           \
    S(balance_grad, round_flat(on, args->logits_grad, args->state.tokens * args->state.experts))                      \
    S(gate_rows, round_flat(on, args->out, args->rows * args->width))                                                 \
    S(gate_rows_grad,                                                                                                 \
      (round_flat(on, args->x_grad, args->rows * args->width), round_flat(on, args->gates_grad, args->rows)))         \
    S(softmax_grad, round_rows(on, args->of.logits, args->of.rows, args->of.width, args->of.stride))                  \
    S(cross_entropy, round_rows(on, args->of.logits, args->of.rows, args->of.width, args->of.stride))                 \
    S(record_mean, round_flat(on, args->out, args->tokens * args->width))                                             \
    S(value_loss, round_rows(on, args->logits, args->with_gradient ? args->rows : 0, args->width, args->stride))      \
    S(route, round_flat(on, args->weights, expert_rows(&args->groups)))                                               \
    S(route_grad, round_logits_grad(on, args))                                                                        \
    S(grouped_matmul, round_flat(on, args->out, expert_rows(&args->groups) * args->n))                                \
    S(combine, round_flat(on, args->out, args->groups.tokens * args->width))                                          \
    S(combine_grad, round_combine_grad(on, args))                                                                     \
    S(causal_convolve, round_flat(on, args->out, args->of.rows * args->of.channels))                                  \
    S(causal_convolve_grad, round_convolution_grads(on, args))                                                        \
    S(gated_norm, round_flat(on, args->out, args->of.rows * args->of.heads * args->of.width))                         \
    S(gated_norm_grad, round_gated_norm_grads(on, args))                                                              \
    S(cut_patches, round_flat(on, args->out, args->images *patch_rows(args) * patch_width(args)))                     \
    S(normalize_pixels, round_flat(on, args->out, args->count * args->rule.channels))                                 \
    S(convolve, round_flat(on, args->out, window_out_pixels(&args->of.shape) * args->of.shape.outputs))               \
    S(convolve_input_grad, round_flat(on, args->x_grad, window_in_pixels(&args->of.shape) * args->of.shape.inputs))   \
    S(batch_norm, round_flat(on, args->out, args->of.rows * args->of.width))                                          \
    S(batch_norm_grad, round_flat(on, args->x_grad, args->of.rows * args->of.width))                                  \
    S(max_pool_grad, round_flat(on, args->x_grad, window_in_pixels(&args->shape) * args->shape.inputs))               \
    S(average_pool, round_flat(on, args->to, args->images * args->width))                                             \
    S(average_pool_grad, round_flat(on, args->to, args->images * args->pixels * args->width))

/* The others store none, or only copies of activations that are rounded already. */
/* clang-format off */
#define STORES_NONE(K) \
    K(load_values) K(dora_scales) K(column_dots) K(gather_columns) K(scatter_columns) K(replace_rows) K(move_columns) \
    K(balance_begin) K(balance_add) K(balance_sum) K(argmax) \
    K(column_sum) K(scatter_rows) K(softmax_sums) K(softmax_merge) K(square_sum) K(adamw) K(adamw8bit) K(sgd) \
    K(grouped_weight_grad) K(grouped_bias_grad) K(separate_experts) K(interleave_experts) K(store_pages) \
    K(hash_sum) K(norm_sums) K(soft_cap) K(convolve_weight_grad) K(channel_moments) K(max_pool)
/* clang-format on */

/* A kernel that is in neither list, or in both, does not compile. */
#define DECLARE(name) listed_in_rounding_c_##name,
#define DECLARE_STORING(name, rounding) DECLARE(name)
enum { STORES(DECLARE_STORING) STORES_NONE(DECLARE) };
#define REQUIRE(name) _Static_assert(listed_in_rounding_c_##name >= 0, #name);
KERNELS(REQUIRE)

#define DEFINE(name, rounding)                                        \
    static void rounded_##name(device *on, const name##_args *args) { \
        on->unrounded->name(on, args);                                \
        rounding;                                                     \
    }
STORES(DEFINE)

void rounding_wrap(kernel_table *table) {
#define REPLACE(name, rounding) table->name = rounded_##name;
    STORES(REPLACE)
}
