#include "models/adapters/apply.h"

#include "base/hash.h"
#include "hub/name.h"
#include "models/adapters/targets.h"

bool adapter_kind_suits(adapter_kind kind, const model_architecture *architecture) {
    return kind == ADAPTER_NONE ||
           (kind == ADAPTER_LORA ? architecture->has.linear_modules : architecture->input == INPUT_TOKENS);
}

bool adapter_check(const adapter_settings *adapter, const model_architecture *architecture, error *err) {
    if (!adapter_kind_suits(adapter->kind, architecture))
        return fail(err, ERR_INPUT, "%s tuning is for language models; a %s trains all its weights%s",
                    adapter_kind_name(adapter->kind), architecture->family->type,
                    architecture->has.linear_modules ? ", or LoRA" : "");
    if (adapter_prompt_rows(adapter) && adapter->prompt_rows >= architecture->max_positions)
        return fail(err, ERR_INPUT, "a prompt of %" PRId64 " rows leaves none of the model's %" PRId64 " positions",
                    adapter->prompt_rows, architecture->max_positions);
    /* The config says which modules of an encoder's head are left for LoRA to reach. */
    model *outline = model_outline(&(model_spec){architecture, .tuning = {.adapter = {.config = adapter->config}}});
    const bool ok = adapter->kind != ADAPTER_LORA || targets_check(outline, adapter, err);
    model_free(outline);
    return ok;
}

bool adapter_targets_agree(const adapter_settings *adapter, const model_architecture *architecture,
                           const text_list *targets) {
    const adapter_settings other = {.rank = adapter->rank, .targets = *targets};
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    bool agree = true;
    EACH (module, &outline->modules)
        agree &= targets_reach_module(outline, adapter, module) == targets_reach_module(outline, &other, module);
    EACH (experts, &outline->experts)
        for (expert_projection which = 0; which < PROJECTIONS; which++)
            agree &= !targets_size_for_experts(outline, adapter, experts, which).rank ==
                     !targets_size_for_experts(outline, &other, experts, which).rank;
    model_free(outline);
    return agree;
}

text_list adapter_default_targets(const model_architecture *architecture) {
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    const text_list targets = targets_by_default(outline);
    model_free(outline);
    return targets;
}

bool adapter_takes_dropout(const adapter_settings *adapter, const model_architecture *architecture) {
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    const bool takes = !targets_reach_parameters(outline, adapter);
    model_free(outline);
    return takes;
}

static tensor_view *add_tensor(model *self, parameter *owner, int64_t rows, view_init init, const char *name) {
    tensor_view *view = parameters_add_view(&self->parameters, owner, rows, init, "%s", name);
    free(view->base_name);
    view->base_name = NULL;
    return view;
}

/* The group of what trains in a block. */
static parameter_group *adapter_group(model *self, size_t index) {
    block *owner = &self->blocks.items[index];
    if (!owner->groups[BLOCK_GROUPS - 1])
        owner->groups[BLOCK_GROUPS - 1] = parameters_add_group(&self->parameters);
    return owner->groups[BLOCK_GROUPS - 1];
}

static void add_low_rank(model *self, const linear_module *module) {
    const adapter_settings *adapter = &self->tuning.adapter;
    const parameter_store *store = &self->parameters;
    linear_layer *layer = module->layer;
    parameter_group *group = adapter_group(self, module->block);
    CHECK(layer->low_rank_count < MOST_LOW_RANKS);
    low_rank *part = &layer->low_ranks[layer->low_rank_count++];
    const int64_t inputs = layer->transposed ? layer->weight->whole_rows : layer->weight->whole_columns;
    const parameter_split by_inputs = {linear_splits_inputs(layer) ? SPLIT_COLUMNS : SPLIT_NONE, 1},
                          by_outputs = {linear_splits_outputs(layer) ? SPLIT_ROWS : SPLIT_NONE,
                                        layer->weight->split.sections};
    *part = (low_rank){.first_output = module->first_output,
                       .scale = (float)adapter_scale(adapter),
                       .dropout = {(float)adapter->dropout, .site = (uint32_t)hash_text(0, module->name),
                                   .on_targets = layer->on_targets}};
    if (!layer->downs)
        layer->downs = parameters_add_split(store, group, inputs, by_inputs);
    part->up = parameters_add_split(store, group, adapter->rank, by_outputs);
    part->dropout.first_column = linear_splits_inputs(layer) ? (uint32_t)rank_first(store->place, inputs) : 0;
    add_tensor(self, layer->downs, adapter->rank, INIT_UNIFORM, adapter_low_rank_name(module->name, 'A').text);
    tensor_view *up =
        add_tensor(self, part->up, module->outputs, INIT_ZEROS, adapter_low_rank_name(module->name, 'B').text);
    if (module->first_output == 0)
        parameters_cut_view(store, up, layer->sections);
}

/* Tensor parallelism splits the factor that touches the experts' hidden width. */
static void add_grouped_low_rank(model *self, const experts_module *experts, expert_projection which, lora_size size,
                                 const char *name) {
    const bool is_down = which == PROJECTION_DOWN;
    const int64_t width = self->architecture->width, ranks = experts->count * size.rank;
    grouped_linear *layer = is_down ? &experts->mlps->down : &experts->mlps->gate_up;
    parameter_group *group = adapter_group(self, experts->block);
    layer->lora_scale = (float)adapter_scale(
        &(adapter_settings){.rank = size.rank, .alpha = size.alpha, .stabilised = self->tuning.adapter.stabilised});
    layer->lora_a = parameters_add_split(&self->parameters, group, is_down ? experts->hidden_width : width,
                                         (parameter_split){is_down ? SPLIT_COLUMNS : SPLIT_NONE, 1});
    layer->lora_b =
        parameters_add_split(&self->parameters, group, ranks,
                             (parameter_split){is_down ? SPLIT_NONE : SPLIT_ROWS, layer->transposed ? 1 : 2});
    add_tensor(self, layer->lora_a, ranks, INIT_UNIFORM, adapter_low_rank_name(name, 'A').text);
    add_tensor(self, layer->lora_b, is_down ? width : 2 * experts->hidden_width, INIT_ZEROS,
               adapter_low_rank_name(name, 'B').text);
}

static void add_to_experts(model *self, const experts_module *experts) {
    const lora_size gate_up = targets_size_for_experts(self, &self->tuning.adapter, experts, PROJECTION_GATE_UP),
                    down = targets_size_for_experts(self, &self->tuning.adapter, experts, PROJECTION_DOWN);
    if (gate_up.rank)
        add_grouped_low_rank(self, experts, PROJECTION_GATE_UP, gate_up,
                             path_format("%s%s", experts->name, down.rank ? ADAPTER_INNER : "").text);
    if (down.rank)
        add_grouped_low_rank(self, experts, PROJECTION_DOWN, down, experts->name);
}

/* Their gradients are complete once backward has reached the first block, so that block holds them. */
static void add_prompts(model *self) {
    const model_architecture *architecture = self->architecture;
    const int64_t rows = self->tuning.adapter.prompt_rows;
    parameter_group *group = adapter_group(self, 0);
    parameter *prompt = parameters_add(group, architecture->width);
    prompt->role = ROLE_EMBEDDING;
    add_tensor(self, prompt, rows, INIT_STANDARD_NORMAL, ADAPTER_PROMPT_TENSOR);
    self->blocks.items[1].prompt = prompt;
    if (self->tuning.adapter.kind != ADAPTER_DEEP_PROMPT)
        return;
    tensor_view *deep = add_tensor(self, parameters_add(group, architecture->width), architecture->layers * rows,
                                   INIT_ZEROS, ADAPTER_DEEP_PROMPT_TENSOR);
    deep->owner->role = ROLE_EMBEDDING;
    deep->slabs = architecture->layers;
    for (int64_t layer = 0; layer < architecture->layers; layer++) {
        block *each = &self->blocks.items[self->first_layer + (size_t)layer];
        each->deep_prompts = deep->owner;
        each->deep_prompt_row = layer * rows;
    }
}

void adapter_apply(model *self) {
    const adapter_settings *adapter = &self->tuning.adapter;
    if (adapter->kind == ADAPTER_NONE && !self->tuning.frozen)
        return;
    EACH (view, &self->parameters.views) {
        view->owner->group->frozen = !view->of_classifier;
        if (view->of_classifier && adapter->kind != ADAPTER_NONE) {
            free(view->name);
            view->name = text_copy(adapter_head_name(adapter->kind, view->base_name).text);
        }
    }
    EACH (module, &self->modules)
        if (adapter->kind == ADAPTER_LORA && targets_reach_module(self, adapter, module))
            add_low_rank(self, module);
    EACH (experts, &self->experts)
        if (adapter->kind == ADAPTER_LORA)
            add_to_experts(self, experts);
    if (adapter_prompt_rows(adapter))
        add_prompts(self);
}

static json_t *lora_config(const adapter_settings *adapter, const model_architecture *architecture) {
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    json_t *config = json_build("{sI so sf}", "r", adapter->rank, "lora_alpha", adapter_alpha_json(adapter->alpha),
                                "lora_dropout", adapter->dropout);
    json_object_update_new(config, targets_peft_config(outline, adapter));
    json_object_update_new(config, json_build("{sb sb ss}", "use_rslora", adapter->stabilised, "fan_in_fan_out",
                                              outline->modules.items[0].layer->transposed, "bias", "none"));
    model_free(outline);
    return config;
}

/* The ends of names would also select the towers' modules, so peft gets the language model's in full. */
static void name_modules_in_full(json_t *config, const adapter_settings *adapter,
                                 const model_architecture *architecture) {
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    json_t *names = json_array();
    EACH (module, &outline->modules)
        if (!module->is_parameter && targets_reach_module(outline, adapter, module))
            json_array_append_new(names, json_string(module->name));
    model_free(outline);
    json_object_set_new(config, "target_modules", names);
    json_object_del(config, "exclude_modules");
    json_object_del(config, "layers_to_transform");
    json_object_del(config, "layers_pattern");
}

json_t *adapter_peft_config(const model_architecture *architecture, const model_tuning *tuning, const char *base_name) {
    const adapter_settings *adapter = &tuning->adapter;
    if (text_starts(base_name, HUB_SCHEME)) /* which peft does not know */
        base_name += strlen(HUB_SCHEME);
    json_t *written = json_build("{ss ss so sn sb}", "peft_type", adapter_peft_type(adapter->kind), "task_type",
                                 tuning->classes ? "SEQ_CLS" : "CAUSAL_LM", "base_model_name_or_path",
                                 json_text(base_name), "revision", "inference_mode", true);
    if (architecture->input == INPUT_PIXELS) /* for which peft has no task */
        json_object_set_new(written, "task_type", json_null());
    char *revision = path_exists(base_name) ? NULL : strrchr(base_name, '@');
    if (revision) {
        json_object_set_new(written, "base_model_name_or_path",
                            json_stringn(base_name, (size_t)(revision - base_name)));
        json_object_set_new(written, "revision", json_text(revision + 1));
    }
    if (adapter->config) /* its patterns and lists of layers still hold */
        json_object_update_missing(written, adapter->config);
    else
        json_object_update_new(written,
                               adapter->kind == ADAPTER_LORA
                                   ? lora_config(adapter, architecture)
                                   : json_build("{sI sI sI sI si ss}", "num_virtual_tokens", adapter->prompt_rows,
                                                "token_dim", architecture->width, "num_layers", architecture->layers,
                                                "num_attention_heads", architecture->heads,
                                                "num_transformer_submodules", 1, "prompt_tuning_init", "RANDOM"));
    if (architecture->wrapper && adapter->kind == ADAPTER_LORA && !adapter->has_towers)
        name_modules_in_full(written, adapter, architecture);
    /* The list of an adapter that was read may have a projector too, or says whether an encoder's pooler trains. */
    const bool keeps_list =
        architecture->head_module ? adapter->config != NULL : adapter->has_towers && adapter->classes;
    if (tuning->classes && !keeps_list)
        json_object_set_new(written, "modules_to_save",
                            json_build("[sss*]", "classifier", "score", architecture->head_module));
    return written;
}
