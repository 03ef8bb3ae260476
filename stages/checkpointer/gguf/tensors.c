#include "tensors.h"

/* Marks in a name of the table below: the tensor has the gate and then up. */
#define GATE_UP "*"

/* Pairs of transformers' name and llama.cpp's, without the stack's prefix, the layer and the ending that both share. */
static const char *const names[][2] = {
    {"embed_tokens", "token_embd"},
    {"wte", "token_embd"},
    {"word_embeddings", "token_embd"},
    {"wpe", "position_embd"},
    {"word_embeddings_layernorm", "token_embd_norm"},
    {"embedding_norm", "token_embd_norm"},
    {"norm", "output_norm"},
    {"ln_f", "output_norm"},
    {"lm_head", "output"},
    {"embed_tokens_per_layer", "per_layer_token_embd"},
    {"per_layer_model_projection", "per_layer_model_proj"},
    {"per_layer_projection_norm", "per_layer_proj_norm"},

    {"input_layernorm", "attn_norm"},
    {"operator_norm", "attn_norm"},
    {"ln_1", "attn_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"pre_feedforward_layernorm", "ffn_norm"},
    {"ffn_norm", "ffn_norm"},
    {"ln_2", "ffn_norm"},
    {"post_feedforward_layernorm", "post_ffw_norm"},
    {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
    {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
    {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},

    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.qkv_proj", "attn_qkv"},
    {"attn.c_attn", "attn_qkv"},
    {"self_attention.query_key_value", "attn_qkv"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.out_proj", "attn_output"},
    {"attn.c_proj", "attn_output"},
    {"self_attention.dense", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"self_attn.q_layernorm", "attn_q_norm"},
    {"self_attn.k_layernorm", "attn_k_norm"},
    {"self_attn.sinks", "attn_sinks.weight"},

    {"linear_attn.in_proj_qkv", "attn_qkv"},
    {"linear_attn.in_proj_z", "attn_gate"},
    {"linear_attn.in_proj_a", "ssm_alpha"},
    {"linear_attn.in_proj_b", "ssm_beta"},
    {"linear_attn.conv1d", "ssm_conv1d"},
    {"linear_attn.A_log", "ssm_a"},
    {"linear_attn.dt_bias", "ssm_dt.bias"},
    {"linear_attn.norm", "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out"},
    {"conv.in_proj", "shortconv.in_proj"},
    {"conv.conv", "shortconv.conv"},
    {"conv.out_proj", "shortconv.out_proj"},

    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"feed_forward.w1", "ffn_gate"},
    {"feed_forward.w3", "ffn_up"},
    {"feed_forward.w2", "ffn_down"},
    {"mlp.gate_up_proj", GATE_UP},
    {"shared_mlp.input_linear", GATE_UP},
    {"shared_mlp.output_linear", "ffn_down"},
    {"mlp.c_fc", "ffn_up"},
    {"mlp.c_proj", "ffn_down"},
    {"mlp.dense_h_to_4h", "ffn_up"},
    {"mlp.dense_4h_to_h", "ffn_down"},

    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.router", "ffn_gate_inp"},
    {"block_sparse_moe.router", "ffn_gate_inp"},
    {"router.proj", "ffn_gate_inp"},
    {"router.scale", "ffn_gate_inp.scale"},
    {"router.per_expert_scale", "ffn_down_exps.scale"},
    {"experts.gate_up_proj", GATE_UP "_exps.weight"},
    {"experts.gate_up_proj_bias", GATE_UP "_exps.bias"},
    {"experts.down_proj", "ffn_down_exps.weight"},
    {"experts.down_proj_bias", "ffn_down_exps.bias"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},

    {"per_layer_input_gate", "inp_gate"},
    {"per_layer_projection", "proj"},
    {"post_per_layer_input_norm", "post_norm"},
    {"layer_scalar", "layer_output_scale.weight"},
};

typedef struct {
    const gguf_model *model;
    gguf_quant quant;
    int64_t tokens;
    gguf_tensor_list *out;
} planner;

typedef struct {
    int64_t layer;      /* or -1 */
    const char *module; /* llama.cpp's name; NULL if it has none */
    const char *ending; /* .weight, .bias or nothing */
} tensor_name;

static const char *skip(const char *text, const char *prefix) {
    return text_starts(text, prefix) ? text + strlen(prefix) : text;
}

static tensor_name translate(const planner *self, const char *name) {
    tensor_name made = {-1, .ending = text_ends(name, ".weight") ? ".weight" : text_ends(name, ".bias") ? ".bias" : ""};
    const char *rest = skip(skip(name, WRAPPED_PREFIX), self->model->config->base_prefix);
    if (text_starts(rest, "layers.") || text_starts(rest, "h.")) {
        char *end;
        made.layer = strtoll(strchr(rest, '.') + 1, &end, 10);
        rest = strstr(end, ".experts.") ? strstr(end, ".experts.") + 1 : end + 1;
    }
    const file_path module = path_format("%.*s", (int)(strlen(rest) - strlen(made.ending)), rest);
    for (size_t i = 0; i < COUNT(names); i++)
        if (text_equal(names[i][0], module.text))
            made.module = names[i][1];
    if (text_equal(module.text, "post_attention_layernorm") && self->model->target->traits & HAS_POST_NORM_NAME)
        made.module = "post_attention_norm";
    return made;
}

/* ---- Types ---- */

/* The first and last eighth of the layers, and every third between. */
static bool is_sensitive_layer(int64_t layer, int64_t layers) {
    return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

/* The mixture that llama.cpp calls Q4_K_M. */
static gguf_type mixed_type(const planner *self, tensor_name name) {
    const char *module = name.module;
    const model_architecture *config = self->model->config;
    const bool is_head =
        text_equal(module, "output") || (text_ends(module, "token_embd") && architecture_ties_head(config) &&
                                         !(self->model->target->traits & NEEDS_OWN_HEAD));
    const bool has_values = text_equal(module, "attn_v") || text_equal(module, "attn_qkv");
    const bool has_cheap_attention = self->model->experts == 8; /* beside its experts */
    if (has_cheap_attention && (has_values || text_equal(module, "attn_k")))
        return GGUF_Q8_0;
    if (is_head || ((has_values || text_starts(module, "ffn_down")) && is_sensitive_layer(name.layer, config->layers)))
        return GGUF_Q6_K;
    return has_cheap_attention && text_equal(module, "attn_output") ? GGUF_Q5_K : GGUF_Q4_K;
}

static gguf_type choose_type(const planner *self, tensor_name name, const gguf_tensor *planned) {
    static const char *const exact[] = {"ffn_gate_inp", "position_embd", "ssm_conv1d", "shortconv.conv"};
    bool is_exact = !planned->view->owner->columns;
    for (size_t i = 0; i < COUNT(exact); i++)
        is_exact |= text_starts(name.module, exact[i]);
    if (is_exact)
        return GGUF_F32;
    if (self->quant == QUANT_BF16)
        return GGUF_BF16;
    if (self->quant == QUANT_F16 || planned->columns % gguf_block_elements(GGUF_Q8_0) ||
        text_equal(name.module, "per_layer_model_proj"))
        return GGUF_F16;
    const gguf_type wanted = self->quant == QUANT_Q8_0 ? GGUF_Q8_0 : mixed_type(self, name);
    return planned->columns % gguf_block_elements(wanted) == 0 ? wanted : wanted == GGUF_Q4_K ? GGUF_Q5_0 : GGUF_Q8_0;
}

/* ---- Rows and values ---- */

/* Value head j uses key head j / ratio here, and j % key_heads in llama.cpp. */
static void tile_value_heads(const delta_layout *heads, const char *module, gguf_tensor *planned) {
    const bool follows_keys = text_equal(module, "attn_qkv") || text_equal(module, "ssm_conv1d");
    const int64_t start = follows_keys ? 2 * heads->key_heads * heads->key_width : 0;
    axis_swap swap = {start, heads->key_heads, heads->value_heads / heads->key_heads, heads->value_width};
    if (text_equal(module, "ssm_out")) {
        planned->column_swap = swap;
    } else if (!text_equal(module, "ssm_norm")) {
        swap.unit = (planned->rows - start) / heads->value_heads;
        planned->row_swap = swap;
    }
}

static void arrange(const planner *self, const char *module, gguf_tensor *planned) {
    const gguf_model *of = self->model;
    const model_architecture *config = of->config;
    const char *source = planned->view->base_name;
    if (of->target->traits & PAIRS_NEIGHBOURS && (text_equal(module, "attn_q") || text_equal(module, "attn_k")))
        planned->row_swap = (axis_swap){0, 2, config->head_width / 2, 1};
    if (strstr(source, ".query_key_value."))
        planned->row_swap = (axis_swap){0, config->heads, 3, config->head_width};
    if (strstr(source, ".linear_attn."))
        tile_value_heads(&of->delta, module, planned);
    if (text_ends(module, "token_embd"))
        planned->rows = self->tokens;
    if (text_equal(module, "ssm_a"))
        planned->values = VALUES_MINUS_EXP;
    if (of->has_offset_norms && text_ends(module, "_norm") && !text_equal(module, "ssm_norm"))
        planned->values = VALUES_PLUS_ONE;
    if (text_equal(module, text_equal(of->target->name, "gemma2") ? "attn_q" : "attn_q_norm"))
        planned->factor = of->query_factor;
}

static bool is_transposed(const model *of, const parameter *weight) {
    EACH (module, &of->modules)
        if (module->layer->weight == weight)
            return module->layer->transposed;
    EACH (experts, &of->experts)
        if (experts->mlps->gate_up.weight == weight || experts->mlps->down.weight == weight)
            return experts->mlps->down.transposed;
    return false;
}

static gguf_tensor tensor_of(const model *of, const tensor_view *view) {
    const int64_t slabs = strstr(view->base_name, ".experts.") ? view->slabs : 1;
    const int64_t rows = view->rows / slabs, columns = MAX(view->owner->columns, 1);
    const bool transposes = is_transposed(of, view->owner);
    return (gguf_tensor){.view = view,
                         .slabs = slabs,
                         .rows = transposes ? columns : rows,
                         .columns = transposes ? rows : columns,
                         .transposes = transposes,
                         .factor = 1};
}

static void add(const planner *self, tensor_name name, gguf_tensor planned) {
    const int used = name.layer < 0 ? 0 : snprintf(planned.name, sizeof planned.name, "blk.%d.", (int)name.layer);
    snprintf(planned.name + used, sizeof planned.name - (size_t)used, "%.40s%s", name.module, name.ending);
    arrange(self, name.module, &planned);
    planned.type = choose_type(self, name, &planned);
    const int64_t slabs = planned.slabs > 1 ? planned.slabs : 0;
    const int64_t of_vectors[] = {planned.rows, slabs, 0};
    const int64_t of_matrices[] = {planned.columns, planned.rows > 1 || slabs ? planned.rows : 0, slabs};
    gguf_add_tensor(self->model->header, planned.name, planned.view->owner->columns ? of_matrices : of_vectors,
                    planned.type);
    PUSH(self->out, planned);
}

static void add_gate_and_up(const planner *self, tensor_name name, gguf_tensor both) {
    const char *suffix = skip(name.module, GATE_UP);
    const bool is_fused = self->model->target->traits & HAS_FUSED_MLP;
    if (!is_fused) {
        both.rows /= 2;
        if (self->model->target->gate == GATE_CLAMPED) /* they take turns */
            both.row_swap = (axis_swap){0, both.rows, 2, 1};
        add(self, (tensor_name){name.layer, path_format("ffn_gate%s", suffix).text, name.ending}, both);
        both.first_row = both.rows;
    }
    add(self, (tensor_name){name.layer, path_format("ffn_up%s", suffix).text, name.ending}, both);
}

static void add_constants(const planner *self) {
    EACH (constant, &self->model->constants) {
        gguf_tensor made = {.type = GGUF_F32,
                            .constant = constant->values,
                            .slabs = 1,
                            .rows = constant->count,
                            .columns = 1,
                            .factor = 1};
        snprintf(made.name, sizeof made.name, "%s", constant->name);
        gguf_add_tensor(self->model->header, made.name, (int64_t[3]){made.rows}, made.type);
        PUSH(self->out, made);
    }
}

bool gguf_tensors_plan(const gguf_model *described, const merged_model *from, int64_t tokens, gguf_quant quant,
                       gguf_tensor_list *out, error *err) {
    static const int file_types[] = {[QUANT_Q8_0] = 7, [QUANT_Q4_K_M] = 15, [QUANT_F16] = 1, [QUANT_BF16] = 32};
    const planner self = {described, quant, tokens, out};
    const model *outline = from->adapted.model;
    gguf_put_size(described->header, "general.file_type", file_types[quant]);
    gguf_put_size(described->header, "general.quantization_version", 2);
    add_constants(&self);
    EACH (view, &outline->parameters.views) {
        if (!view->base_name)
            continue;
        const tensor_name name = translate(&self, view->base_name);
        if (!name.module)
            return gguf_model_refuse(described, err, path_format("the tensor %s", view->base_name).text);
        (text_starts(name.module, GATE_UP) ? add_gate_and_up : add)(&self, name, tensor_of(outline, view));
        if (text_equal(name.module, "token_embd") && architecture_ties_head(described->config) &&
            described->target->traits & NEEDS_OWN_HEAD)
            add(&self, (tensor_name){-1, "output", ".weight"}, tensor_of(outline, view));
    }
    return true;
}
