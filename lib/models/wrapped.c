#include "models/wrapped.h"

#include "formats/published/towers.h"

static void settle_text_type(config_reader *reader, const model_wrapper *wrapper, json_t *text) {
    const char *stated = config_text(reader, text, "model_type", wrapper->text_type);
    if (wrapper->text_type_varies && !text_equal(stated, wrapper->text_type)) {
        buffer known = {0};
        for (const model_wrapper *row = wrappers; row->type; row++)
            if (text_equal(row->type, wrapper->type))
                buffer_print(&known, "%s%s", known.count ? ", " : "", row->text_type);
        config_refuse(reader, "text_config", "has the model_type \"%s\", which is not supported in a %s; these are: %s",
                      stated, wrapper->type, known.items);
        free(known.items);
    }
    json_object_set_new(text, "model_type", json_string(wrapper->text_type));
}

static bool files_lack_head(const char *config_path) {
    tensor_store *files;
    if (!tensor_store_open(path_folder(config_path).text, &files, &(error){0}))
        return false;
    const bool lack = !wrapper_find_tensor(files, "lm_head.weight");
    tensor_store_free(files);
    return lack;
}

/* transformers 5 reads the key outside text_config, but does not tie a head that the files have apart. Mistral's older
 * checkpoints rely on that: they leave the key out, and transformers 4 read the language model's, which is false. */
static bool is_tied(config_reader *reader, const model_wrapper *wrapper, const json_t *outer, const json_t *text) {
    static const char key[] = "tie_word_embeddings";
    if (json_object_get(outer, key) || !wrapper->tied)
        return config_flag(reader, outer, key, false);
    return config_flag(reader, text, key, !wrapper->text_type_varies) || files_lack_head(reader->path);
}

void wrapped_read(config_reader *reader, model_architecture *architecture) {
    json_t *outer = architecture->json, *text = config_get(outer, "text_config");
    const model_wrapper *wrapper = wrapper_of(outer);
    if (wrapper && !json_is_object(text))
        config_refuse(reader, "text_config", "must be an object that describes the %s's language model", wrapper->type);
    if (!wrapper || !json_is_object(text))
        return;
    architecture->wrapper = wrapper;
    architecture->outer_json = outer;
    architecture->json = json_incref(text);
    settle_text_type(reader, wrapper, text);
    if (wrapper->ignored_key && config_get(text, wrapper->ignored_key))
        config_refuse(reader, wrapper->ignored_key, "is heeded by a %s alone but not within a %s; set it to null",
                      wrapper->text_type, wrapper->type);
    json_object_set_new(text, "tie_word_embeddings", json_boolean(is_tied(reader, wrapper, outer, text)));
    json_object_set(outer, "tie_word_embeddings", json_object_get(text, "tie_word_embeddings"));
    /* Generation prefers the outer ids. The padding is the language model's own, since its embedding heeds that. */
    json_object_set(text, "bos_token_id", config_get(outer, "bos_token_id"));
    json_object_set(text, "eos_token_id", config_get(outer, "eos_token_id"));
    json_object_del(text, "dtype"); /* an export names its own, outside */
    json_object_del(text, "torch_dtype");
}

void wrapped_unwrap(model_architecture *architecture) {
    json_decref(architecture->outer_json);
    architecture->outer_json = NULL;
    architecture->wrapper = NULL;
    json_object_set_new(architecture->json, "architectures", json_build("[s]", architecture->family->architecture));
}

file_path wrapped_name(const model_architecture *architecture, const char *name) {
    static const char own[] = "model.";
    return architecture->wrapper && text_starts(name, own) && !text_starts(name, WRAPPED_PREFIX)
               ? path_format(WRAPPED_PREFIX "%s", name + strlen(own))
               : path_format("%s", name);
}

static bool find_towers(const char *folder, adapter_settings *adapter, error *err) {
    tensor_store *files;
    if (!tensor_store_open_adapter(folder, &files, err))
        return false;
    tower_list towers = towers_find(files, true, DTYPE_F32);
    adapter->has_towers = towers.tensors.count > 0;
    towers_free(&towers);
    tensor_store_free(files);
    return true;
}

bool wrapped_fit_adapter(const model_architecture *architecture, const char *folder, adapter_settings *adapter,
                         error *err) {
    if (!architecture->wrapper || adapter->kind != ADAPTER_LORA)
        return true;
    text_list own = {0};
    bool is_respelt = false;
    EACH (target, &adapter->targets) {
        if (wrapper_is_tower(*target))
            continue;
        PUSH(&own, text_copy(wrapper_name_in_memory(*target).text));
        is_respelt |= !text_equal(*target, own.items[own.count - 1]);
    }
    text_list_free(&adapter->targets);
    adapter->targets = own;
    if (!own.count)
        return fail(err, ERR_INPUT, "the adapter has LoRA only for the towers, and none for the language model");
    return find_towers(folder, adapter, err) &&
           (!adapter->has_towers || !is_respelt ||
            fail(err, ERR_INPUT,
                 "the adapter has tensors for the towers under older names than the model's, which could not be "
                 "passed on; remove those tensors, or rename all to today's names"));
}
