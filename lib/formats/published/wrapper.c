#include "formats/published/wrapper.h"

#include "formats/adapter.h"

#define MISTRAL_3 .architecture = "Mistral3ForConditionalGeneration", .text_type_varies = true, .has_older_names = true

const model_wrapper wrappers[] = {
    {"gemma3", "gemma3_text", "Gemma3ForConditionalGeneration", "Gemma3ForSequenceClassification",
     .has_older_names = true, .tied = true, .ignored_key = "final_logit_softcapping"},
    {"gemma4", "gemma4_text", "Gemma4ForConditionalGeneration", .tied = true},
    {"gemma4_unified", "gemma4_unified_text", "Gemma4UnifiedForConditionalGeneration", .tied = true},
    {"mistral3", "mistral", MISTRAL_3, .tied = true, .ignored_key = "layer_types"},
    {"mistral3", "ministral", MISTRAL_3, .tied = true},
    {"mistral3", "ministral3", MISTRAL_3, .tied = true},
    {"qwen3_5", "qwen3_5_text", "Qwen3_5ForConditionalGeneration", .classifier = "Qwen3_5ForSequenceClassification"},
    {"qwen3_5_moe", "qwen3_5_moe_text", .architecture = "Qwen3_5MoeForConditionalGeneration"},
    {0},
};

/* The starts of names: in memory, and in files. The last two are those of the language model's own class. */
static const struct {
    const char *in_memory, *in_files;
} spellings[] = {
    {"lm_head.", "language_model.lm_head."},
    {WRAPPED_PREFIX, "language_model.model."},
    {WRAPPED_PREFIX, "language_model."},
    {WRAPPED_PREFIX "layers.", "model.layers."},
    {WRAPPED_PREFIX "embed_tokens.", "model.embed_tokens."},
};

const model_wrapper *wrapper_of(const json_t *config) {
    const char *text_type = json_get_text(json_object_get(config, "text_config"), "model_type");
    const model_wrapper *found = NULL;
    for (const model_wrapper *row = wrappers; row->type; row++)
        if (text_equal(row->type, json_get_text(config, "model_type")) &&
            (!found || text_equal(row->text_type, text_type)))
            found = row;
    return found;
}

json_t *wrapper_text_config(const json_t *config) {
    return wrapper_of(config) ? json_object_get(config, "text_config") : (json_t *)config;
}

static file_path respell(const char *name, const char *from, const char *to) {
    return path_format("%s%s", to, name + strlen(from));
}

file_path wrapper_name_in_memory(const char *name) {
    for (size_t i = 0; i < COUNT(spellings); i++)
        if (text_starts(name, spellings[i].in_files))
            return respell(name, spellings[i].in_files, spellings[i].in_memory);
    return path_format("%s", name);
}

file_path wrapper_name_on_disk(const model_wrapper *wrapper, const char *name) {
    for (size_t i = 0; i < COUNT(spellings) && wrapper && wrapper->has_older_names; i++)
        if (text_starts(name, spellings[i].in_memory))
            return respell(name, spellings[i].in_memory, spellings[i].in_files);
    return path_format("%s", name);
}

const stored_tensor *wrapper_find_tensor(const tensor_store *files, const char *name) {
    const char *outer = text_starts(name, ADAPTER_PREFIX) ? ADAPTER_PREFIX : "", *rest = name + strlen(outer);
    const stored_tensor *found = tensor_store_find(files, name);
    for (size_t i = 0; i < COUNT(spellings) && !found; i++)
        if (text_starts(rest, spellings[i].in_memory))
            found = tensor_store_find(
                files,
                path_format("%s%s", outer, respell(rest, spellings[i].in_memory, spellings[i].in_files).text).text);
    return found;
}

bool wrapper_is_tower(const char *name) {
    const file_path own = wrapper_name_in_memory(path_format("%s.", name).text);
    return !text_starts(own.text, WRAPPED_PREFIX) && !text_starts(own.text, "lm_head.") &&
           !text_starts(own.text, "score.");
}

bool wrapper_adapts_tower(const char *name) {
    return text_starts(name, ADAPTER_PREFIX) && wrapper_is_tower(name + strlen(ADAPTER_PREFIX));
}
