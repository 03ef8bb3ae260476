/* RMSNorm and LayerNorm. op_norm applies them. */
#pragma once

#include "models/layers/declare.h"

typedef struct {
    enum { NORM_RMS, NORM_LAYER } kind; /* LayerNorm has a bias */
    float epsilon;
} norm_options;

norm_layer norm_declare(const scope *in, const char *name, int64_t width, norm_options options);
