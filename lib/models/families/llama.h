/* What the families that descend from Llama share. Such a family calls llama_read_shape, changes what differs in the
 * result, and has llama_build as its `build`. */
#pragma once

#include "models/families/families.h"
#include "models/layers/decoder.h"
#include "models/layers/rope.h"

/* What the family's config class in transformers assumes for a missing key. */
typedef struct {
    int64_t vocabulary, max_positions, layers, width, mlp_width, heads;
    int64_t kv_heads, head_width; /* 0: derived from the heads */
    double rope_theta;            /* of the full layers, where RoPE differs by layer type */
    rope_dialect rope;
    double epsilon;                          /* of the norms; 0 is 1e-6 */
    const char *activation_key, *activation; /* NULL are hidden_act and silu */
    bool tied;
    bool has_padding_id;
    int32_t padding_id;
} llama_defaults;

typedef struct {
    int32_t padding_id;                 /* or -1 */
    float embedding_scale, input_scale; /* see declare_scaled_embedding and declare_input_scale; both start at 1 */
    logit_options logits;
    rope_settings rope;
    rope_settings sliding_rope; /* of the layers with a window; zeroed if they have `rope` too */
    decoder_options decoder;    /* of every layer */
    const char *final_norm;     /* its name */
    struct {
        int64_t window; /* 0 for none */
        bool skips_rope;
        mixer_kind mixer;
        bool has_experts;
    } layers[];
} llama_shape;

/* Reads the keys that all of these families have. The result has no biases, head norms or windows. */
llama_shape *llama_read_shape(config_reader *reader, model_architecture *config, const llama_defaults *defaults);
/* If the config has `layer_types`, they replace the shape's windows. `window` is 0 if the config sets none. */
void llama_read_layer_types(config_reader *reader, const model_architecture *config, llama_shape *s, int64_t window);
/* Reads `sliding_window` and `layer_types`, by whose default each `period`th layer is full and the others slide. */
void llama_read_window_pattern(config_reader *reader, const model_architecture *config, llama_shape *s, int64_t period,
                               int64_t default_window);
/* Reads `layer_types` where they choose between full_attention and the mixer that they call `name`. False without. */
bool llama_read_mixers(config_reader *reader, const model_architecture *config, llama_shape *s, const char *name,
                       mixer_kind mixer);
/* Reads `attention_bias`, which is for all four projections. */
void llama_read_attention_bias(config_reader *reader, const model_architecture *config, llama_shape *s);

void llama_build(model *self, int64_t positions);
