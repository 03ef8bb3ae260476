/* RMSNorm and LayerNorm. op_norm applies them. */
#pragma once

#include "models/layers/declare.h"

typedef enum {
    NORM_RMS,
    NORM_LAYER,   /* with a bias */
    NORM_CENTRED, /* LayerNorm without one */
    NORM_OFFSET,  /* RMSNorm times 1 + the weight, which starts at 0 */
} norm_kind;

typedef struct {
    norm_kind kind;
    float epsilon;
} norm_options;

norm_layer norm_declare(const scope *in, const char *name, int64_t width, norm_options options);
/* An RMSNorm over all of attention's queries or keys, for op_head_norm. Tensor parallelism splits it with the heads. */
norm_layer norm_declare_split(const scope *in, const char *name, int64_t width, norm_options options);
