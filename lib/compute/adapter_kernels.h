/* The arguments of the kernels that only adapters need; part of kernels.h, whose rules hold here. */
#pragma once

/* Stored values as activations, so that a parameter can be a matmul's first operand. */
typedef struct {
    int64_t count;
    const void *values;
    dtype type; /* a float type */
    activation *out;
} load_values_args;

/* DoRA's factor for each output: its magnitude over the norm of its row of W + scale B A. The norm's square is
 * |W|^2 + 2 scale <W A^T, B> + scale^2 B (A A^T) B^T. A row of zeros gets zeros. */
typedef struct {
    int64_t outputs, rank;
    const float *squares; /* [outputs]: |W|^2 */
    const float *cross;   /* [rank, outputs]: A W^T */
    const float *gram;    /* [rank, rank]: A A^T */
    const void *up;       /* [outputs, rank]: B */
    dtype up_type;        /* a float type */
    float scale;
    const float *magnitudes;
    float *inverse_norms, *scales; /* [outputs] */
} dora_scales_args;

/* out[r, j] = (scales[j] + shift) * x[r, j] + bias[j] + addend[r, j]. */
typedef struct {
    int64_t rows, width, stride;
    const activation *x;
    const float *scales; /* or NULL for zeros */
    float shift;
    const float *bias;        /* or NULL */
    const activation *addend; /* or NULL */
    void *out;                /* may be x or `addend` */
    bool float_out;           /* floats that are not rounded, rather than activations */
} scale_columns_args;

/* out[j] += factor * weights[j] * the sum over the rows of a[r, j] * b[r, j]. */
typedef struct {
    int64_t rows, width, stride;
    const activation *a, *b;
    const float *weights;
    float factor;
    float *out;
} column_dots_args;

/* gather_rows for a table that is stored as [width, held.count]. */
typedef struct {
    int64_t rows, width;
    const int32_t *index;
    const void *table;
    dtype table_type; /* a float type */
    activation *out;
    held_range held; /* never zeroed */
} gather_columns_args;

/* scatter_rows for such a table. */
typedef scatter_rows_args scatter_columns_args;

/* places[r] = slots[index[r]], or -1 for an index of -1. Where that is not -1, out[r] = table[places[r]]. */
typedef struct {
    int64_t rows, width;
    const int32_t *index, *slots;
    const void *table;
    dtype table_type; /* a float type */
    activation *out;
    int32_t *places;
} replace_rows_args;

/* Puts column i of `few` [rows, count] into column ids[i] of `all`, if that is held. With `takes` it goes the other
 * way, and leaves zeros behind; a column that is not held gives zeros. No id is there twice. */
typedef struct {
    int64_t rows, count, stride;
    const int32_t *ids;
    held_range held;
    activation *few, *all;
    bool takes;
} move_columns_args;

#define ADAPTER_KERNELS(K) \
    K(load_values)         \
    K(dora_scales) K(scale_columns) K(column_dots) K(gather_columns) K(scatter_columns) K(replace_rows) K(move_columns)
