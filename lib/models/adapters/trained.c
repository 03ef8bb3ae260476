#include "models/adapters/trained.h"

#include <ctype.h>

#include "models/adapters/vocabulary.h"

static const char *name_in_memory(const tensor_view *view) {
    return view->memory_name ? view->memory_name : view->base_name;
}

/* If the tensor lies within a module that `target` names: the length of that module's name. Otherwise 0. */
static size_t module_length(const tensor_view *view, const char *target) {
    const char *name = name_in_memory(view);
    for (const char *dot = name ? strchr(name, '.') : NULL; dot; dot = strchr(dot + 1, '.'))
        if (adapter_target_names(target, path_format("%.*s", (int)(dot - name), name).text, false))
            return (size_t)(dot - name);
    return 0;
}

static bool is_listed(const adapter_settings *adapter, const tensor_view *view) {
    EACH (target, &adapter->trained_modules)
        if (module_length(view, *target))
            return true;
    return false;
}

bool trained_reach_view(const model *of, const adapter_settings *adapter, const tensor_view *view) {
    if (view->owner == of->embedding.table.weight)
        return vocabulary_trains_whole(of, adapter, TABLE_EMBEDDING);
    return !view->of_classifier && is_listed(adapter, view);
}

static bool check_module(const model *of, const char *target, error *err) {
    bool found = of->tables[TABLE_HEAD].name && text_equal(target, of->tables[TABLE_HEAD].name);
    EACH (view, &of->parameters.views) {
        const size_t length = module_length(view, target);
        if (length && isdigit((unsigned char)name_in_memory(view)[length + 1]))
            return fail(err, ERR_INPUT, "`%s` is a list of modules, which peft does not take; name some, such as %s.0",
                        target, target);
        found |= length > 0;
    }
    return found || fail(err, ERR_INPUT, "`%s` is not the end of the name of any module with weights in this %s model",
                         target, of->architecture->family->type);
}

bool trained_check_modules(const model *of, const adapter_settings *adapter, error *err) {
    EACH (target, &adapter->trained_modules)
        if (!check_module(of, *target, err))
            return false;
    return true;
}

static size_t first_block_of(const model *of, const parameter *p) {
    EACH (each, &of->blocks)
        EACH_GROUP (group, each)
            if (*group == p->group)
                return (size_t)(each - of->blocks.items);
    return of->blocks.count;
}

bool trained_reach_layers(const model *of, const adapter_settings *adapter) {
    EACH (view, &of->parameters.views) {
        const size_t index = is_listed(adapter, view) ? first_block_of(of, view->owner) : of->blocks.count;
        if (index >= of->first_layer && index < of->first_layer + (size_t)of->architecture->layers)
            return true;
    }
    return false;
}

static void list_once(json_t *list, const char *text, size_t length) {
    size_t index;
    const json_t *each;
    json_array_foreach (list, index, each)
        if (json_string_length(each) == length && !strncmp(json_string_value(each), text, length))
            return;
    json_array_append_new(list, json_stringn(text, length));
}

/* In a wrapper, the ends of names would also select the towers' modules. And peft ties only if it finds the head's name
 * or Llama's for the embedding. */
void trained_list_for_peft(const model *of, const adapter_settings *adapter, json_t *list) {
    EACH (target, &adapter->trained_modules) {
        if (!of->architecture->wrapper || text_equal(*target, of->tables[TABLE_HEAD].name))
            list_once(list, *target, strlen(*target));
        EACH (view, &of->parameters.views)
            if (of->architecture->wrapper && module_length(view, *target))
                list_once(list, name_in_memory(view), module_length(view, *target));
    }
    if (vocabulary_is_tied(of) && vocabulary_trains_whole(of, adapter, TABLE_HEAD))
        list_once(list, of->tables[TABLE_HEAD].name, strlen(of->tables[TABLE_HEAD].name));
}

/* ---- Building ---- */

parameter_group *trained_group(model *self, size_t block_index) {
    block *owner = &self->blocks.items[block_index];
    if (!owner->groups[BLOCK_GROUPS - 1])
        owner->groups[BLOCK_GROUPS - 1] = parameters_add_group(&self->parameters);
    return owner->groups[BLOCK_GROUPS - 1];
}

tensor_view *trained_add_view(model *self, parameter *owner, int64_t rows, view_init init, const char *name) {
    tensor_view *view = parameters_add_view(&self->parameters, owner, rows, init, "%s", name);
    free(view->base_name);
    view->base_name = NULL;
    return view;
}

static file_path saved_name(const model *self, const char *name) {
    return adapter_head_name(self->tuning.adapter.kind, name);
}

static bool is_chosen_whole(const model *self, const parameter *p) {
    EACH (view, &self->parameters.views)
        if (view->owner == p && !trained_reach_view(self, &self->tuning.adapter, view))
            return false;
    return true;
}

static void move_to_trained_group(model *self, parameter *p) {
    parameter_group *from = p->group, *to = trained_group(self, first_block_of(self, p));
    size_t kept = 0;
    EACH (member, &from->members)
        if (*member != p)
            from->members.items[kept++] = *member;
    from->members.count = kept;
    p->group = to;
    PUSH(&to->members, p);
}

/* A parameter of its own that starts as the view at `original`, or as some rows of that. */
static parameter *add_copy(model *self, size_t original, size_t block_index, const char *name, const json_t *ids) {
    const tensor_view of = self->parameters.views.items[original];
    parameter *copy = parameters_add_split(&self->parameters, trained_group(self, block_index), of.owner->whole_columns,
                                           ids ? (parameter_split){0} : of.owner->split);
    copy->role = of.owner->role;
    tensor_view *view =
        trained_add_view(self, copy, ids ? (int64_t)json_array_size(ids) : of.whole_rows, INIT_ZEROS, name);
    view->piece = ids ? view->piece : of.piece;
    PUSH(&self->copies, (view_copy){self->parameters.views.count - 1, original, ids});
    return copy;
}

/* The view is one module's weight or bias, in a fused layer whose other modules stay frozen. */
static void copy_fused_part(model *self, size_t index) {
    const tensor_view view = self->parameters.views.items[index];
    const linear_module *module = self->modules.items;
    while (module->layer->weight != view.owner && module->layer->bias != view.owner)
        CHECK(++module < self->modules.items + self->modules.count);
    linear_layer *layer = module->layer;
    parameter *copy = add_copy(self, index, module->block, saved_name(self, name_in_memory(&view)).text, NULL);
    if (view.owner == layer->weight)
        layer->trained[layer->trained_count++] = (trained_module){copy, .first_output = view.first_row};
    else
        layer->trained[layer->trained_count - 1].bias = copy;
}

/* peft wants a tied head's weight in the file under its own name too. */
static void add_head_alias(model *self) {
    tensor_view alias = *model_view_of(self, self->head.weight);
    alias.name = text_copy(saved_name(self, path_format("%s.weight", self->tables[TABLE_HEAD].name).text).text);
    alias.base_name = alias.memory_name = NULL;
    alias.is_alias = true;
    PUSH(&self->parameters.views, alias);
}

static void add_whole_modules(model *self) {
    for (size_t index = 0, end = self->parameters.views.count; index < end; index++) {
        tensor_view *view = &self->parameters.views.items[index];
        if (!trained_reach_view(self, &self->tuning.adapter, view))
            continue;
        if (!is_chosen_whole(self, view->owner)) {
            copy_fused_part(self, index);
            continue;
        }
        if (!view_trains(view))
            move_to_trained_group(self, view->owner);
        free(view->name);
        view->name = text_copy(saved_name(self, name_in_memory(view)).text);
    }
    if (vocabulary_is_tied(self) && parameter_trains(self->head.weight))
        add_head_alias(self);
}

static token_rows add_token_rows(model *self, token_table which, const json_t *ids) {
    const linear_module *table = &self->tables[which];
    const int64_t count = (int64_t)json_array_size(ids), vocabulary = self->architecture->vocabulary;
    const size_t original = (size_t)(model_view_of(self, table->layer->weight) - self->parameters.views.items);
    const file_path name = saved_name(self, path_format("%s." ADAPTER_TOKEN_ROWS, table->name).text);
    const int64_t bytes = (count + vocabulary) * (int64_t)sizeof(int32_t);
    int32_t *listed = allocate(1, (size_t)bytes),
            *slots = memset(listed + count, 0xff, (size_t)vocabulary * sizeof *slots);
    for (int32_t slot = 0; slot < count; slot++) {
        listed[slot] = (int32_t)json_integer_value(json_array_get(ids, (size_t)slot));
        slots[listed[slot]] = slot;
    }
    int32_t *on_device = device_take(self->parameters.device, bytes);
    device_write(self->parameters.device, on_device, listed, bytes);
    const int32_t padding_id = self->embedding.padding_id;
    const token_rows made = {add_copy(self, original, table->block, name.text, ids), on_device, on_device + count,
                             padding_id >= 0 && padding_id < vocabulary ? slots[padding_id] : -1};
    free(listed);
    return made;
}

void trained_apply(model *self) {
    const adapter_settings *adapter = &self->tuning.adapter;
    const json_t *of_embedding = vocabulary_token_ids(self, adapter, TABLE_EMBEDDING),
                 *of_head = vocabulary_token_ids(self, adapter, TABLE_HEAD);
    const bool shares_rows = of_head && of_head == of_embedding;
    if (shares_rows || (vocabulary_is_tied(self) && vocabulary_trains_whole(self, adapter, TABLE_HEAD)))
        self->blocks.items[self->tables[TABLE_HEAD].block].groups[BLOCK_GROUPS - 1] =
            trained_group(self, self->tables[TABLE_EMBEDDING].block);
    add_whole_modules(self);
    if (of_embedding)
        self->embedding.tokens = add_token_rows(self, TABLE_EMBEDDING, of_embedding);
    if (of_head)
        self->output.tokens = shares_rows ? self->embedding.tokens : add_token_rows(self, TABLE_HEAD, of_head);
}
