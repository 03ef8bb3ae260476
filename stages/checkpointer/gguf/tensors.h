/* A model's tensors as llama.cpp wants them: under its names, in its order of rows, and in the types of a quantisation.
 */
#pragma once

#include "architecture.h"
#include "formats/new_file.h"
#include "stages/checkpointer/merged.h"

typedef enum { QUANT_Q8_0, QUANT_Q4_K_M, QUANT_F16, QUANT_BF16 } gguf_quant;
/* For an option's `choices`, in the enum's order. */
#define QUANT_CHOICES "q8_0|q4_k_m|f16|bf16"

/* Reorders indices from `start` on: each run of [outer][inner][unit] becomes [inner][outer][unit]. Zeroed, it is none.
 */
typedef struct {
    int64_t start, outer, inner, unit;
} axis_swap;

typedef struct {
    char name[64];
    gguf_type type;
    const tensor_view *view; /* NULL for a constant */
    const float *constant;
    int64_t slabs, rows, columns; /* as written: a slab is one expert's, and a vector has one column */
    /* What happens to each slab of the view, in this order. */
    bool transposes;
    axis_swap row_swap, column_swap;
    int64_t first_row;
    enum { VALUES_SAME, VALUES_PLUS_ONE, VALUES_MINUS_EXP } values;
    float factor;
} gguf_tensor;

typedef VECTOR(gguf_tensor) gguf_tensor_list;

/* Lists the tensors, and enters them and their quantisation in the model's header. The file has `tokens` tokens. */
bool gguf_tensors_plan(const gguf_model *described, const merged_model *from, int64_t tokens, gguf_quant quant,
                       gguf_tensor_list *out, error *err);

/* From tensor_data.c: streams one tensor's data, with its padding. A value that its type cannot hold is refused. */
bool gguf_tensor_write(const gguf_tensor *self, const merged_model *from, new_file *to, error *err);
