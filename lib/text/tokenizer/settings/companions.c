/* Reads the files that go with a tokenizer.json into one object of settings, as transformers does, and finds the
 * end-of-text token. */
#include <math.h>

#include "formats/model_file.h"
#include "formats/vocab_file.h"
#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/settings/encoder_classes.h"

static bool has_file(const char *folder, const char *name) {
    return folder && path_exists(path_join(folder, name).text);
}

const char *companion_folder(const tokenizer *self, const char *name) {
    const bool is_template = text_equal(name, "chat_template.jinja") || text_starts(name, CHAT_TEMPLATES_FOLDER);
    const bool is_brought = has_file(self->adapter_folder, "tokenizer_config.json") ||
                            (is_template && has_file(self->adapter_folder, "chat_template.jinja"));
    return is_brought && !text_equal(name, "config.json") ? self->adapter_folder : self->folder;
}

file_path companion_path(const tokenizer *self, const char *name) {
    return path_join(companion_folder(self, name), name);
}

static json_t *with_integers(json_t *value) {
    const char *key;
    size_t index;
    json_t *item;
    json_object_foreach (value, key, item)
        json_object_set_new(value, key, with_integers(item));
    json_array_foreach (value, index, item)
        json_array_set_new(value, index, with_integers(item));
    const double number = json_real_value(value);
    return json_is_real(value) && fabs(number) < 0x1p53 && number == floor(number) ? json_integer((json_int_t)number)
                                                                                   : json_incref(value);
}

/* Numbers are parsed as reals, because transformers writes a model_max_length of 31 digits. */
bool companion_read(const tokenizer *self, const char *name, json_t **out, error *err) {
    *out = NULL;
    if (!self->folder || !has_file(companion_folder(self, name), name))
        return true;
    const file_path path = companion_path(self, name);
    buffer text = {0};
    json_error_t problem;
    const bool is_read = file_check_regular(path.text, err) && file_read_text(path.text, &text, err);
    json_t *root =
        is_read ? json_loadb(text.items, text.count, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &problem) : NULL;
    free(text.items);
    if (!root)
        return is_read && fail(err, ERR_INPUT, "%s:%d: invalid JSON: %s", path.text, problem.line, problem.text);
    *out = json_is_object(root) ? with_integers(root) : NULL;
    json_decref(root);
    return *out || fail(err, ERR_INPUT, "%s:1: expected a JSON object", path.text);
}

json_t *companion_token_text(const json_t *token) {
    json_t *content = json_is_object(token) ? json_object_get(token, "content") : (json_t *)token;
    return json_is_string(content) ? content : NULL;
}

/* A token that is written as an object is special in this file, whatever it says. */
static json_t *special_token(json_t *token) {
    if (json_is_object(token))
        json_object_update_new(token, json_build("{ss sb}", "__type", "AddedToken", "special", true));
    return token;
}

static void take_special_tokens_map(json_t *settings, json_t *map) {
    const char *key;
    size_t index;
    json_t *value, *token;
    json_object_foreach (map, key, value) {
        json_t *listed = json_object_get(settings, key);
        const bool is_extra = text_equal(key, "extra_special_tokens");
        json_array_foreach (value, index, token)
            special_token(token);
        if (is_extra && json_is_array(listed) && json_is_array(value))
            json_array_extend(listed, value);
        else
            json_object_set(settings, key, is_extra ? value : special_token(value));
    }
}

/* Tokens with names of their own may stand in an object, which leaves the list of extra ones free. */
static void take_named_tokens(json_t *settings) {
    json_t *named = json_object_get(settings, "extra_special_tokens");
    if (json_object_size(named))
        json_object_set(settings, "model_specific_special_tokens", named);
    if (json_is_object(named))
        json_object_del(settings, "extra_special_tokens");
}

static void take_older_spelling(json_t *settings) {
    take_named_tokens(settings);
    if (!json_object_get(settings, "extra_special_tokens"))
        json_object_set(settings, "extra_special_tokens", json_object_get(settings, "additional_special_tokens"));
    json_object_del(settings, "additional_special_tokens");
}

/* transformers reads the other files only in a folder from before added_tokens_decoder. */
static bool take_older_files(tokenizer *self, json_t **added, error *err) {
    json_t *map;
    if (json_object_get(self->settings, "added_tokens_decoder"))
        return true;
    if (!companion_read(self, "special_tokens_map.json", &map, err))
        return false;
    take_special_tokens_map(self->settings, map);
    take_older_spelling(self->settings);
    json_decref(map);
    return companion_read(self, "added_tokens.json", added, err);
}

/* transformers mends the pattern of a large vocabulary, unless config.json shows that it needs no mending. */
static bool mends_mistral_pattern(const tokenizer *self, const json_t *model, const json_t *root) {
    const char *version = json_get_text(model, "transformers_version"), *type = json_get_text(model, "model_type");
    const json_t *first = json_array_get(json_object_get(json_object_get(root, "pre_tokenizer"), "pretokenizers"), 0);
    const char *pattern = json_get_text(json_object_get(first, "pattern"), "Regex");
    const bool is_mistral =
        text_equal(type, "mistral") || text_equal(type, "mistral3") || text_equal(type, "ministral");
    return json_get_flag(self->settings, "fix_mistral_regex") && model &&
           json_object_size(json_object_get(json_object_get(root, "model"), "vocab")) > 100000 &&
           (!version || (strtol(version, NULL, 10) < 5 && is_mistral)) && !(pattern && strstr(pattern, "\\p{Lu}"));
}

static bool check_settings(const tokenizer *self, const json_t *model, const json_t *root, error *err) {
    static const char *const unbuilt[] = {"fast_tokenizer_files", "init_inputs",
                                          "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"};
    const char *refused = mends_mistral_pattern(self, model, root) ? "fix_mistral_regex" : NULL;
    for (size_t i = 0; i < COUNT(unbuilt); i++)
        if (json_get_flag(self->settings, unbuilt[i]) || json_array_size(json_object_get(self->settings, unbuilt[i])))
            refused = unbuilt[i];
    return !refused || fail(err, ERR_INPUT, "%s is not supported", refused);
}

static bool check_files(const tokenizer *self, error *err) {
    text_list names = tokenizer_file_names(self);
    bool ok = true;
    EACH (name, &names)
        ok = ok && model_file_check(companion_folder(self, *name), *name, err);
    text_list_free(&names);
    return ok;
}

/* Where no file names a class, an export is free to name the inputs, so the types count. */
static bool gives_types(const tokenizer *self, const char *named, const tokenizer_class *class) {
    const json_t *inputs = json_object_get(self->settings, "model_input_names"), *input;
    size_t index;
    json_array_foreach (inputs, index, input)
        if (text_equal(json_string_value(input), "token_type_ids"))
            return true;
    if (json_is_array(inputs))
        return false;
    return named || self->rebuilder ? tokenizer_class_gives_types(class, named) : !class || class->pipeline;
}

/* Other classes have a vocab.txt too, and split a text in ways of their own. */
static bool check_vocab_file(const tokenizer *self, const char *named, const tokenizer_class *class, error *err) {
    if (self->rebuilder || !self->path || !vocab_file_is(self->path))
        return true;
    if (class && class->pipeline == &bert_pipeline)
        return fail(err, ERR_INPUT, "%s lacks [CLS] or [SEP], and the settings name no others", self->path);
    return fail(err, ERR_INPUT,
                "%s is read only for BertTokenizer, not for %.60s; this tokenizer needs a tokenizer.json", self->path,
                named ? named : "its model's class");
}

static void add_special_token(json_t *settings, const char *token) {
    if (!json_is_array(json_object_get(settings, "extra_special_tokens")))
        json_object_set_new(settings, "extra_special_tokens", json_array());
    json_t *listed = json_object_get(settings, "extra_special_tokens");
    for (size_t i = 0; i < json_array_size(listed); i++)
        if (text_equal(json_string_value(companion_token_text(json_array_get(listed, i))), token))
            return;
    json_array_append_new(listed, json_string(token));
}

/* The id only puts it after all others. */
static void add_plain_token(json_t *settings, const char *token, int64_t place) {
    json_object_update_missing_new(settings, json_build("{s{}}", "added_tokens_decoder"));
    json_object_set_new(json_object_get(settings, "added_tokens_decoder"),
                        path_format("%" PRId64, INT32_MAX + place).text,
                        json_build("{ss sb sb}", "content", token, "special", false, "normalized", false));
}

/* Under split_special_tokens, which an export of `bytes` has too, no special token is ever found in a text. */
static void add_extra_tokens(tokenizer *self, const text_list *extra) {
    EACH (token, extra) {
        if (self->is_bytes || json_get_flag(self->settings, "split_special_tokens"))
            add_plain_token(self->settings, *token, token - extra->items);
        else
            add_special_token(self->settings, *token);
        self->has_implied_settings = true;
    }
}

bool companions_apply(tokenizer *self, json_t *root, const text_list *extra, error *err) {
    json_t *added = NULL, *model;
    if (!check_files(self, err) || !companion_read(self, "tokenizer_config.json", &self->settings, err))
        return false;
    if (!self->settings)
        self->settings = json_object();
    take_older_spelling(self->settings);
    if (!take_older_files(self, &added, err))
        return false;
    add_extra_tokens(self, extra);
    companion_read(self, "config.json", &model, &(error){0}); /* whoever reads the model judges it */
    const char *named = json_get_text(self->settings, "tokenizer_class"), *type = json_get_text(model, "model_type");
    if (!named)
        named = json_get_text(model, "tokenizer_class");
    const tokenizer_class *class =
        tokenizer_class_for(named, !type && self->path && vocab_file_is(self->path) ? "bert" : type);
    const bool ok = ((check_settings(self, model, root, err) && amendments_make(self, root, class, added, err)) ||
                     wrap(err, "%s", companion_path(self, "tokenizer_config.json").text)) &&
                    check_vocab_file(self, named, class, err);
    self->gives_types = gives_types(self, named, class);
    json_decref(model);
    json_decref(added);
    return ok;
}

text_slice token_name(const tokenizer *self, int32_t id) {
    text_slice content = added_content(&self->added, id);
    return content.text ? content : vocabulary_text(&self->model.vocabulary, id);
}

int32_t companion_named_id(const tokenizer *self, const json_t *settings, const char *key) {
    text_slice name = part_slice(companion_token_text(json_object_get(settings, key)));
    if (!name.text)
        return -1;
    int32_t id = added_id(&self->added, name);
    return id >= 0 ? id : vocabulary_id(&self->model.vocabulary, name);
}

static int32_t numbered_id(const tokenizer *self, const json_t *model, const char *key) {
    const json_t *value = json_object_get(model, key);
    if (json_is_array(value))
        value = json_array_get(value, 0);
    const int64_t id = json_is_integer(value) ? json_integer_value(value) : -1;
    return id >= 0 && id < self->size && token_name(self, (int32_t)id).text ? (int32_t)id : -1;
}

static int32_t customary_end_id(const tokenizer *self) {
    static const char *const names[] = {"<|endoftext|>", "</s>", "<|end_of_text|>"};
    int32_t id = -1;
    for (size_t i = 0; i < COUNT(names) && id < 0; i++)
        id = added_id(&self->added, (text_slice){names[i], strlen(names[i])});
    return id;
}

static void name_token(tokenizer *self, const char *key, int32_t id) {
    const text_slice name = token_name(self, id);
    if (!name.text || companion_token_text(json_object_get(self->settings, key)))
        return;
    json_object_set_new(self->settings, key, json_stringn(name.text, name.size));
    self->has_implied_settings = true;
}

/* What a template gets as bos_token when no file names one. GPT-2 puts nothing before a text, and only its config.json
 * tells that the end-of-text token serves. */
static int32_t unnamed_begin_id(const tokenizer *self, const json_t *model) {
    const bool is_shared = self->begin_id < 0 && added_content(&self->added, self->end_id).text &&
                           numbered_id(self, model, "bos_token_id") == self->end_id;
    return is_shared ? self->end_id : self->begin_id;
}

bool companions_find_end(tokenizer *self, error *err) {
    json_t *map = NULL, *model = NULL;
    self->end_id = companion_named_id(self, self->settings, "eos_token");
    if (self->end_id < 0 && self->is_bytes)
        self->end_id = BUILTIN_END_ID;
    bool ok = self->end_id >= 0 || companion_read(self, "special_tokens_map.json", &map, err);
    if (self->end_id < 0)
        self->end_id = companion_named_id(self, map, "eos_token");
    ok = ok && (companion_read(self, "config.json", &model, err) || self->end_id >= 0);
    if (self->end_id < 0)
        self->end_id = numbered_id(self, model, "eos_token_id");
    if (self->end_id < 0)
        self->end_id = numbered_id(self, json_object_get(model, "text_config"), "eos_token_id");
    if (self->end_id < 0)
        self->end_id = customary_end_id(self);
    if (!json_get_text(self->settings, "tokenizer_class") && !self->rebuilder)
        name_token(self, "bos_token", unnamed_begin_id(self, model));
    name_token(self, "eos_token", self->end_id);
    json_decref(map);
    json_decref(model);
    return ok;
}

bool companions_settings(const tokenizer *self, const char *name, json_t **out, error *err) {
    if (!text_equal(name, "tokenizer_config.json"))
        return companion_read(self, name, out, err);
    *out = json_deep_copy(self->settings);
    json_object_update_missing(*out, json_object_get(*out, "model_specific_special_tokens"));
    return true;
}
