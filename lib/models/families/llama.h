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
/* Reads `attention_bias`, which is for all four projections. */
void llama_read_attention_bias(config_reader *reader, const model_architecture *config, llama_shape *s);
/* Adds `q_norm` and `k_norm`, which are like the layer's other norms as those are set by now. */
void llama_add_head_norms(llama_shape *s);

/* Gives every layer the `sliding_window`, and returns it: 0 if it is null, and the fallback if it is missing. */
int64_t llama_read_window(config_reader *reader, const model_architecture *config, llama_shape *s, int64_t fallback);
/* If the config has `layer_types`, they replace the shape's windows. `window` is 0 if the config sets none. */
void llama_read_layer_types(config_reader *reader, const model_architecture *config, llama_shape *s, int64_t window);
/* Reads `sliding_window` and `layer_types`, by whose default each `period`th layer is full and the others slide. */
void llama_read_window_pattern(config_reader *reader, const model_architecture *config, llama_shape *s, int64_t period,
                               int64_t default_window);
/* Reads `layer_types` where they choose between full_attention and the mixer that they call `name`. False without. */
bool llama_read_mixers(config_reader *reader, const model_architecture *config, llama_shape *s, const char *name,
                       mixer_kind mixer);
/* Whether the config's `layer_types` give layer `index` the type `name`. Only full_attention is allowed besides. */
bool llama_layer_has_type(config_reader *reader, const model_architecture *config, int64_t index, const char *name);

/* Puts `s->decoder.experts` in the place of every layer's MLP. Reads their counts, as experts_read_counts does, and the
 * weight of the balancing loss. */
void llama_read_experts(config_reader *reader, model_architecture *config, llama_shape *s, const char *count_key,
                        const char *other_count_key);

void llama_build(model *self, int64_t positions);
