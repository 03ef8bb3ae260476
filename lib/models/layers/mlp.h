/* The MLP of a transformer's layer. Tensor parallelism splits its hidden width. */
#pragma once

#include "models/config.h"
#include "models/layers/declare.h"

/* Names are those of the modules in the model's files. A field left at zero turns its feature off. */
typedef struct {
    gate_kind kind;
    const char *gate; /* only for a kind with two inputs; without it, the first half of `up` is the gate */
    const char *up, *down;
    int64_t hidden_width;
    bool bias;
    bool transposed;      /* the files' matrices are [in, out] */
    float output_gain;    /* of the random weights of `down` */
    float hidden_dropout; /* of the input of `down` */
    float output_dropout;
} mlp_options;

typedef struct {
    gate_kind kind;
    linear_layer up, down; /* `up` also holds the gate's projection */
    dropout_site hidden_dropout, output_dropout;
} mlp_layer;

/* The kind for the activation that a config names under `key`, as transformers names them. With `gated`, it is the kind
 * with two inputs. One that is not built is refused. */
gate_kind mlp_read_kind(config_reader *reader, const json_t *json, const char *key, const char *fallback, bool gated);

/* The model keeps pointers into `layer`, which must be zeroed and must not move. */
void mlp_declare(const scope *in, mlp_layer *layer, const mlp_options *options);
/* mlp(x), and + residual unless that is NULL. */
tensor *mlp_apply(tape *t, const mlp_layer *layer, tensor *x, tensor *residual);
