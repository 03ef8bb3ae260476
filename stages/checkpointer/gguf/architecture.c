#include "architecture.h"

#include "models/families/gemma4.h"

bool gguf_model_refuse(const gguf_model *self, error *err, const char *lacking) {
    return fail(err, ERR_INPUT, "this %s model cannot be a GGUF file: llama.cpp's %s cannot run %s",
                self->config->family->type, self->target->name, lacking);
}

static bool require(const gguf_model *self, bool holds, const char *lacking, error *err) {
    return holds || gguf_model_refuse(self, err, lacking);
}

/* ---- What all have ---- */

static bool check_layer(const gguf_model *self, const attention_options *attention, const mlp_options *mlp,
                        error *err) {
    const int traits = self->target->traits;
    const bool has_full_heads = attention->layout.heads * attention->layout.head_width == self->config->width;
    return require(self, !attention->qkv_bias || traits & TAKES_QKV_BIAS, "biases in attention (attention_bias)",
                   err) &&
           require(self, !attention->output_bias || traits & TAKES_OUTPUT_BIAS, "biases in attention (attention_bias)",
                   err) &&
           require(self, !mlp->bias || traits & TAKES_MLP_BIAS, "biases in the MLP (mlp_bias)", err) &&
           require(self, has_full_heads || !(traits & NEEDS_FULL_HEADS),
                   "a head_dim other than hidden_size / num_attention_heads", err) &&
           require(self, mlp->kind == self->target->gate || self->target->gate == GATE_CLAMPED,
                   "this activation function", err);
}

static void put_sizes(gguf_model *self, int64_t context, int64_t head_width) {
    gguf_put_size(self->header, ".block_count", self->config->layers);
    gguf_put_size(self->header, ".context_length", context);
    gguf_put_size(self->header, ".embedding_length", self->config->width);
    gguf_put_size(self->header, ".attention.head_count", self->config->heads);
    gguf_put_size(self->header, ".attention.key_length", head_width);
    gguf_put_size(self->header, ".attention.value_length", head_width);
}

/* Takes over a size for each layer, and states it once if they are all the same. */
static void put_by_layer(gguf_model *self, const char *key, json_t *sizes) {
    bool are_equal = true;
    for (size_t i = 1; i < json_array_size(sizes); i++)
        are_equal &= json_equal(json_array_get(sizes, i), json_array_get(sizes, 0));
    gguf_put(self->header, key, are_equal ? GGUF_UINT32 : GGUF_INT32,
             json_incref(are_equal ? json_array_get(sizes, 0) : sizes));
    json_decref(sizes);
}

static void put_experts(gguf_model *self, const experts_options *experts) {
    self->experts = experts->count;
    gguf_put_size(self->header, ".expert_count", experts->count);
    gguf_put_size(self->header, ".expert_used_count", experts->top_k);
    gguf_put_size(self->header, ".expert_feed_forward_length", experts->hidden_width);
    if (experts->shared.hidden_width)
        gguf_put_size(self->header, ".expert_shared_feed_forward_length", experts->shared.hidden_width);
}

/* ---- Llama's descendants ---- */

typedef bool layer_test(const llama_shape *s, int64_t index);

static bool is_full(const llama_shape *s, int64_t index) {
    return !s->layers[index].window;
}

static bool is_attention(const llama_shape *s, int64_t index) {
    return s->layers[index].mixer == MIXER_ATTENTION;
}

static bool skips_rope(const llama_shape *s, int64_t index) {
    return s->layers[index].skips_rope;
}

static bool has_period(const gguf_model *self, layer_test *holds, int64_t period) {
    for (int64_t index = 0; index < self->config->layers; index++)
        if (holds(self->config->shape, index) != ((index + 1) % period == 0))
            return false;
    return true;
}

/* The period whose last layers are just those for which the test holds; or 0. */
static int64_t find_period(const gguf_model *self, layer_test *holds) {
    int64_t period = 1;
    while (period <= self->config->layers && !holds(self->config->shape, period - 1))
        period++;
    return has_period(self, holds, period) ? period : 0;
}

static bool describe_windows(gguf_model *self, const llama_shape *s, int64_t window, error *err) {
    const int64_t usual = self->target->window_period;
    const int64_t period = has_period(self, is_full, usual) ? usual : find_period(self, is_full);
    const rope_settings *own = &s->sliding_rope;
    gguf_put_size(self->header, ".attention.sliding_window", window ? window : self->config->max_positions);
    if (period != usual)
        gguf_put_size(self->header, ".attention.sliding_window_pattern", period);
    if (own->theta != 0)
        gguf_put_real(self->header, ".rope.freq_base_swa", own->theta);
    return require(self, period, "sliding layers that follow no period (layer_types)", err) &&
           require(self, own->kind == ROPE_DEFAULT, "a scaling of the sliding layers' RoPE (rope_parameters)", err);
}

/* Within the window a sliding layer is a full one. */
static int64_t usable_context(gguf_model *self, int64_t window) {
    if (!window || self->target->window_period || window >= self->config->max_positions)
        return self->config->max_positions;
    PUSH(self->notes, text_format("llama.cpp's %s has no sliding window, so the file states a context of %" PRId64
                                  " tokens, the window's size; do not run it with more",
                                  self->target->name, window));
    return window;
}

static bool describe_experts(gguf_model *self, const llama_shape *s, error *err) {
    if (!s->decoder.experts.count)
        return true;
    put_experts(self, &s->decoder.experts);
    for (int64_t index = 0; index < self->config->layers; index++)
        if (!s->layers[index].has_experts)
            return gguf_model_refuse(self, err, "layers without experts (mlp_only_layers, decoder_sparse_step)");
    return require(self, s->decoder.experts.rescales, "experts whose weights are not rescaled (norm_topk_prob)", err);
}

static bool describe_llama(gguf_model *self, error *err) {
    const model_architecture *config = self->config;
    const llama_shape *s = config->shape;
    int64_t window = 0;
    json_t *kv_heads = json_array();
    for (int64_t index = 0; index < config->layers; index++) {
        window = MAX(window, s->layers[index].window);
        json_array_append_new(kv_heads,
                              json_integer(s->layers[index].mixer == MIXER_SHORT_CONVOLUTION ? 0 : config->kv_heads));
    }
    put_sizes(self, usable_context(self, window), config->head_width);
    put_by_layer(self, ".attention.head_count_kv", kv_heads);
    gguf_put_size(self->header, ".feed_forward_length", config->mlp_width);
    gguf_put_real(self->header, ".attention.layer_norm_rms_epsilon", s->decoder.norm.epsilon);
    self->has_offset_norms = s->decoder.norm.kind == NORM_OFFSET;
    return check_layer(self, &s->decoder.attention, &s->decoder.mlp, err) &&
           gguf_describe_rope(self, &s->rope, config->head_width, err) && describe_experts(self, s, err) &&
           (!self->target->window_period || describe_windows(self, s, window, err));
}

static bool describe_ministral3(gguf_model *self, error *err) {
    const llama_shape *s = self->config->shape;
    gguf_put_real(self->header, ".attention.temperature_scale", s->rope.query_scale_beta);
    gguf_put_real(self->header, ".rope.scaling_beta", s->rope.query_scale_beta); /* for Ollama */
    return describe_llama(self, err);
}

static bool describe_smollm3(gguf_model *self, error *err) {
    return require(self, has_period(self, skips_rope, 4), "other no_rope_layers than every fourth", err) &&
           describe_llama(self, err);
}

/* llama.cpp tells the 27B, which scales its scores in another way, by the number of its layers. */
static bool describe_gemma(gguf_model *self, int64_t layers_of_27b, error *err) {
    const model_architecture *config = self->config;
    const llama_shape *s = config->shape;
    const int64_t assumed = config->layers == layers_of_27b ? config->width / config->heads : config->head_width;
    const float factor = s->decoder.attention.layout.scale * sqrtf((float)assumed);
    self->query_factor = fabsf(factor - 1) > 1e-6F ? factor : 1;
    if (s->logits.cap != 0)
        gguf_put_real(self->header, ".final_logit_softcapping", s->logits.cap);
    return describe_llama(self, err);
}

static bool describe_gemma2(gguf_model *self, error *err) {
    const llama_shape *s = self->config->shape;
    const float score_cap = s->decoder.attention.layout.score_cap;
    gguf_put_real(self->header, ".attn_logit_softcapping", score_cap);
    return require(self, architecture_ties_head(self->config), "a head that is not tied (tie_word_embeddings)", err) &&
           require(self, score_cap != 0 && s->logits.cap != 0,
                   "without its caps (attn_logit_softcapping, final_logit_softcapping)", err) &&
           describe_gemma(self, 46, err);
}

static bool describe_gemma3(gguf_model *self, error *err) {
    const llama_shape *s = self->config->shape;
    gguf_put_real(self->header, ".rope.local.freq_base", s->sliding_rope.theta); /* for Ollama */
    return require(self, s->rope.kind != ROPE_YARN, "YaRN (rope_parameters)", err) && describe_gemma(self, 62, err);
}

static bool describe_granite(gguf_model *self, error *err) {
    const llama_shape *s = self->config->shape;
    gguf_put_real(self->header, ".attention.scale", s->decoder.attention.layout.scale);
    gguf_put_real(self->header, ".embedding_scale", s->input_scale);
    gguf_put_real(self->header, ".residual_scale", s->decoder.branch_scale);
    gguf_put_real(self->header, ".logit_scale", s->logits.divisor);
    gguf_put_flag(self->header, ".rope.scaling.finetuned", !s->layers[0].skips_rope); /* its switch for RoPE */
    return require(self, s->input_scale != 0 && s->decoder.branch_scale != 0, "a multiplier of 0", err) &&
           describe_llama(self, err);
}

static bool describe_olmo(gguf_model *self, error *err) {
    const llama_shape *s = self->config->shape;
    return require(self, s->sliding_rope.theta == 0 || s->sliding_rope.theta == s->rope.theta,
                   "another rope_theta in its sliding layers", err) &&
           describe_llama(self, err);
}

static bool describe_gpt_oss(gguf_model *self, error *err) {
    const decoder_options *layer = &((const llama_shape *)self->config->shape)->decoder;
    return require(self, layer->attention.output_bias, "attention without biases (attention_bias)", err) &&
           require(self, layer->experts.clamp.limit == 7 && layer->experts.clamp.sharpness == 1.702F,
                   "another swiglu_limit than 7, or swiglu_alpha than 1.702", err) &&
           describe_llama(self, err);
}

static bool describe_lfm2(gguf_model *self, error *err) {
    const short_convolution_options *mixer = &((const llama_shape *)self->config->shape)->decoder.short_convolution;
    gguf_put_size(self->header, ".shortconv.l_cache", mixer->taps);
    return require(self, !mixer->bias, "biases in the convolution (conv_bias)", err) &&
           require(self, mixer->taps > 1, "a conv_L_cache of 1", err) && describe_llama(self, err);
}

static bool describe_qwen3_5(gguf_model *self, error *err) {
    const llama_shape *s = self->config->shape;
    const delta_layout heads = self->delta = s->decoder.deltanet.layout;
    const int64_t interval = find_period(self, is_attention),
                  pairs = rope_width(&s->rope, self->config->head_width) / 2;
    gguf_put_size(self->header, ".full_attention_interval", interval);
    gguf_put_size(self->header, ".ssm.conv_kernel", s->decoder.deltanet.taps);
    gguf_put_size(self->header, ".ssm.state_size", heads.key_width);
    gguf_put_size(self->header, ".ssm.group_count", heads.key_heads);
    gguf_put_size(self->header, ".ssm.time_step_rank", heads.value_heads);
    gguf_put_size(self->header, ".ssm.inner_size", heads.value_heads * heads.value_width);
    /* The pairs take an image's three axes in turn. Text has its position on all three, and 0 on the fourth. */
    gguf_put(self->header, ".rope.dimension_sections", GGUF_INT32,
             json_build("[IIIi]", (pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0));
    return require(self, interval, "attention layers that follow no period (layer_types)", err) &&
           require(self, heads.key_width == heads.value_width,
                   "a linear_value_head_dim other than the linear_key_head_dim", err) &&
           describe_llama(self, err);
}

/* ---- The others ---- */

static void put_gemma4_layers(gguf_model *self, const gemma4_shape *s) {
    json_t *slides = json_array(), *kv_heads = json_array(), *mlp_widths = json_array();
    for (int64_t index = 0; index < self->config->layers; index++) {
        const bool is_doubled = s->doubles_mlp && index >= s->first_reusing;
        json_array_append_new(slides, json_boolean(s->layers[index] == GEMMA4_SLIDING));
        json_array_append_new(kv_heads, json_integer(s->types[s->layers[index]].attention.layout.kv_heads));
        json_array_append_new(mlp_widths, json_integer(s->mlp.hidden_width * (is_doubled ? 2 : 1)));
    }
    gguf_put(self->header, ".attention.sliding_window_pattern", GGUF_FLAG, slides);
    put_by_layer(self, ".attention.head_count_kv", kv_heads);
    put_by_layer(self, ".feed_forward_length", mlp_widths);
}

static bool describe_gemma4(gguf_model *self, error *err) {
    const gemma4_shape *s = self->config->shape;
    const gemma4_attention *full = &s->types[GEMMA4_FULL], *sliding = &s->types[GEMMA4_SLIDING];
    const attention_layout *local = &sliding->attention.layout;
    put_sizes(self, self->config->max_positions, full->attention.layout.head_width);
    put_gemma4_layers(self, s);
    gguf_put_real(self->header, ".attention.layer_norm_rms_epsilon", s->norm.epsilon);
    gguf_put_size(self->header, ".attention.sliding_window",
                  local->window ? local->window : self->config->max_positions);
    gguf_put_size(self->header, ".attention.key_length_swa", local->head_width);
    gguf_put_size(self->header, ".attention.value_length_swa", local->head_width);
    gguf_put_size(self->header, ".attention.shared_kv_layers", self->config->layers - s->first_reusing);
    gguf_put_size(self->header, ".rope.dimension_count_swa", local->head_width);
    gguf_put_real(self->header, ".rope.freq_base_swa", sliding->rope.theta);
    gguf_put_size(self->header, ".embedding_length_per_layer_input", s->per_layer.width);
    gguf_put_real(self->header, ".final_logit_softcapping", s->logits.cap);
    if (s->experts.count)
        put_experts(self, &s->experts);
    const bool shares_as_usual = s->first_reusing >= 2 &&
                                 (full->kv_source < 0 || full->kv_source == s->first_reusing - 1) &&
                                 (sliding->kv_source < 0 || sliding->kv_source == s->first_reusing - 2);
    return require(self, shares_as_usual,
                   "layers that share keys and values, unless the last two before them are a sliding and a full one",
                   err) &&
           require(self,
                   sliding->rope.kind == ROPE_DEFAULT && full->rope.kind != ROPE_LONG && full->rope.amplitude == 1,
                   "such a scaling of RoPE (rope_parameters)", err) &&
           check_layer(self, &full->attention, &s->mlp, err) &&
           gguf_describe_rope(self, &full->rope, full->attention.layout.head_width, err);
}

/* The shapes of GPT-2 and BLOOM both start with their layers' options. */
static bool describe_gpt(gguf_model *self, int64_t context, error *err) {
    const decoder_options *layer = self->config->shape;
    put_sizes(self, context, self->config->head_width);
    gguf_put_size(self->header, ".attention.head_count_kv", self->config->heads);
    gguf_put_size(self->header, ".feed_forward_length", self->config->mlp_width);
    gguf_put_real(self->header, ".attention.layer_norm_epsilon", layer->norm.epsilon);
    return require(self, layer->placement == NORM_BEFORE_BRANCH, "apply_residual_connection_post_layernorm", err) &&
           check_layer(self, &layer->attention, &layer->mlp, err);
}

static bool describe_gpt2(gguf_model *self, error *err) {
    const json_t *json = self->config->json;
    return require(self,
                   !json_is_false(json_object_get(json, "scale_attn_weights")) &&
                       !json_get_flag(json, "scale_attn_by_inverse_layer_idx"),
                   "another scale of the scores (scale_attn_weights, scale_attn_by_inverse_layer_idx)", err) &&
           describe_gpt(self, self->config->max_positions, err);
}

/* ALiBi has no limit, but llama.cpp takes memory for the whole context. */
static bool describe_bloom(gguf_model *self, error *err) {
    const int64_t trained = json_get_integer(self->config->json, "seq_length", 0);
    return describe_gpt(self, trained > 0 ? trained : 2048, err);
}

enum {
    ATTENTION_BIASES = TAKES_QKV_BIAS | TAKES_OUTPUT_BIAS,
    ALL_BIASES = ATTENTION_BIASES | TAKES_MLP_BIAS,
    LIKE_LLAMA = PAIRS_NEIGHBOURS | TAKES_DIVISORS | ALL_BIASES,
    LIKE_OLMO = NEEDS_FULL_HEADS | NEEDS_OWN_HEAD | HAS_POST_NORM_NAME,
};

static const gguf_architecture architectures[] = {
    {"llama", "llama", LIKE_LLAMA, GATE_SWIGLU, 0, describe_llama},
    {"mistral", "llama", LIKE_LLAMA, GATE_SWIGLU, 0, describe_llama},
    {"ministral", "llama", LIKE_LLAMA, GATE_SWIGLU, 0, describe_llama},
    {"mixtral", "llama", LIKE_LLAMA, GATE_SWIGLU, 0, describe_llama},
    {"ministral3", "mistral3", LIKE_LLAMA, GATE_SWIGLU, 0, describe_ministral3},
    {"phi3", "phi3", NEEDS_FULL_HEADS | HAS_FUSED_MLP, GATE_SWIGLU, 0, describe_llama},
    {"qwen2", "qwen2", NEEDS_FULL_HEADS | TAKES_QKV_BIAS, GATE_SWIGLU, 0, describe_llama},
    {"qwen3", "qwen3", 0, GATE_SWIGLU, 0, describe_llama},
    {"qwen3_moe", "qwen3moe", 0, GATE_SWIGLU, 0, describe_llama},
    {"qwen3_5_text", "qwen35", HAS_POST_NORM_NAME, GATE_SWIGLU, 0, describe_qwen3_5},
    {"qwen3_5_moe_text", "qwen35moe", HAS_POST_NORM_NAME, GATE_SWIGLU, 0, describe_qwen3_5},
    {"smollm3", "smollm3", PAIRS_NEIGHBOURS, GATE_SWIGLU, 0, describe_smollm3},
    {"gemma2", "gemma2", HAS_POST_NORM_NAME, GATE_GEGLU, 2, describe_gemma2},
    {"gemma3_text", "gemma3", HAS_POST_NORM_NAME, GATE_GEGLU, 6, describe_gemma3},
    {"gemma4_text", "gemma4", HAS_POST_NORM_NAME, GATE_GEGLU, 0, describe_gemma4},
    {"gemma4_unified_text", "gemma4", HAS_POST_NORM_NAME, GATE_GEGLU, 0, describe_gemma4},
    {"granite", "granite", LIKE_LLAMA, GATE_SWIGLU, 0, describe_granite},
    {"granitemoehybrid", "granite", LIKE_LLAMA, GATE_SWIGLU, 0, describe_granite},
    {"granitemoe", "granitemoe", LIKE_LLAMA, GATE_SWIGLU, 0, describe_granite},
    {"olmo2", "olmo2", LIKE_OLMO, GATE_SWIGLU, 0, describe_olmo},
    {"olmo3", "olmo2", LIKE_OLMO, GATE_SWIGLU, 4, describe_olmo},
    {"gpt_oss", "gpt-oss", ATTENTION_BIASES | NEEDS_OWN_HEAD | HAS_POST_NORM_NAME, GATE_CLAMPED, 2, describe_gpt_oss},
    {"lfm2", "lfm2", NEEDS_FULL_HEADS, GATE_SWIGLU, 0, describe_lfm2},
    {"gpt2", "gpt2", ALL_BIASES, GATE_GELU, 0, describe_gpt2},
    {"bloom", "bloom", ALL_BIASES, GATE_GELU, 0, describe_bloom},
};

bool gguf_model_describe(gguf_model *out, const model_architecture *config, gguf_header *header, text_list *notes,
                         error *err) {
    *out = (gguf_model){config, .header = header, .notes = notes, .query_factor = 1};
    for (size_t i = 0; i < COUNT(architectures); i++)
        if (text_equal(architectures[i].model_type, config->family->type))
            out->target = &architectures[i];
    if (!out->target)
        return fail(err, ERR_INPUT, "a %s model cannot be a GGUF file: %s; export it to a folder", config->family->type,
                    config->is_encoder || config->input == INPUT_PIXELS
                        ? "only models that generate text are written so"
                        : "llama.cpp has no such family");
    header->architecture = out->target->name;
    gguf_put_text(header, "general.architecture", header->architecture);
    return out->target->describe(out, err);
}

void gguf_model_free(gguf_model *self) {
    EACH (constant, &self->constants)
        free(constant->values);
    free(self->constants.items);
}
