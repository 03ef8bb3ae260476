/* The one list of kernels, and their arguments. Every table implements all of them; `ref` is the specification.
 *
 * Pointers are device memory. Matrices are row-major, and a stride is the distance between rows, in elements.
 * Kernels neither allocate nor fail, and add in an order that depends on the sizes alone, never on timing.
 *
 * They compute in floats, and round to the device's precision when they store an activation. What they add to a
 * parameter's gradient is first multiplied by a `factor`, which undoes the loss scale. */
#pragma once

#include "compute/attention_shape.h"
#include "compute/dropout.h"
#include "formats/dtype.h"
#include "formats/rank_piece.h"

typedef struct device device;

/* An element of an activation or of its gradient. A GPU stores it in the precision's own type; the CPU tables store a
 * float, already rounded. Elsewhere its size is unknown, so use activation_at. */
#ifdef FLOAT_ACTIVATIONS
typedef float activation;
#else
typedef struct activation activation;
#endif

typedef struct {
    const void *data;
    int64_t stride;
    bool transposed; /* stored as the transpose of the shape that the product uses */
} matmul_operand;

/* out[m, n] = factor a[m, k] b[k, n] + addend + bias, for k > 0. */
typedef struct {
    int64_t m, n, k;
    matmul_operand a, b; /* a is an activation */
    /* The activations' or the precision's; under fp32, any float type; in `ref`, any type. Or a 4-bit type, if b's
     * stored rows are whole runs and a is not transposed. Such weights are rounded to the precision as they are
     * decoded. */
    dtype b_type;
    float factor;
    void *out;
    int64_t out_stride;
    bool float_out;     /* floats that are not rounded, rather than activations */
    const void *addend; /* laid out as `out`; may be `out` itself, or NULL */
    const float *bias;  /* [n] or NULL */
} matmul_args;

/* out[width] += factor * the sum of the rows of x[rows, width]. */
typedef struct {
    int64_t rows, width;
    const activation *x;
    float factor;
    float *out;
} column_sum_args;

/* out = a + b; `out` may be either. */
typedef struct {
    int64_t count;
    const activation *a, *b;
    activation *out;
} add_args;

/* out = factor * a * b + addend; `out` may be any of them. */
typedef struct {
    int64_t count;
    float factor;
    const activation *a, *b; /* without b, it only scales a */
    activation *out;
    const float *stored_factor; /* one float that multiplies `factor`; or NULL */
    const activation *addend;   /* or NULL */
} multiply_args;

PORTABLE float multiply_factor(const multiply_args *args) {
    return args->stored_factor ? args->factor * *args->stored_factor : args->factor;
}

typedef struct {
    int64_t rows, width, stride;
    const activation *x; /* or NULL for zeros: a replayed pass mutes kernels, but not device_zero */
    activation *out;
    int64_t out_stride; /* 0 is `stride` */
    bool accumulate;    /* add to `out` rather than overwrite it */
} copy_columns_args;

PORTABLE int64_t copy_out_stride(const copy_columns_args *args) {
    return args->out_stride ? args->out_stride : args->stride;
}

/* The part of a vocabulary, or of any table, that this process holds. Zeroed, it is all of it. */
typedef struct {
    int32_t first, count;
} held_range;

/* The place of `index` in that part; -1 if it is negative or another process holds it. */
PORTABLE int32_t held_place(held_range held, int32_t index) {
    return index < held.first || (held.count && index - held.first >= held.count) ? -1 : index - held.first;
}

/* out[r] = table[index[r]] + addend[r], where an index that is not held gives zeros. */
typedef struct {
    int64_t rows, width;
    const int32_t *index;
    const void *table;
    dtype table_type;         /* as matmul's b_type, but not a 4-bit one */
    const activation *addend; /* may be `out` itself, or NULL */
    activation *out;
    held_range held;
} gather_rows_args;

/* table[index[r]] += factor * x[r], in the order of r, except where index[r] is not held or is `skipped`. */
typedef struct {
    int64_t rows, width;
    const int32_t *index;
    const int32_t *order; /* from row_order */
    int32_t skipped;
    const activation *x;
    float factor;
    float *table;
    held_range held;
} scatter_rows_args;

/* out = x under the mask, + addend. It is its own gradient. */
typedef struct {
    int64_t rows, width;
    dropout_mask mask;
    const activation *x;
    const activation *addend; /* or NULL */
    activation *out;          /* may be either */
} dropout_args;

/* Each row starts with `groups` runs of `width` elements, normalised one by one: one run for a layer's norm, one a head
 * for Qwen3's. */
typedef struct {
    int64_t rows, groups, width, stride;
    bool centred; /* LayerNorm rather than RMSNorm, whose mean is 0 */
    bool offset;  /* the result is multiplied by 1 + the weight */
} norm_shape;

/* For RMSNorm over runs of which other processes hold the rest: what norm_sums gives, added up over all of them. */
typedef struct {
    const float *sums; /* [rows, groups]; NULL if the runs are whole */
    int64_t width;
} whole_runs;

typedef struct {
    float mean, inverse_deviation;
} norm_statistics;

typedef struct {
    norm_shape shape;
    float epsilon;
    const activation *x;
    const float *weight, *bias; /* either may be NULL */
    activation *out;
    norm_statistics *statistics; /* [rows, groups], kept for the gradient */
    const activation *addend;    /* laid out as `out`, and added to it; or NULL */
    whole_runs whole;
} normalize_args;

/* On a CPU, sums over rows are formed in this many parts, whatever the number of threads. */
enum { SUM_PARTS = 64 };

typedef struct {
    norm_shape shape;
    const activation *x;
    const float *weight;
    const norm_statistics *statistics;
    const activation *out_grad;
    activation *x_grad;
    bool accumulate; /* add to x_grad rather than overwrite it */
    float factor;
    float *weight_grad; /* added to; or NULL */
    float *workspace;   /* [SUM_PARTS, width] */
    whole_runs whole;
} normalize_grad_args;

/* For each run, the sum of x's squares; or, given `out_grad`, that of x times it times what the norm multiplies by. */
typedef struct {
    norm_shape shape;
    const activation *x, *out_grad;
    const float *weight;
    float *out; /* [rows, groups] */
} norm_sums_args;

/* Rotates, in place, the first `width` columns of the first `heads` heads of each row. Column i pairs with
 * i + width / 2. */
typedef struct {
    int64_t rows, heads, head_width, width, stride;
    const int32_t *positions;
    const float *table; /* [position, width]: the cosines, then the sines */
    /* If not NULL, the table for records of more than `short_tokens`. Positions must then count up in each record, and
     * every record but the first must start at 0. */
    const float *long_table;
    int64_t short_tokens;
    bool reverse; /* turn the other way, which is the gradient */
    activation *x;
    const int32_t *lengths; /* [rows]: of each row's whole record, where the rows hold only pieces of them; else NULL */
} rope_args;

typedef struct {
    attention_shape shape;
    const int32_t *offsets; /* [records + 1] */
    dropout_mask mask;      /* on the softmax's weights: the query is the row, its head the part, the key the column */
    const activation *qkv;
    const float *sinks; /* [heads] or NULL: one more score in each of a head's softmaxes, which has no value */
    activation *out;    /* [tokens, heads * head_width] */
    float *log_sum;     /* [heads, tokens]: the log of each softmax's denominator, kept for the gradient */
    float *workspace;
    int64_t workspace_floats;
} attention_args;

typedef struct {
    attention_args forward; /* with a workspace for the gradient */
    const activation *out_grad;
    activation *qkv_grad; /* overwritten */
    float factor;
    float *sinks_grad; /* added to; or NULL */
} attention_grad_args;

/* An MLP's nonlinearity, or a gate. A kind with two inputs multiplies its function of x by the second, `up`. */
typedef enum {
    GATE_SWIGLU,  /* x sigmoid(x), times up */
    GATE_GELU,    /* the tanh form: x sigmoid(GELU_LINEAR x + GELU_CUBIC x^3) */
    GATE_GEGLU,   /* the same, times up */
    GATE_SIGMOID, /* sigmoid(x), times up */
    /* gpt-oss's: x sigmoid(sharpness x), times up + 1, once x is at most `limit` and up is within it. Its two inputs
     * always alternate in one row. */
    GATE_CLAMPED,
    GATE_GELU_EXACT,  /* x (1 + erf(x / sqrt(2))) / 2, which transformers calls `gelu` */
    GATE_GEGLU_EXACT, /* the same, times up */
    GATE_TANH,
    GATE_RELU,
    GATE_KINDS
} gate_kind;

typedef struct {
    float limit, sharpness;
} gate_clamp;

#define GELU_LINEAR 1.5957691216057308
#define GELU_CUBIC (0.044715 * GELU_LINEAR)
#define NORMAL_PEAK 0.3989422804014327 /* the standard normal density at 0 */

/* How many inputs give one result. */
PORTABLE int64_t gate_inputs(gate_kind kind) {
    return kind == GATE_GELU || kind == GATE_GELU_EXACT || kind == GATE_TANH || kind == GATE_RELU ? 1 : 2;
}

PORTABLE bool gate_is_tanh_gelu(gate_kind kind) {
    return kind == GATE_GELU || kind == GATE_GEGLU;
}

PORTABLE bool gate_is_exact_gelu(gate_kind kind) {
    return kind == GATE_GELU_EXACT || kind == GATE_GEGLU_EXACT;
}

typedef struct {
    gate_kind kind;
    int64_t rows, width;
    const activation *x;  /* [rows, gate_inputs * width]: a row is x, then up */
    activation *out;      /* [rows, width] */
    const activation *up; /* or NULL. Given, it is the second input, and both are [rows, width] */
    gate_clamp clamp;
} gate_args;

typedef struct {
    gate_kind kind;
    int64_t rows, width;
    const activation *x, *out_grad;
    activation *x_grad; /* overwritten; may be x itself */
    const activation *up;
    activation *up_grad; /* given with `up`, and overwritten; may be `out_grad` itself */
    gate_clamp clamp;
} gate_grad_args;

/* The stride of x, of up, and of their gradients. */
PORTABLE int64_t gate_stride(gate_kind kind, int64_t width, const activation *up) {
    return up ? width : gate_inputs(kind) * width;
}

/* out[r] = sigmoid(gates[r]) * x[r] + addend[r], as for a mixture's shared expert. */
typedef struct {
    int64_t rows, width;
    const activation *gates; /* [rows] */
    const activation *x, *addend;
    activation *out; /* may be `addend` */
} gate_rows_args;

typedef struct {
    int64_t rows, width;
    const activation *gates, *x, *out_grad;
    activation *gates_grad, *x_grad; /* overwritten */
} gate_rows_grad_args;

/* The loss can run in two phases, so that a vocabulary split over processes can combine the statistics between them.
 * A row's loss is log(sum) + highest - label_logit. */
typedef struct {
    float highest, sum; /* the sum of exp(logit - highest) */
    /* The label's logit, or with smoothing the logits' mean under the smoothed label. Columns that another process
     * holds count as 0. */
    float label_logit;
    int32_t label_rank; /* with `ranks_labels`, how many columns precede the label's; else 0 */
} softmax_statistics;

typedef struct {
    int64_t rows, width, stride;
    const int32_t *labels;
    activation *logits;
    softmax_statistics *statistics; /* [rows] */
    int32_t first, whole_width;     /* where column 0 lies in the whole vocabulary, in which labels count; its size */
    float smoothing;                /* the share of each label that is spread evenly over the whole vocabulary */
    bool ranks_labels;              /* only for a vocabulary that is not split, and without a cap */
    float cap;                      /* if not 0, each logit counts as cap * tanh(logit / cap) */
} softmax_sums_args;

/* The column of a row's label, or -1. */
PORTABLE int32_t softmax_label_column(const softmax_sums_args *of, int64_t row) {
    const held_range held = {of->first, (int32_t)of->width};
    return held_place(held, of->labels[row]);
}

/* What smoothing gives each column. */
PORTABLE float softmax_spread(const softmax_sums_args *of) {
    return of->smoothing / (float)of->whole_width;
}

/* A column precedes the label's if its logit is higher, or is equal and comes first. A label's NaN comes last. */
PORTABLE bool softmax_precedes(float logit, int64_t column, float label_logit, int64_t label) {
    return column < label ? !(logit < label_logit) : column > label && !(logit <= label_logit);
}

/* The statistics of whole rows from those of their parts, which are in the vocabulary's order. */
typedef struct {
    int64_t parts, rows;
    const softmax_statistics *of_parts; /* [parts, rows] */
    softmax_statistics *out;            /* [rows] */
} softmax_merge_args;

/* Turns the logits into the gradient of scale * the weighted sum of the rows' losses, with zeros from `width` to
 * `stride`. */
typedef struct {
    softmax_sums_args of;
    float scale;
    const float *weights; /* [rows], of either sign; or NULL for ones */
} softmax_grad_args;

PORTABLE float softmax_row_scale(const softmax_grad_args *args, int64_t row) {
    return args->weights ? args->scale * args->weights[row] : args->scale;
}

/* softmax_sums and softmax_grad in one pass over the logits, for a vocabulary that is not split. */
typedef softmax_grad_args cross_entropy_args;

/* x = cap * tanh(x / cap). */
typedef struct {
    int64_t count;
    float cap;
    float *x;
} soft_cap_args;

/* *out += the sum of x's squares. */
typedef struct {
    int64_t count;
    const float *x;
    double *out;
} square_sum_args;

/* The updates give the same bits in every table: each operation in ref/update.c is one IEEE operation on floats. */
typedef struct {
    int64_t count;
    float *weights;
    const float *gradient;
    float gradient_scale;
    float *cleared; /* set to zero; may be `gradient` itself */
    void *narrowed; /* gets the new weights in the precision's 16-bit type; or NULL */
} update_operands;

typedef struct {
    float decay_factor;               /* 1 - lr * weight_decay */
    float beta1, rest1, beta2, rest2; /* rest is 1 - beta */
    float step_size;                  /* lr / (1 - beta1^t) */
    float root_scale;                 /* 1 / sqrt(1 - beta2^t) */
    float epsilon;
} adamw_factors;

typedef struct {
    update_operands on;
    float *mean, *variance;
    adamw_factors by;
} adamw_args;

/* Widens the moments, takes adamw's step, and narrows them again. Zeros fill up the last block. */
typedef struct {
    update_operands on;
    void *mean, *variance; /* DTYPE_DYNAMIC8 and DTYPE_UDYNAMIC8, aligned as floats */
    adamw_factors by;
} adamw8bit_args;

typedef struct {
    update_operands on;
    float *velocity; /* NULL without momentum */
    float lr, weight_decay, momentum;
    bool nesterov;
} sgd_args;

/* *out += the sum, modulo 2^64, of each element's bits mixed with its index; so any split of a tensor gives the same.
 */
typedef struct {
    int64_t first, count;
    uint64_t key;
    const float *x;
    uint64_t *out;
    rank_piece piece; /* x holds its elements from `first` on; the index is that in the whole tensor */
} hash_sum_args;

#include "compute/adapter_kernels.h"
#include "compute/balance_kernels.h"
#include "compute/delta_kernels.h"
#include "compute/expert_kernels.h"
#include "compute/head_kernels.h"
#include "compute/image_kernels.h"
#include "compute/mixer_kernels.h"

/* These build on the ones above. */
#include "compute/cache_kernels.h"

/* clang-format off */
#define KERNELS(K) CACHE_KERNELS(K) \
    K(matmul) K(column_sum) K(add) K(copy_columns) K(gather_rows) K(scatter_rows) K(dropout) K(normalize) \
    K(normalize_grad) K(norm_sums) K(rope) K(attention) K(attention_grad) K(multiply) K(gate) K(gate_grad) \
    K(gate_rows) K(gate_rows_grad) K(softmax_sums) K(softmax_merge) K(softmax_grad) K(cross_entropy) K(soft_cap) \
    K(square_sum) K(adamw) K(adamw8bit) K(sgd) K(hash_sum) \
    ADAPTER_KERNELS(K) \
    BALANCE_KERNELS(K) DELTA_KERNELS(K) EXPERT_KERNELS(K) HEAD_KERNELS(K) MIXER_KERNELS(K) IMAGE_KERNELS(K)
/* clang-format on */

#define KERNEL_FIELD(name) void (*name)(device *, const name##_args *);

typedef struct {
    KERNELS(KERNEL_FIELD)
    int64_t resting_workspace_floats; /* what each CPU thread, or the GPU, needs at all times */
    int64_t (*attention_workspace_floats)(const device *, const attention_shape *, bool gradient);
    int64_t (*convolution_workspace_floats)(const device *, const window_shape *);
    int64_t (*delta_workspace_floats)(const device *, const delta_shape *, bool gradient);
} kernel_table;

/* On the host: the rows 0 to count - 1, sorted by their index and then by themselves. No index is below -1. */
void row_order(const int32_t *index, int64_t count, int32_t *order);
