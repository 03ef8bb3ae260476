/* Self-attention, from its input to its output projection. Tensor parallelism splits it by heads. */
#pragma once

#include "models/layers/norm.h"

/* Names are those of the modules in the model's files. A field left at zero turns its feature off. */
typedef struct {
    const char *query, *key, *value; /* if the files keep the three apart */
    const char *qkv;                 /* or else one module; with grouped heads it has no bias */
    const char *output;
    const char *query_norm, *key_norm; /* of each head, before RoPE */
    norm_options head_norm;
    bool norms_span_heads;   /* one norm takes all queries, and one all keys */
    bool normalizes_values;  /* of each head, with `head_norm`'s epsilon and no weight */
    bool gated;              /* `query` gives a gate after each head, whose sigmoid multiplies that head's result */
    const char *sinks;       /* the tensor, not a module, with a logit for each head */
    attention_layout layout; /* of the whole model: heads, direction, window, scale, cap and so on */
    rope_tables rope;        /* from rope_table */
    bool keys_are_values;    /* before their norms; so there is no `value` */
    /* The layer carries its finished keys and values to later ones. Or it `reuses_kv` from there, and has none. */
    carried_slot shared_kv;
    bool reuses_kv;
    bool qkv_bias, output_bias;
    bool transposed;          /* the files' matrices are [in, out] */
    float output_gain;        /* of the output projection's random weights */
    const char *dropout_name; /* keys the masks of `dropout`, so it must never change */
    float dropout;            /* of the softmax's weights */
    float output_dropout;
} attention_options;

typedef struct {
    linear_layer qkv, output;
    parameter *sinks;
    norm_layer query_norm, key_norm, value_norm;
    bool normalizes_values, gated;
    bool keys_are_values, reuses_kv;
    carried_slot shared_kv;
    page_part cached;
    attention_layout layout;    /* of this rank's heads */
    attention_layout projected; /* the same, but with no key-value heads if those are reused */
    rope_tables rope;
    dropout_site dropout, output_dropout;
} attention_layer;

/* The model keeps pointers into `layer`, which must be zeroed and must not move. */
void attention_declare(const scope *in, attention_layer *layer, const attention_options *options);
/* attention(x), and + residual unless that is NULL. */
tensor *attention_apply(tape *t, const attention_layer *layer, tensor *x, tensor *residual);
