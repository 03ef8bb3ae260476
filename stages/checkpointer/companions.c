#include "companions.h"

#include "base/hash.h"
#include "formats/model_file.h"
#include "formats/published/wrapper.h"
#include "formats/run/checkpoint.h"

static void add_json(companion_list *out, const char *name, json_t *value) {
    companion file = {.name = text_copy(name)};
    json_append(&file.content, value, 2);
    buffer_append(&file.content, "\n", 1);
    json_decref(value);
    PUSH(out, file);
}

static bool check_name(const char *fact, const char *name, error *err) {
    return !strchr(name, '/') || hub_is_template_file(name) ||
           fail(err, ERR_INPUT, "%s names the file %s, which would lie outside the model's folder", fact, name);
}

static bool add_file(companion_list *out, const char *name, const json_t *source, error *err) {
    if (!check_name("the loader's fact `tokenizer`", name, err))
        return false;
    PUSH(out, (companion){.name = text_copy(name)});
    return model_file_content(source, &out->items[out->count - 1].content, err);
}

static json_t *token_id(const json_t *tokenizer, const char *key) {
    int64_t id = json_get_integer(tokenizer, key, -1);
    return id < 0 ? json_null() : json_integer(id);
}

static bool lists_id(const json_t *ids, const json_t *id) {
    size_t index;
    const json_t *each;
    json_array_foreach (ids, index, each)
        if (json_equal(each, id))
            return true;
    return json_equal(ids, id);
}

/* The model learns to stop with the end-of-text id of the tokenizer that it was trained with, so its settings must
 * list that. */
static void adopt_token_ids(json_t *settings, const json_t *tokenizer) {
    json_t *end = token_id(tokenizer, "end_id");
    if (!json_is_null(end) && !lists_id(json_object_get(settings, "eos_token_id"), end)) {
        json_object_set(settings, "eos_token_id", end);
        json_object_set_new(settings, "bos_token_id", token_id(tokenizer, "begin_id"));
    }
    json_decref(end);
}

static void add_stop_id(json_t *settings, json_t *id) {
    json_t *listed = json_object_get(settings, "eos_token_id");
    if (lists_id(listed, id))
        return;
    json_t *ids =
        json_is_array(listed) ? json_copy(listed) : json_build("[O*]", json_is_integer(listed) ? listed : NULL);
    json_array_append(ids, id);
    json_object_set_new(settings, "eos_token_id", ids);
}

/* The model's stop ids mean nothing in another tokenizer. A chat's turn may end with another token than a text does. */
static void settle_stop_ids(json_t *settings, const json_t *tokenizer) {
    json_t *id = json_object_get(tokenizer, "end_id");
    const json_t *listed = json_object_get(settings, "eos_token_id");
    if (json_get_flag(tokenizer, "is_own") && json_get_integer(tokenizer, "end_id", -1) >= 0 && listed &&
        !json_is_null(listed))
        add_stop_id(settings, id);
    else
        adopt_token_ids(settings, tokenizer);
    size_t index;
    json_array_foreach (json_object_get(tokenizer, "stop_ids"), index, id)
        add_stop_id(settings, id);
}

static bool add_generation_settings(companion_list *out, const json_t *model, const json_t *config,
                                    const json_t *tokenizer, error *err) {
    /* Without the file, transformers takes these from the config. */
    static const char *const inherited[] = {"bos_token_id",
                                            "eos_token_id",
                                            "pad_token_id",
                                            "do_sample",
                                            "temperature",
                                            "top_k",
                                            "top_p",
                                            "min_p",
                                            "typical_p",
                                            "repetition_penalty",
                                            "no_repeat_ngram_size",
                                            "num_beams",
                                            "bad_words_ids",
                                            "suppress_tokens",
                                            "begin_suppress_tokens",
                                            "min_length",
                                            "max_length",
                                            "min_new_tokens",
                                            "max_new_tokens"};
    const char *own = json_get_text(model, "generation_folder"), *folder = own ? own : json_get_text(model, "folder");
    file_path path = path_join(folder, "generation_config.json");
    json_t *settings;
    if (!path_exists(path.text)) {
        settings = json_object();
        for (size_t i = 0; i < COUNT(inherited); i++)
            json_object_set(settings, inherited[i], json_object_get(config, inherited[i]));
    } else if (!model_file_check(folder, path_name(path.text), err) || !json_read_file(path.text, &settings, err)) {
        return false;
    }
    settle_stop_ids(settings, tokenizer);
    add_json(out, "generation_config.json", settings);
    return true;
}

bool companions_gather(const json_t *model, const json_t *export, const json_t *tokenizer, companion_list *out,
                       error *err) {
    json_t *config, *source;
    const char *name;
    if (!json_take(model, err, "the trainer's fact `model`", "{so ss}", "config", &config, "folder", &name) ||
        !(json_get_flag(model, "images") || json_get_flag(model, "encoder") ||
          add_generation_settings(out, model, config, tokenizer, err)))
        return false;
    config = export ? json_object_get(export, "config") : config;
    if (json_is_object(config)) { /* an adapter has none, or transformers would take it for a whole model */
        config = json_deep_copy(config);
        json_t *text_config = wrapper_text_config(config);
        adopt_token_ids(text_config, tokenizer);
        if (config != text_config && json_object_get(config, "eos_token_id"))
            adopt_token_ids(config, tokenizer);
        json_object_set(text_config, "pad_token_id", json_object_get(tokenizer, "pad_id"));
        json_object_update_new(config, json_build("{ss ss}", "dtype", "float32", "torch_dtype", "float32"));
        add_json(out, "config.json", config);
    }
    json_object_foreach (json_object_get(export, "files"), name, source) {
        if (!check_name("the trainer's fact `export`", name, err))
            return false;
        add_json(out, name, json_incref(source));
    }
    json_object_foreach (json_object_get(tokenizer, "files"), name, source)
        if (!add_file(out, name, source, err))
            return false;
    return true;
}

bool companions_write(const companion_list *companions, const char *folder, json_t *files, error *err) {
    EACH (file, companions) {
        const buffer *content = &file->content;
        if (!model_file_write(folder, file->name, content, err))
            return false;
        json_object_set_new(
            files, file->name,
            checkpoint_file_entry((int64_t)content->count, hash_bytes(0, content->items, content->count)));
    }
    return true;
}
