/* GPT-2 and BLOOM, whose layers differ in names, layout and positions. gpt_config.c reads what tells them apart; gpt.c
 * is the model. */
#pragma once

#include "models/model.h"

extern const model_family gpt2_family, bloom_family;

typedef struct {
    bool is_bloom; /* ALiBi, a norm after the embedding, and interleaved heads; else learned positions */
    const char *embedding, *attention_norm, *qkv, *output, *mlp_norm, *up, *down;
} gpt_traits;

typedef struct {
    float norm_epsilon;
    float embedding_dropout, attention_dropout, residual_dropout;
    bool scales_by_width, scales_by_layer; /* the attention scores */
    bool residual_after_norm;
} gpt_shape;

void gpt_build(model *self, int64_t positions);
