/* What gemma4_config.c reads and gemma4.c builds. */
#pragma once

#include "models/families/llama.h"
#include "models/layers/per_layer_inputs.h"

typedef enum { GEMMA4_SLIDING, GEMMA4_FULL, GEMMA4_LAYER_TYPES } gemma4_layer_type;

/* What all layers of a type have in common. */
typedef struct {
    attention_options attention; /* without RoPE's tables and the sharing */
    rope_settings rope;
    int64_t kv_source; /* the layer whose keys and values later ones reuse; or -1 */
} gemma4_attention;

typedef struct {
    int32_t padding_id; /* or -1 */
    norm_options norm;
    logit_options logits;
    gemma4_attention types[GEMMA4_LAYER_TYPES];
    int64_t first_reusing; /* the layers from here on have no keys and values of their own */
    bool doubles_mlp;      /* in those layers */
    mlp_options mlp;
    experts_options experts;     /* beside the MLP; zeroed for none */
    per_layer_options per_layer; /* zeroed for none */
    gemma4_layer_type layers[];
} gemma4_shape;

void *gemma4_read(config_reader *reader, model_architecture *config);
/* The same maths with other defaults, and with neither per-layer inputs nor experts. */
void *gemma4_unified_read(config_reader *reader, model_architecture *config);
