/* The files that go with a tokenizer.json: what they say of the end-of-text token, and which a model folder needs. */
#include "base/file.h"
#include "formats/model_file.h"
#include "text/pipeline.h"

static const char *const companion_names[] = {TOKENIZER_COMPANIONS};

typedef struct {
    buffer text;
    json_t *root; /* NULL when there is no such file */
} companion;

file_path companion_path(const tokenizer *self, const char *name) {
    return path_join(self->folder, name);
}

/* Every number is read as a real, because transformers writes a model_max_length of 31 digits. */
static bool companion_read(const tokenizer *self, const char *name, companion *file, error *err) {
    if (!self->path)
        return true;
    file_path path = companion_path(self, name);
    if (!path_exists(path.text))
        return true;
    if (!file_check_regular(path.text, err) || !file_read_text(path.text, &file->text, err))
        return false;
    json_error_t problem;
    file->root = json_loadb(file->text.items, file->text.count, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &problem);
    if (!file->root)
        return fail(err, ERR_INPUT, "%s:%d: invalid JSON: %s", path.text, problem.line, problem.text);
    return json_is_object(file->root) || fail(err, ERR_INPUT, "%s:1: expected a JSON object", path.text);
}

static void companion_free(companion *file) {
    free(file->text.items);
    json_decref(file->root);
}

text_span token_name(const tokenizer *self, int32_t id) {
    text_span content = added_content(&self->added, id);
    return content.text ? content : vocabulary_text(&self->model.vocabulary, id);
}

static int32_t named_end_id(const tokenizer *self, const json_t *settings) {
    const json_t *token = json_object_get(settings, "eos_token");
    text_span name = part_span(json_is_object(token) ? json_object_get(token, "content") : token);
    if (!name.text)
        return -1;
    int32_t id = added_id(&self->added, name);
    return id >= 0 ? id : vocabulary_id(&self->model.vocabulary, name);
}

static int32_t numbered_id(const tokenizer *self, const json_t *value) {
    if (json_is_array(value))
        value = json_array_get(value, 0);
    double id = json_is_number(value) ? json_number_value(value) : -1;
    return id >= 0 && id < self->size && token_name(self, (int32_t)id).text ? (int32_t)id : -1;
}

static int32_t numbered_end_id(const tokenizer *self, const json_t *settings) {
    return numbered_id(self, json_object_get(settings, "eos_token_id"));
}

static int32_t customary_end_id(const tokenizer *self) {
    static const char *const names[] = {"<|endoftext|>", "</s>", "<|end_of_text|>"};
    int32_t id = self->path ? -1 : BUILTIN_END_ID;
    for (size_t i = 0; i < COUNT(names) && id < 0; i++)
        id = added_id(&self->added, (text_span){names[i], strlen(names[i])});
    return id;
}

/* Looks into one more file, unless the id is known. */
static bool seek_end_id(tokenizer *self, const char *name, int32_t (*find)(const tokenizer *, const json_t *),
                        error *err) {
    if (self->end_id >= 0)
        return true;
    companion file = {0};
    bool ok = companion_read(self, name, &file, err);
    self->end_id = find(self, file.root);
    companion_free(&file);
    return ok;
}

static void name_token(const tokenizer *self, json_t *settings, const char *key, int32_t id) {
    text_span name = token_name(self, id);
    if (name.text)
        json_object_set_new(settings, key, json_stringn(name.text, name.size));
}

/* What a template gets as bos_token when no file names one. GPT-2 puts nothing before a text, and only its config.json
 * tells that the end-of-text token serves. */
static int32_t unnamed_begin_id(const tokenizer *self) {
    if (self->begin_id >= 0 || !added_content(&self->added, self->end_id).text)
        return self->begin_id;
    companion model = {0};
    bool is_shared = companion_read(self, "config.json", &model, &(error){0}) &&
                     numbered_id(self, json_object_get(model.root, "bos_token_id")) == self->end_id;
    companion_free(&model);
    return is_shared ? self->end_id : -1;
}

/* The settings that `config`, possibly NULL, lacks. Without a tokenizer_class, transformers picks one by the model's
 * type, and that one puts its own pipeline in the place of the file's. */
static json_t *missing_settings(const tokenizer *self, const json_t *config, bool end_is_named) {
    json_t *settings = json_object();
    if (!json_get_text(config, "tokenizer_class")) {
        json_object_set_new(settings, "tokenizer_class", json_string("PreTrainedTokenizerFast"));
        if (part_is_null(json_object_get(config, "bos_token")))
            name_token(self, settings, "bos_token", unnamed_begin_id(self));
        /* transformers makes an added token of each one named here, and this keeps it from being matched. */
        if (!self->added.tokens.count)
            json_object_set_new(settings, "split_special_tokens", json_true());
    }
    if (!end_is_named)
        name_token(self, settings, "eos_token", self->end_id);
    return settings;
}

/* Splices text, which keeps the file's own numbers as they are written. Of two equal keys the later counts. */
static char *amended_config(const companion *config, const json_t *settings) {
    buffer text = {0}, addition = {0};
    json_append(&addition, settings, 2);
    if (config->text.items && json_object_size(config->root)) {
        const char *brace = strrchr(config->text.items, '}');
        buffer_append(&text, config->text.items, (size_t)(brace - config->text.items));
        addition.items[0] = ',';
    }
    buffer_print(&text, "%s\n", addition.items);
    free(addition.items);
    return text.items;
}

static bool settle_end_and_config(tokenizer *self, const companion *config, error *err) {
    self->end_id = named_end_id(self, config->root);
    if (!seek_end_id(self, "special_tokens_map.json", named_end_id, err))
        return false;
    bool end_is_named = self->end_id >= 0;
    if (!seek_end_id(self, "config.json", numbered_end_id, err))
        return false;
    if (self->end_id < 0)
        self->end_id = customary_end_id(self);
    json_t *settings = missing_settings(self, config->root, end_is_named);
    if (json_object_size(settings))
        self->config = amended_config(config, settings);
    json_decref(settings);
    return true;
}

bool companions_read(tokenizer *self, error *err) {
    for (size_t i = 0; self->folder && i < COUNT(companion_names); i++)
        if (!model_file_check(self->folder, companion_names[i], err))
            return false;
    companion config = {0};
    bool ok = companion_read(self, "tokenizer_config.json", &config, err) && settle_end_and_config(self, &config, err);
    companion_free(&config);
    return ok;
}

bool companions_settings(const tokenizer *self, const char *name, json_t **out, error *err) {
    companion file = {0};
    bool is_amended = self->config && text_equal(name, "tokenizer_config.json");
    bool ok = is_amended || companion_read(self, name, &file, err);
    *out =
        is_amended ? json_loads(self->config, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL) : json_incref(file.root);
    companion_free(&file);
    return ok;
}

static void list_file(json_t *files, const char *name, const char *way, const char *value) {
    json_object_set_new(files, name, json_build("{so}", way, json_text(value)));
}

json_t *tokenizer_files(const tokenizer *self) {
    json_t *files = json_object();
    if (self->path) {
        list_file(files, "tokenizer.json", "path", self->path);
        for (size_t i = 0; i < COUNT(companion_names); i++) {
            file_path path = companion_path(self, companion_names[i]);
            if (path_exists(path.text))
                list_file(files, companion_names[i], "path", path.text);
        }
    } else {
        list_file(files, "tokenizer.json", "text", builtin_tokenizer_text().text);
        if (self->folder && path_exists(companion_path(self, "chat_template.jinja").text))
            list_file(files, "chat_template.jinja", "path", companion_path(self, "chat_template.jinja").text);
    }
    if (self->config)
        list_file(files, "tokenizer_config.json", "text", self->config);
    return files;
}
