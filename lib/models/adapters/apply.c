#include "models/adapters/apply.h"

#include "base/hash.h"
#include "models/adapters/targets.h"
#include "models/adapters/trained.h"
#include "models/adapters/vocabulary.h"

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
    model *outline = model_outline(
        &(model_spec){architecture, .tuning = {adapter->classes, .adapter = {.config = adapter->config}}});
    const bool ok = (adapter->kind != ADAPTER_LORA || targets_check(outline, adapter, err)) &&
                    vocabulary_check(outline, adapter, err);
    model_free(outline);
    return ok;
}

bool adapter_targets_agree(const adapter_settings *adapter, const model_architecture *architecture,
                           const text_list *targets) {
    const adapter_settings other = {.rank = adapter->rank,
                                    .targets = *targets,
                                    .trained_modules = adapter->trained_modules,
                                    .keeps_tied = adapter->keeps_tied};
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    bool agree = true;
    for (token_table which = 0; which < TABLES; which++)
        agree &= targets_reach_table(outline, adapter, which) == targets_reach_table(outline, &other, which);
    EACH (module, &outline->modules)
        agree &= targets_reach_module(outline, adapter, module) == targets_reach_module(outline, &other, module);
    EACH (experts, &outline->experts)
        for (expert_projection which = 0; which < PROJECTIONS; which++)
            agree &= !targets_size_for_experts(outline, adapter, experts, which).rank ==
                     !targets_size_for_experts(outline, &other, experts, which).rank;
    model_free(outline);
    return agree;
}

bool adapter_modules_agree(const adapter_settings *adapter, const model_architecture *architecture,
                           const text_list *modules) {
    const adapter_settings other = {.trained_modules = *modules, .keeps_tied = adapter->keeps_tied};
    model *outline = model_outline(&(model_spec){architecture, .tuning = {.classes = adapter->classes}});
    bool agree =
        vocabulary_trains_whole(outline, adapter, TABLE_HEAD) == vocabulary_trains_whole(outline, &other, TABLE_HEAD);
    EACH (view, &outline->parameters.views)
        agree &= trained_reach_view(outline, adapter, view) == trained_reach_view(outline, &other, view);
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

bool adapter_trains_layers(const adapter_settings *adapter, const model_architecture *architecture) {
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    const bool trains = trained_reach_layers(outline, adapter);
    model_free(outline);
    return trains;
}

static float scale_of(const model *self, lora_size size) {
    return (float)adapter_scale(
        &(adapter_settings){.rank = size.rank, .alpha = size.alpha, .stabilised = self->tuning.adapter.stabilised});
}

static dora_norms *add_dora_norms(model *self, const linear_module *module) {
    device *on = self->parameters.device;
    const int64_t count = round_up(linear_outputs(module->layer), 64), bytes = 3 * count * (int64_t)sizeof(float);
    float *arrays = device_take(on, bytes), *ones = allocate(1, (size_t)bytes);
    for (int64_t i = 0; i < 3 * count; i++)
        ones[i] = 1;
    device_write(on, arrays, ones, bytes);
    free(ones);
    dora_layer *made = NEW(dora_layer);
    *made = (dora_layer){
        {arrays, .inverse_norms = arrays + count, .scales = arrays + 2 * count}, module->layer, module->block};
    PUSH(&self->dora_layers, made);
    return &made->norms;
}

/* A tensor with a row for each of the module's outputs, which is split as they are. */
static parameter *add_by_outputs(model *self, const linear_module *module, int64_t columns, view_init init,
                                 const char *name) {
    const linear_layer *layer = module->layer;
    const parameter_split split = {linear_splits_outputs(layer) ? SPLIT_ROWS : SPLIT_NONE,
                                   layer->weight->split.sections};
    parameter *made = parameters_add_split(&self->parameters, trained_group(self, module->block), columns, split);
    tensor_view *view = trained_add_view(self, made, module->outputs, init, name);
    if (module->first_output == 0)
        parameters_cut_view(&self->parameters, view, layer->sections);
    return made;
}

/* On the embedding it is A that starts at zero, and there is no dropout, as in peft. */
static void add_low_rank(model *self, const linear_module *module) {
    const adapter_settings *adapter = &self->tuning.adapter;
    const parameter_store *store = &self->parameters;
    linear_layer *layer = module->layer;
    const bool looks_up = layer == &self->embedding.table;
    file_path (*const name_of)(const char *, char) = looks_up ? adapter_embedding_factor_name : adapter_low_rank_name;
    const lora_size size = targets_size_for_module(adapter, module);
    const int64_t inputs = layer->transposed ? layer->weight->whole_rows : layer->weight->whole_columns;
    if (!layer->downs)
        layer->downs =
            parameters_add_split(store, trained_group(self, module->block), inputs,
                                 (parameter_split){linear_splits_inputs(layer) ? SPLIT_COLUMNS : SPLIT_NONE, 1});
    CHECK(layer->low_rank_count < MOST_FUSED_MODULES);
    low_rank *part = &layer->low_ranks[layer->low_rank_count++];
    *part = (low_rank){.first_output = module->first_output,
                       .first_rank = layer->downs->rows,
                       .scale = scale_of(self, size),
                       .dropout = {(float)adapter->dropout, .site = (uint32_t)hash_text(0, module->name),
                                   .on_targets = layer->on_targets}};
    part->dropout.first_column = linear_splits_inputs(layer) ? (uint32_t)rank_first(store->place, inputs) : 0;
    trained_add_view(self, layer->downs, size.rank, looks_up ? INIT_ZEROS : INIT_UNIFORM,
                     name_of(module->name, 'A').text);
    part->up = add_by_outputs(self, module, size.rank, looks_up ? INIT_STANDARD_NORMAL : INIT_ZEROS,
                              name_of(module->name, 'B').text);
    if (!adapter->dora)
        return;
    part->magnitude = add_by_outputs(self, module, 0, INIT_ONES, adapter_magnitude_name(module->name).text);
    if (!layer->dora)
        layer->dora = add_dora_norms(self, module);
}

/* Tensor parallelism splits the factor that touches the experts' hidden width. */
static void add_grouped_low_rank(model *self, const experts_module *experts, expert_projection which, lora_size size,
                                 const char *name) {
    const bool is_down = which == PROJECTION_DOWN;
    const int64_t width = self->architecture->width, ranks = experts->count * size.rank;
    grouped_linear *layer = is_down ? &experts->mlps->down : &experts->mlps->gate_up;
    parameter_group *group = trained_group(self, experts->block);
    layer->lora_scale = scale_of(self, size);
    layer->lora_a = parameters_add_split(&self->parameters, group, is_down ? experts->hidden_width : width,
                                         (parameter_split){is_down ? SPLIT_COLUMNS : SPLIT_NONE, 1});
    layer->lora_b =
        parameters_add_split(&self->parameters, group, ranks,
                             (parameter_split){is_down ? SPLIT_NONE : SPLIT_ROWS, layer->transposed ? 1 : 2});
    trained_add_view(self, layer->lora_a, ranks, INIT_UNIFORM, adapter_low_rank_name(name, 'A').text);
    trained_add_view(self, layer->lora_b, is_down ? width : 2 * experts->hidden_width, INIT_ZEROS,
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

static void add_lora(model *self) {
    const adapter_settings *adapter = &self->tuning.adapter;
    if (targets_reach_table(self, adapter, TABLE_EMBEDDING)) {
        add_low_rank(self, &self->tables[TABLE_EMBEDDING]);
        self->embedding.table.downs->role = ROLE_EMBEDDING;
        self->blocks.items[self->tables[TABLE_EMBEDDING].block].only_looks_up = false;
    }
    EACH (module, &self->modules)
        if (targets_reach_module(self, adapter, module))
            add_low_rank(self, module);
    EACH (experts, &self->experts)
        add_to_experts(self, experts);
    if (targets_reach_table(self, adapter, TABLE_HEAD)) {
        add_low_rank(self, &self->tables[TABLE_HEAD]);
        self->output.lora = &self->head;
    }
}

/* Their gradients are complete once backward has reached the first block, so that block holds them. */
static void add_prompts(model *self) {
    const model_architecture *architecture = self->architecture;
    const int64_t rows = self->tuning.adapter.prompt_rows;
    parameter_group *group = trained_group(self, 0);
    parameter *prompt = parameters_add(group, architecture->width);
    prompt->role = ROLE_EMBEDDING;
    trained_add_view(self, prompt, rows, INIT_STANDARD_NORMAL, ADAPTER_PROMPT_TENSOR);
    self->blocks.items[1].prompt = prompt;
    if (self->tuning.adapter.kind != ADAPTER_DEEP_PROMPT)
        return;
    tensor_view *deep = trained_add_view(self, parameters_add(group, architecture->width), architecture->layers * rows,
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
    if (adapter->kind != ADAPTER_NONE)
        trained_apply(self);
    if (adapter->kind == ADAPTER_LORA)
        add_lora(self);
    if (adapter_prompt_rows(adapter))
        add_prompts(self);
}
