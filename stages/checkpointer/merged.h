/* A model with its adapter folded in, read as rows of floats. Every writer of a whole model reads through this, and
 * needs to know nothing of adapters or of how the base is stored. Nothing is loaded, so the model need not fit in
 * memory.
 *
 * The model's tensors are those of its views that have a `base_name`. */
#pragma once

#include "generate/inference.h"
#include "lora_delta.h"
#include "models/adapters/first_values.h"
#include "nn/store/quantized_weights.h"

typedef struct {
    inference adapted;            /* on a counting device: names and shapes, with no memory behind them */
    tensor_store *base, *adapter; /* the second is NULL for a whole model */
} merged_model;

/* `folder` is a model's, an adapter's, or a checkpoint of either. It refuses an adapter that no weight can take in.
 * Close `out` after a failure too. */
bool merged_open(merged_model *out, const char *folder, quantize_choice quantize, error *err);
void merged_close(merged_model *self);
/* A line that says which weights the adapter goes into; empty for a whole model of floats. */
file_path merged_describe_base(const merged_model *self);

/* The tensor of that name, as transformers has it in memory; or NULL. */
const tensor_view *merged_find(const merged_model *self, const char *name);

typedef struct {
    int64_t rows, columns; /* a vector has one column; the experts of a stack lie one below the other */
    const tensor_store *files;
    const stored_tensor *stored;
    VECTOR(quantized_matrix) quantized; /* of a quantised base: its slabs, which stand in for `stored` */
    bool transposed;                    /* the rows are those slabs' columns */
    base_tensor table;                  /* read instead of those two, if it has an architecture */
    lora_delta delta;
} merged_tensor;

/* Close `out` after a failure too. */
bool merged_tensor_open(const merged_model *of, const tensor_view *view, merged_tensor *out, error *err);
void merged_tensor_close(merged_tensor *self);
/* Gives [rows, columns], summed in fp32. Rows may be read in any order. */
bool merged_tensor_read(const merged_tensor *self, int64_t first_row, int64_t rows, float *out, error *err);
