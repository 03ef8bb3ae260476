/* An encoder's classification head, which reads each record's first token:
 *
 *     output(dropout(norm(activation(dense(dropout(x))))))
 *
 * All of it trains beside an adapter, since a base model's files may lack any of it. The exception is an adapter that
 * was read, and whose modules_to_save leaves `dense` out: then that is the base's, and LoRA may reach it. */
#pragma once

#include "models/layers/norm.h"

/* Names are the modules' full ones in the model's files. A field left at zero turns its feature off. */
typedef struct {
    float input_dropout;
    const char *dense;
    bool dense_bias;
    gate_kind activation; /* only with `dense` */
    const char *norm;     /* likewise */
    norm_options norm_options;
    float dropout;
    const char *output; /* which has a bias */
} encoder_head_options;

/* Pushes the head's block. The architecture must say `is_encoder`. */
void encoder_head_declare(model *self, const encoder_head_options *options);
