/* What a LoRA adapter adds to one weight of its base, as that lies in its file: scale * left right. */
#pragma once

#include "models/load.h"

typedef struct {
    float *left, *right; /* [rows, rank] and [slabs, rank, columns]; NULL if the weight has no LoRA */
    int64_t rank, columns;
    int64_t slab_rows; /* of one expert, or else all */
    float scale;
} lora_delta;

/* Reads the factors for a `view` of the model's base from the adapter's `files`, which loading has checked against the
 * model. Free `out` after a failure too. */
bool lora_delta_read(const model *of, const tensor_store *files, const tensor_view *view, lora_delta *out, error *err);
void lora_delta_free(lora_delta *delta);

/* `weights` has the weight's `rows` from `first_row` on. */
void lora_delta_add(const lora_delta *delta, int64_t first_row, int64_t rows, float *weights);
