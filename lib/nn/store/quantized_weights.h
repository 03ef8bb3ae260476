/* The weights of a view that is quantised, in its files or as it is read.
 *
 * The unit is a *matrix*: the view, or one of its slabs, as [outputs, inputs]. Its values depend on the whole matrix
 * and on nothing else. Each process keeps its piece in the smallest type that holds those values exactly, which may
 * differ from layout to layout. Only one matrix is in hand at a time, and at 4 bits. */
#pragma once

#include "nn/store/weights.h"

typedef struct {
    dtype type; /* a 4-bit type; or fp32, for files whose blocks no type holds */
    int64_t outputs, inputs;
    void *blocks; /* to free */
} quantized_matrix;

/* Whether the view's weights must be read through this module. */
bool quantized_weights_apply(const weight_source *source);

/* Free `out->blocks` after a failure too. */
bool quantized_matrix_read(const weight_source *source, int64_t slab, int threads, quantized_matrix *out, error *err);
/* Elements [first, first + count) of the matrix, or of its transpose. */
void quantized_matrix_widen(const quantized_matrix *self, bool transposed, int64_t first, int64_t count, float *out);

/* Fills this rank's piece of the view. */
bool quantized_weights_fill(parameter_store *store, const weight_source *source, error *err);
