/* What a LoRA adapter does to one weight of its base, as that lies in its file. It adds scale * left right, and under
 * DoRA then scales each output's weights to their magnitude. Or it replaces some tokens' rows. */
#pragma once

#include "models/load.h"

typedef struct {
    float *left, *right; /* [rows, rank] and [slabs, rank, columns]; NULL if the weight has no LoRA */
    int64_t rank, columns;
    int64_t slab_rows; /* of one expert, or else all */
    float scale;
    bool transposed;        /* the outputs are the columns */
    float *magnitudes;      /* [outputs]; or NULL */
    double *column_squares; /* from lora_delta_survey */
    const json_t *ids;
    float *token_rows; /* [ids, columns]; or NULL */
} lora_delta;

/* Reads the factors for a `view` of the model's base from the adapter's `files`, which loading has checked against the
 * model. Free `out` after a failure too. */
bool lora_delta_read(const model *of, const tensor_store *files, const tensor_view *view, lora_delta *out, error *err);
void lora_delta_free(lora_delta *delta);

/* In the last two, `weights` has the weight's `rows` from `first_row` on, and is overwritten. */

/* Whether all rows must first go through lora_delta_survey, since DoRA's norms run down the columns. */
bool lora_delta_needs_survey(const lora_delta *delta);
void lora_delta_survey(lora_delta *delta, int64_t first_row, int64_t rows, float *weights);
void lora_delta_apply(const lora_delta *delta, int64_t first_row, int64_t rows, float *weights);
