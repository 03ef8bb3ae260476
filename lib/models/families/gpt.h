/* What GPT-2 and BLOOM share: LayerNorm, a GELU MLP, biases everywhere, and one module for queries, keys and values. */
#pragma once

#include "models/families/families.h"
#include "models/layers/decoder.h"

/* A size with two spellings of its key. `preferred` wins if the config has both. */
int64_t gpt_size(config_reader *reader, const json_t *json, const char *preferred, const char *other, int64_t fallback,
                 int64_t most);
/* Completes an architecture whose widths and heads are read. The result lacks the names and the dropout rates. */
decoder_options gpt_read_decoder(config_reader *reader, model_architecture *config, const char *embedding_tensor);
/* Pushes the block of the final norm and the head. */
void gpt_declare_head(model *self, norm_options norm, parameter *embedding);
