/* Writing adapter_config.json. */
#include "hub/name.h"
#include "models/adapters/apply.h"
#include "models/adapters/targets.h"
#include "models/adapters/trained.h"

static json_t *lora_config(const adapter_settings *adapter, const model_architecture *architecture) {
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    json_t *config = json_build("{sI so sf}", "r", adapter->rank, "lora_alpha", adapter_alpha_json(adapter->alpha),
                                "lora_dropout", adapter->dropout);
    json_object_update_new(config, targets_peft_config(outline, adapter));
    json_object_update_new(config, json_build("{sb sb ss}", "use_rslora", adapter->stabilised, "fan_in_fan_out",
                                              outline->modules.items[0].layer->transposed, "bias", "none"));
    if (adapter->dora)
        json_object_set_new(config, "use_dora", json_true());
    model_free(outline);
    return config;
}

/* The ends of names would also select the towers' modules, so peft gets the language model's in full. */
static void name_modules_in_full(json_t *config, const adapter_settings *adapter,
                                 const model_architecture *architecture) {
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    json_t *names = json_array();
    for (token_table which = 0; which < TABLES; which++)
        if (targets_reach_table(outline, adapter, which))
            json_array_append_new(names, json_string(outline->tables[which].name));
    EACH (module, &outline->modules)
        if (!module->is_parameter && targets_reach_module(outline, adapter, module))
            json_array_append_new(names, json_string(module->name));
    model_free(outline);
    json_object_set_new(config, "target_modules", names);
    json_object_del(config, "exclude_modules");
    json_object_del(config, "layers_to_transform");
    json_object_del(config, "layers_pattern");
}

/* What trains of the base itself, and a classifier's head. */
static void add_trained_parts(json_t *config, const model_architecture *architecture, const model_tuning *tuning) {
    const adapter_settings *adapter = &tuning->adapter;
    if (adapter->token_indices)
        json_object_set(config, "trainable_token_indices", adapter->token_indices);
    if (adapter->keeps_tied)
        json_object_set_new(config, "ensure_weight_tying", json_true());
    /* The list of an adapter that was read may have a projector too, or says whether an encoder's pooler trains. */
    if (adapter->config && (!tuning->classes || architecture->head_module || (adapter->has_towers && adapter->classes)))
        return;
    json_t *list =
        tuning->classes ? json_build("[sss*]", "classifier", "score", architecture->head_module) : json_array();
    model *outline = model_outline(&(model_spec){architecture, .tuning = {.classes = tuning->classes}});
    trained_list_for_peft(outline, adapter, list);
    model_free(outline);
    if (json_array_size(list))
        json_object_set(config, "modules_to_save", list);
    json_decref(list);
}

json_t *adapter_peft_config(const model_architecture *architecture, const model_tuning *tuning, const char *base_name) {
    const adapter_settings *adapter = &tuning->adapter;
    if (text_starts(base_name, HUB_SCHEME)) /* which peft does not know */
        base_name += strlen(HUB_SCHEME);
    json_t *written = json_build("{ss ss so sn sb}", "peft_type", adapter_peft_type(adapter), "task_type",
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
    add_trained_parts(written, architecture, tuning);
    return written;
}
