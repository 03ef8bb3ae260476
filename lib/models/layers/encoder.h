/* A transformer encoder's layer: attention in both directions and then an MLP, each with a norm and a residual. */
#pragma once

#include "models/layers/attention.h"
#include "models/layers/mlp.h"

typedef struct {
    /* The norms' names in the model's files. With `norm_first`, `attention_norm` may be NULL for none. */
    const char *attention_norm, *mlp_norm;
    norm_options norm;
    bool norm_first; /* x + branch(norm(x)), rather than BERT's norm(x + branch(x)) */
    attention_options attention;
    mlp_options mlp;
    /* The head reads only each record's first token. The last layer then does all that follows its attention on those
     * tokens alone, and gives zeros for the others, unless a block server runs it. */
    bool head_reads_first_token;
} encoder_options;

/* Pushes the block of layer `index`, whose tensors' names start with `stack`.`index`. Call it for each layer in turn.
 */
void encoder_declare(model *self, const char *stack, int64_t index, const encoder_options *options);
/* Pushes the block of the norm that follows layers with `norm_first`. `name` is its full one. */
void encoder_declare_final_norm(model *self, const char *name, norm_options options);

/* Attention in both directions over the config's heads, without a window. */
attention_layout encoder_attention_layout(const model_architecture *config);
/* The config's pad_token_id, once the vocabulary is read; -1 for none. */
int32_t encoder_read_padding_id(config_reader *reader, const model_architecture *config, int32_t fallback);
