/* The table of families. A line F(name) stands for the `name_family` that a file in this folder defines for the
 * model_type `name`. */
#pragma once

#include "models/architecture.h"

/* clang-format off */
#define FAMILIES(F) \
    F(llama) \
    F(mistral) \
    F(ministral) \
    F(ministral3) \
    F(phi3) \
    F(qwen2) \
    F(qwen3) \
    F(smollm3) \
    F(gemma2) \
    F(gemma3_text) \
    F(granite) \
    F(granitemoehybrid) \
    F(olmo2) \
    F(olmo3) \
    F(gemma4_text) \
    F(gemma4_unified_text) \
    F(mixtral) \
    F(qwen3_moe) \
    F(granitemoe) \
    F(gpt_oss) \
    F(lfm2) \
    F(qwen3_5_text) \
    F(qwen3_5_moe_text) \
    F(gpt2) \
    F(bloom) \
    F(bert) \
    F(distilbert) \
    F(roberta) \
    F(xlm_roberta) \
    F(modernbert) \
    F(resnet) \
    F(timm_wrapper) \
    F(vit)
/* clang-format on */

#define DECLARE_FAMILY(name) extern const model_family name##_family;
FAMILIES(DECLARE_FAMILY)
