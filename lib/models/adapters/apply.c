#include "models/adapters/apply.h"

#include "base/hash.h"
#include "hub/name.h"

static bool names(const char *target, const char *module) {
    return text_equal(target, ADAPTER_ALL_LINEAR) || adapter_target_names(target, module, false);
}

static bool is_target(const adapter_settings *adapter, const linear_module *module) {
    EACH (target, &adapter->targets)
        if (names(*target, module->name))
            return true;
    return false;
}

static const char *short_name(const linear_module *module) {
    return strrchr(module->name, '.') + 1;
}

static bool list_has(const json_t *list, const char *text) {
    size_t index;
    const json_t *each;
    json_array_foreach (list, index, each)
        if (text_equal(json_string_value(each), text))
            return true;
    return false;
}

static json_t *module_kinds(const model *of) {
    json_t *kinds = json_array();
    EACH (module, &of->modules)
        if (!list_has(kinds, short_name(module)))
            json_array_append_new(kinds, json_string(short_name(module)));
    return kinds;
}

static bool check_target(const model *of, const char *target, error *err) {
    EACH (module, &of->modules)
        if (names(target, module->name))
            return true;
    json_t *kinds = module_kinds(of), *kind;
    buffer known = {0};
    size_t index;
    json_array_foreach (kinds, index, kind)
        buffer_print(&known, "%s, ", json_string_value(kind));
    error_set(err, ERR_INPUT, "LoRA cannot be applied to `%s`; in this %s model it takes %sor " ADAPTER_ALL_LINEAR,
              target, of->architecture->family->type, known.items);
    json_decref(kinds);
    free(known.items);
    return false;
}

bool adapter_kind_suits(adapter_kind kind, const model_architecture *architecture) {
    return kind == ADAPTER_NONE ||
           (kind == ADAPTER_LORA ? architecture->has.linear_modules : architecture->input == INPUT_TOKENS);
}

bool adapter_check(const adapter_settings *adapter, const model_architecture *architecture, error *err) {
    if (!adapter_kind_suits(adapter->kind, architecture))
        return fail(err, ERR_INPUT, "%s tuning is for language models; a %s trains all its weights",
                    adapter_kind_name(adapter->kind), architecture->family->type);
    if (adapter_prompt_rows(adapter) && adapter->prompt_rows >= architecture->max_positions)
        return fail(err, ERR_INPUT, "a prompt of %" PRId64 " rows leaves none of the model's %" PRId64 " positions",
                    adapter->prompt_rows, architecture->max_positions);
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    bool ok = true;
    EACH (target, &adapter->targets)
        ok = ok && (adapter->kind != ADAPTER_LORA || check_target(outline, *target, err));
    model_free(outline);
    return ok;
}

bool adapter_targets_agree(const adapter_settings *adapter, const model_architecture *architecture,
                           const text_list *targets) {
    const adapter_settings other = {.targets = *targets};
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    bool agree = true;
    EACH (module, &outline->modules)
        agree &= is_target(adapter, module) == is_target(&other, module);
    model_free(outline);
    return agree;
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
                       .dropout = {(float)adapter->dropout, .site = (uint32_t)hash_text(0, module->name)}};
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
            view->name = text_copy(adapter_classifier_name(adapter->kind));
        }
    }
    EACH (module, &self->modules)
        if (adapter->kind == ADAPTER_LORA && is_target(adapter, module))
            add_low_rank(self, module);
    if (adapter_prompt_rows(adapter))
        add_prompts(self);
}

static json_t *lora_config(const adapter_settings *adapter, const model_architecture *architecture) {
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    json_t *targets = json_array();
    EACH (target, &adapter->targets)
        json_array_append_new(targets, json_string(*target));
    if (list_has(targets, ADAPTER_ALL_LINEAR)) {
        json_decref(targets);
        targets = module_kinds(outline);
    }
    bool transposed = outline->modules.items[0].layer->transposed;
    model_free(outline);
    json_t *alpha =
        adapter->alpha == floor(adapter->alpha) ? json_integer((json_int_t)adapter->alpha) : json_real(adapter->alpha);
    return json_build("{sI so sf so sb sb ss}", "r", adapter->rank, "lora_alpha", alpha, "lora_dropout",
                      adapter->dropout, "target_modules", targets, "use_rslora", adapter->stabilised, "fan_in_fan_out",
                      transposed, "bias", "none");
}

/* The ends of names would also select the towers' modules, so peft gets the language model's in full. */
static void name_modules_in_full(json_t *config, const adapter_settings *adapter,
                                 const model_architecture *architecture) {
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    json_t *names = json_array();
    EACH (module, &outline->modules)
        if (is_target(adapter, module))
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
    if (tuning->classes && !(adapter->has_towers && adapter->classes)) /* its own list may have a projector too */
        json_object_set_new(written, "modules_to_save", json_build("[ss]", "classifier", "score"));
    return written;
}
