#include "models/adapters/targets.h"

#include "formats/adapter_targets.h"
#include "formats/published/expert_files.h"
#include "models/adapters/vocabulary.h"

static const char *const projection_names[PROJECTIONS] = {EXPERTS_GATE_UP, EXPERTS_DOWN};

/* The modules of transformers 4 whose names peft still takes for this model's experts; or NULL. */
static const expert_projections *former_modules(const model *of) {
    return of->experts.count ? expert_projections_of(of->architecture->family->type) : NULL;
}

/* Whether the target is the end of `module`.`part`. */
static bool names_part(const char *target, const char *module, const char *part) {
    return text_ends(target, part) && adapter_target_names(target, path_format("%s.%s", module, part).text, false);
}

static bool names_module(const model *of, const char *target, const linear_module *module) {
    if (text_equal(target, ADAPTER_ALL_LINEAR))
        return !module->is_parameter || former_modules(of);
    return adapter_target_names(target, module->name, false) ||
           (module->is_parameter && !text_equal(target, "weight") && names_part(target, module->name, "weight"));
}

bool targets_reach_module(const model *of, const adapter_settings *adapter, const linear_module *module) {
    EACH (target, &adapter->targets)
        if (names_module(of, *target, module))
            return !adapter_trains_module(adapter, module->name);
    return false;
}

static bool names_table(const model *of, const char *target, token_table which) {
    return of->tables[which].name && adapter_target_names(target, of->tables[which].name, false);
}

bool targets_reach_table(const model *of, const adapter_settings *adapter, token_table which) {
    EACH (target, &adapter->targets)
        if (names_table(of, *target, which))
            return !vocabulary_trains_whole(of, adapter, which);
    return false;
}

static lora_size size_by_pattern(const adapter_settings *adapter, const char *name, int times) {
    return (lora_size){
        (int64_t)adapter_pattern_value(adapter->patterns, "rank_pattern", name, (double)(times * adapter->rank)),
        adapter_pattern_value(adapter->patterns, "alpha_pattern", name, times * adapter->alpha)};
}

static file_path name_for_patterns(const linear_module *module) {
    return path_format("%s%s", module->name, module->is_parameter ? ".weight" : "");
}

lora_size targets_size_for_module(const adapter_settings *adapter, const linear_module *module) {
    return size_by_pattern(adapter, name_for_patterns(module).text, 1);
}

/* The first that it names; or NULL. */
static const linear_module *module_named(const model *of, const char *target) {
    EACH (module, &of->modules)
        if (names_module(of, target, module))
            return module;
    return NULL;
}

/* ---- Experts ---- */

static bool any_names_part(const adapter_settings *adapter, const experts_module *experts, const char *part) {
    EACH (target, &adapter->targets)
        if (names_part(*target, experts->name, part))
            return true;
    return false;
}

/* The targets of an adapter that was read are its tensors' own names, so there the config says how they were chosen. */
static bool reaches_former(const adapter_settings *adapter, const experts_module *experts, const char *projection) {
    if (adapter->config)
        return adapter_selects_module(adapter->config, path_format("%s.%s", experts->name, projection).text);
    EACH (target, &adapter->targets)
        if (text_equal(*target, ADAPTER_ALL_LINEAR))
            return true;
    return any_names_part(adapter, experts, projection);
}

/* `down_proj` alone may also be the name of a dense or shared MLP's module. It then means the experts' too only beside
 * their gate_up_proj. */
static bool names_down(const model *of, const adapter_settings *adapter, const experts_module *experts) {
    EACH (target, &adapter->targets)
        if (names_part(*target, experts->name, EXPERTS_DOWN) &&
            (!module_named(of, *target) || any_names_part(adapter, experts, EXPERTS_GATE_UP)))
            return true;
    return false;
}

lora_size targets_size_for_experts(const model *of, const adapter_settings *adapter, const experts_module *experts,
                                   expert_projection which) {
    const expert_projections *former = former_modules(of);
    const bool is_down = which == PROJECTION_DOWN;
    const bool is_named =
        is_down ? names_down(of, adapter, experts) : any_names_part(adapter, experts, EXPERTS_GATE_UP);
    const bool by_former_name = former && reaches_former(adapter, experts, is_down ? former->down : former->gate);
    if ((!is_named && (!by_former_name || adapter->config)) || adapter_trains_module(adapter, experts->name))
        return (lora_size){0};
    return size_by_pattern(adapter, path_format("%s.%s", experts->name, projection_names[which]).text,
                           by_former_name && !is_down ? 2 : 1);
}

bool targets_reach_parameters(const model *of, const adapter_settings *adapter) {
    bool reach = false;
    EACH (module, &of->modules)
        reach |= module->is_parameter && targets_reach_module(of, adapter, module);
    EACH (experts, &of->experts)
        for (expert_projection which = 0; which < PROJECTIONS; which++)
            reach |= targets_size_for_experts(of, adapter, experts, which).rank > 0;
    return reach;
}

static bool names_experts(const model *of, const char *target) {
    const expert_projections *former = former_modules(of);
    EACH (experts, &of->experts)
        if (names_part(target, experts->name, EXPERTS_GATE_UP) || names_part(target, experts->name, EXPERTS_DOWN) ||
            (former &&
             (names_part(target, experts->name, former->gate) || names_part(target, experts->name, former->up) ||
              names_part(target, experts->name, former->down))))
            return true;
    return false;
}

/* ---- Lists of names ---- */

/* The last `count` parts of a dotted name. */
static const char *name_end(const char *name, int count) {
    const char *at = name + strlen(name);
    while (at > name && (at[-1] != '.' || --count > 0))
        at--;
    return at;
}

static void list_once(json_t *list, const char *text) {
    size_t index;
    const json_t *each;
    json_array_foreach (list, index, each)
        if (text_equal(json_string_value(each), text))
            return;
    json_array_append_new(list, json_string(text));
}

/* `target` names the module. The result does too, and peft does not also take it for the experts. */
static const char *without_experts(const model *of, const char *target, const linear_module *module) {
    return former_modules(of) && names_experts(of, target) ? name_end(module->name, 2) : target;
}

static const char *kind_of(const model *of, const linear_module *module) {
    return without_experts(of, name_end(module->name, 1), module);
}

static json_t *list_kinds(const model *of, bool with_routers) {
    json_t *kinds = json_array();
    EACH (module, &of->modules)
        if (with_routers || !module->is_router)
            list_once(kinds, kind_of(of, module));
    for (expert_projection which = 0; which < PROJECTIONS && of->experts.count; which++)
        list_once(kinds, path_format("%s.%s", name_end(of->experts.items[0].name, 1), projection_names[which]).text);
    return kinds;
}

text_list targets_by_default(const model *of) {
    text_list targets = {0};
    json_t *kinds = of->experts.count ? list_kinds(of, false) : json_build("[s]", ADAPTER_ALL_LINEAR), *kind;
    size_t index;
    json_array_foreach (kinds, index, kind)
        PUSH(&targets, text_copy(json_string_value(kind)));
    json_decref(kinds);
    return targets;
}

/* ---- Checks ---- */

static bool check_target(const model *of, const char *target, error *err) {
    if (module_named(of, target) || names_experts(of, target) || names_table(of, target, TABLE_EMBEDDING) ||
        names_table(of, target, TABLE_HEAD))
        return true;
    json_t *kinds = list_kinds(of, true), *kind;
    buffer known = {0};
    size_t index;
    json_array_foreach (kinds, index, kind)
        buffer_print(&known, "%s, ", json_string_value(kind));
    for (token_table which = 0; which < TABLES; which++)
        if (of->tables[which].name)
            buffer_print(&known, "%s, ", name_end(of->tables[which].name, 1));
    error_set(err, ERR_INPUT, "LoRA cannot be applied to `%s`; in this %s model it takes %sor " ADAPTER_ALL_LINEAR,
              target, of->architecture->family->type, known.items);
    json_decref(kinds);
    free(known.items);
    return false;
}

static bool check_experts(const model *of, const adapter_settings *adapter, const experts_module *experts, error *err) {
    const expert_projections *former = former_modules(of);
    if (former && reaches_former(adapter, experts, former->gate) != reaches_former(adapter, experts, former->up))
        return fail(err, ERR_INPUT, "the experts' %s and %s are one tensor, so LoRA takes both or neither",
                    former->gate, former->up);
    for (expert_projection which = 0; which < PROJECTIONS && adapter->config && !former; which++) {
        const file_path name = path_format("%s.%s", experts->name, projection_names[which]);
        if (targets_size_for_experts(of, adapter, experts, which).rank &&
            !adapter_selects_parameter(adapter->config, name.text))
            return fail(err, ERR_INPUT,
                        "target_parameters leaves out %s, for which the adapter has matrices that peft would not load",
                        name.text);
    }
    return true;
}

bool targets_check(const model *of, const adapter_settings *adapter, error *err) {
    EACH (target, &adapter->targets)
        if (!check_target(of, *target, err))
            return false;
    EACH (experts, &of->experts)
        if (!check_experts(of, adapter, experts, err))
            return false;
    return !adapter->dora || !targets_reach_parameters(of, adapter) ||
           fail(err, ERR_INPUT,
                "DoRA cannot apply to a mixture's experts or router, as in peft; name other modules, such as q_proj, "
                "k_proj, v_proj, o_proj");
}

text_list targets_reached(const model *of, const adapter_settings *adapter) {
    text_list names = {0};
    for (token_table which = 0; which < TABLES; which++)
        if (targets_reach_table(of, adapter, which))
            PUSH(&names, text_copy(of->tables[which].name));
    EACH (module, &of->modules)
        if (targets_reach_module(of, adapter, module))
            PUSH(&names, text_copy(name_for_patterns(module).text));
    EACH (experts, &of->experts)
        for (expert_projection which = 0; which < PROJECTIONS; which++)
            if (targets_size_for_experts(of, adapter, experts, which).rank)
                PUSH(&names, text_format("%s.%s", experts->name, projection_names[which]));
    return names;
}

/* ---- For peft ---- */

static json_t *list_modules(const model *of, const adapter_settings *adapter) {
    json_t *list = json_array();
    for (token_table which = 0; which < TABLES; which++)
        if (targets_reach_table(of, adapter, which))
            list_once(list, name_end(of->tables[which].name, 1));
    EACH (target, &adapter->targets) {
        if (!text_equal(*target, ADAPTER_ALL_LINEAR))
            continue;
        EACH (module, &of->modules)
            if (!module->is_parameter)
                list_once(list, kind_of(of, module));
        return list;
    }
    EACH (target, &adapter->targets)
        EACH (module, &of->modules)
            if (!module->is_parameter && names_module(of, *target, module))
                list_once(list, without_experts(of, *target, module));
    return list;
}

/* Its last three parts, or two where the third is the layer's number. */
static const char *name_within_layer(const char *name) {
    const char first = *name_end(name, 3);
    return name_end(name, first >= '0' && first <= '9' ? 2 : 3);
}

/* Takes over the full names of one kind of parameter. If all layers have it, the end of its name stands for them. Not
 * so in a wrapper: there peft would also find that end on the language model's own class, and load half the adapter. */
static void add_parameters(json_t *list, json_t *names, const model *of) {
    if (of->experts.count && json_array_size(names) == of->experts.count && !of->architecture->wrapper)
        list_once(list, name_within_layer(json_string_value(json_array_get(names, 0))));
    else
        json_array_extend(list, names);
    json_decref(names);
}

static json_t *list_parameters(const model *of, const adapter_settings *adapter) {
    json_t *list = json_array(), *routers = json_array();
    EACH (module, &of->modules)
        if (module->is_parameter && targets_reach_module(of, adapter, module))
            json_array_append_new(routers, json_sprintf("%s.weight", module->name));
    add_parameters(list, routers, of);
    for (expert_projection which = 0; which < PROJECTIONS; which++) {
        json_t *names = json_array();
        EACH (experts, &of->experts)
            if (targets_size_for_experts(of, adapter, experts, which).rank)
                json_array_append_new(names, json_sprintf("%s.%s", experts->name, projection_names[which]));
        add_parameters(list, names, of);
    }
    return list;
}

static void add_pattern(json_t *config, const char *key, const char *pattern, json_t *value) {
    json_object_update_missing_new(config, json_build("{s{}}", key));
    json_object_update_missing_new(json_object_get(config, key), json_build("{so}", pattern, value));
}

/* The adapter's own come first, so they count before those for the experts whose gate_up_proj has twice the rank. */
static void add_patterns(json_t *config, const model *of, const adapter_settings *adapter) {
    json_t *doubled = json_array(), *keys = json_array(), *key;
    adapter_settings plain = *adapter;
    plain.patterns = NULL;
    EACH (experts, &of->experts)
        if (targets_size_for_experts(of, &plain, experts, PROJECTION_GATE_UP).rank > adapter->rank)
            json_array_append_new(doubled, json_sprintf("%s." EXPERTS_GATE_UP, experts->name));
    add_parameters(keys, doubled, of);
    json_object_update_new(config, json_deep_copy(adapter->patterns));
    size_t index;
    json_array_foreach (keys, index, key) {
        add_pattern(config, "rank_pattern", json_string_value(key), json_integer(2 * adapter->rank));
        add_pattern(config, "alpha_pattern", json_string_value(key), adapter_alpha_json(2 * adapter->alpha));
    }
    json_decref(keys);
}

json_t *targets_peft_config(const model *of, const adapter_settings *adapter) {
    json_t *config = json_build("{so}", "target_modules", list_modules(of, adapter));
    if (targets_reach_parameters(of, adapter))
        json_object_set_new(config, "target_parameters", list_parameters(of, adapter));
    add_patterns(config, of, adapter);
    return config;
}
