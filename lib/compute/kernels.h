/* The one list of kernels, and their arguments. Every table implements all of them; `ref` is the specification.
 *
 * Pointers are device memory. Matrices are row-major, and a stride is the distance between rows, in elements.
 * Kernels neither allocate nor fail, and add in an order that depends on the sizes alone, never on timing. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct device device;

typedef struct {
    const float *data;
    int64_t stride;
    bool transposed; /* stored as the transpose of the shape that the product uses */
} matmul_operand;

/* out[m, n] = a[m, k] b[k, n] + addend + bias, for k > 0. */
typedef struct {
    int64_t m, n, k;
    matmul_operand a, b;
    float *out;          /* dense */
    const float *addend; /* dense [m, n]; may be `out` itself, or NULL */
    const float *bias;   /* [n] or NULL */
} matmul_args;

/* out[width] += the sum of the rows of x[rows, width]. */
typedef struct {
    int64_t rows, width;
    const float *x;
    float *out;
} column_sum_args;

/* out = a + b; `out` may be either. */
typedef struct {
    int64_t count;
    const float *a, *b;
    float *out;
} add_args;

typedef struct {
    int64_t rows, width, stride;
    const float *x;
    float *out;
} copy_columns_args;

/* out[r] = table[index[r]]. */
typedef struct {
    int64_t rows, width;
    const int32_t *index;
    const float *table;
    float *out;
} gather_rows_args;

/* table[index[r]] += x[r], in the order of r, except where index[r] is `skipped`. */
typedef struct {
    int64_t rows, width;
    const int32_t *index;
    int32_t skipped;
    const float *x;
    float *table;
} scatter_rows_args;

/* Each row starts with `groups` runs of `width` elements, normalised one by one: one run for a layer norm, one a head
 * for Qwen3's. */
typedef struct {
    int64_t rows, groups, width, stride;
} norm_shape;

typedef struct {
    norm_shape shape;
    float epsilon;
    const float *x, *weight;
    float *out;
    float *inverse_rms; /* [rows, groups], kept for the gradient */
} rmsnorm_args;

/* Sums over rows are formed in this many parts, whatever the number of threads. */
enum { SUM_PARTS = 64 };

typedef struct {
    norm_shape shape;
    const float *x, *weight, *inverse_rms, *out_grad;
    float *x_grad;
    bool accumulate;    /* add to x_grad rather than overwrite it */
    float *weight_grad; /* added to */
    float *workspace;   /* [SUM_PARTS, width] */
} rmsnorm_grad_args;

/* Rotates, in place, the first `heads` heads of each row; element i pairs with i + head_width / 2. */
typedef struct {
    int64_t rows, heads, head_width, stride;
    const int32_t *positions;
    const float *table; /* [position, head_width]: the cosines, then the sines */
    bool reverse;       /* turn the other way, which is the gradient */
    float *x;
} rope_args;

/* Causal attention within each record. A row of qkv holds `heads` queries, then `kv_heads` keys and as many values. */
typedef struct {
    int64_t tokens, records, longest_record;
    int64_t heads, kv_heads, head_width;
    int64_t window; /* query i sees key j when i - window < j <= i; 0 means no limit */
} attention_shape;

typedef struct {
    attention_shape shape;
    const int32_t *offsets; /* [records + 1] */
    const float *qkv;
    float *out;     /* [tokens, heads * head_width] */
    float *log_sum; /* [heads, tokens]: the log of each softmax's denominator, kept for the gradient */
    float *workspace;
} attention_args;

typedef struct {
    attention_shape shape;
    const int32_t *offsets;
    const float *qkv, *out, *log_sum, *out_grad;
    float *qkv_grad; /* overwritten */
    float *workspace;
} attention_grad_args;

/* out[rows, width] = silu(gate) * up, where a row of x is gate, then up. */
typedef struct {
    int64_t rows, width;
    const float *x;
    float *out;
} swiglu_args;

typedef struct {
    int64_t rows, width;
    const float *x, *out_grad;
    float *x_grad; /* overwritten; may be x itself */
} swiglu_grad_args;

/* The loss has two phases, so that a vocabulary split over processes can combine the statistics between them. */
typedef struct {
    float highest, sum, label_logit;
} softmax_statistics;

/* Phase one: logits[rows, width] become exp(logit - highest), in place. */
typedef struct {
    int64_t rows, width;
    const int32_t *labels;
    float *logits;
    softmax_statistics *statistics; /* [rows] */
} softmax_exp_args;

/* Phase two: adds the rows' losses to *loss and, if asked, turns the exponentials into the gradient of that sum. */
typedef struct {
    int64_t rows, width;
    const int32_t *labels;
    const softmax_statistics *statistics;
    float *exponentials;
    bool gradient;
    double *loss;
} cross_entropy_args;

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
} update_operands;

typedef struct {
    update_operands on;
    float *mean, *variance;
    float decay_factor;               /* 1 - lr * weight_decay */
    float beta1, rest1, beta2, rest2; /* rest is 1 - beta */
    float step_size;                  /* lr / (1 - beta1^t) */
    float root_scale;                 /* 1 / sqrt(1 - beta2^t) */
    float epsilon;
} adamw_args;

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
} hash_sum_args;

/* clang-format off */
#define KERNELS(K) \
    K(matmul) K(column_sum) K(add) K(copy_columns) K(gather_rows) K(scatter_rows) K(rmsnorm) K(rmsnorm_grad) K(rope) \
    K(attention) K(attention_grad) K(swiglu) K(swiglu_grad) K(softmax_exp) K(cross_entropy) K(square_sum) K(adamw) \
    K(sgd) K(hash_sum)
/* clang-format on */

#define KERNEL_FIELD(name) void (*name)(device *, const name##_args *);

typedef struct {
    KERNELS(KERNEL_FIELD)
    int64_t thread_workspace_floats; /* what each thread needs at all times */
    int64_t (*attention_workspace_floats)(const device *, const attention_shape *, bool gradient);
} kernel_table;

static inline int64_t attention_qkv_width(const attention_shape *shape) {
    return (shape->heads + 2 * shape->kv_heads) * shape->head_width;
}

/* The first key that `query` sees, counting from the start of its record. */
static inline int64_t attention_first_key(const attention_shape *shape, int64_t query) {
    return shape->window && query >= shape->window ? query - shape->window + 1 : 0;
}
