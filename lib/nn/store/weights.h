/* Filling parameters, from files or at random. The result does not depend on threads or layout. */
#pragma once

#include "formats/tensor_store.h"
#include "nn/store/parameters.h"

/* Where a view's weights come from: a tensor of the files, or without one, random numbers. */
typedef struct {
    const tensor_view *view;
    const tensor_store *files;
    const stored_tensor *tensor;
    uint64_t key;
    float deviation;
} weight_source;

/* Elements [first, first + count) of the whole tensor, in its source's order. */
bool weight_source_read(const weight_source *self, int64_t first, int64_t count, float *out, error *err);

/* The `key` of a view's random weights. */
uint64_t weights_random_key(const tensor_view *view, int64_t seed);
void weights_randomize(parameter_store *store, const tensor_view *view, int64_t seed, float deviation);

/* Fills each row of a view that is not split from the row of `tensor` that `sources` gives for it, unless that is -1.
 * The tensor must have `source_rows`. */
bool weights_read_rows(parameter_store *store, const tensor_view *view, const tensor_store *files,
                       const stored_tensor *tensor, const int64_t *sources, int64_t source_rows, error *err);

/* Fills one state slot of one view from `tensor`, whose shape must be the view's. Only this rank's piece is read.
 * For a slot that quantized_state_fill fills, it only checks the tensor. */
bool weights_read_view(parameter_store *store, const tensor_view *view, state_slot which, const tensor_store *files,
                       const stored_tensor *tensor, error *err);
/* Reads elements [first, first + count) of this rank's piece from a tensor that weights_read_view has accepted. */
bool weights_read_floats(const tensor_view *view, const tensor_store *files, const stored_tensor *tensor, int64_t first,
                         int64_t count, float *out, error *err);
