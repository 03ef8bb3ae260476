/* The Llama family: llama, mistral, qwen2 and qwen3. llama_config.c reads what tells them apart; llama.c is the model.
 */
#pragma once

#include "models/layers/rope.h"
#include "models/model.h"

extern const model_family llama_family, mistral_family, qwen2_family, qwen3_family;

typedef struct {
    int32_t padding_id; /* or -1 */
    float norm_epsilon, attention_dropout;
    bool qkv_bias, output_bias, mlp_bias, head_norms;
    rope_settings rope;
    int64_t windows[]; /* by layer; 0 for none */
} llama_shape;

void llama_build(model *self, int64_t positions);
