#include "text/chat/source.h"

#include "formats/model_file.h"
#include "hub/hub.h"
#include "text/tokenizer/pipeline.h"

/* Plain words, since a base model has learnt no marks for turns. An export is known to carry this template by its very
 * bytes, and they are part of the fingerprint, so changing them breaks the resume of old runs. */
static const char default_opening[] = "{{- bos_token }}\n";
static const char default_text[] =
    "{%- if tools %}\n"
    "    {{- 'Tools:\\n' + tools | map('tojson') | join('\\n') + '\\n\\n' }}\n"
    "{%- endif %}\n"
    "{%- for message in messages %}\n"
    "    {{- message.role | capitalize + ':\\n' }}\n"
    "    {%- if message.reasoning_content %}\n"
    "        {{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n' }}\n"
    "    {%- endif %}\n"
    "    {%- if message.content is string %}\n"
    "        {{- message.content }}\n"
    "    {%- elif message.role == 'tool' %}\n"
    "        {{- message.content | tojson }}\n"
    "    {%- elif message.content or message.content is number or not message.tool_calls %}\n"
    "        {{- raise_exception('the content of message ' ~ loop.index ~ ' must be a string') }}\n"
    "    {%- endif %}\n"
    "    {%- for call in message.tool_calls or [] %}\n"
    "        {{- '\\n' if message.content or not loop.first }}\n"
    "        {{- '<tool_call>' + (call.function or call) | tojson + '</tool_call>' }}\n"
    "    {%- endfor %}\n"
    "    {{- eos_token + '\\n' if message.role == 'assistant' else '\\n\\n' }}\n"
    "{%- endfor %}\n"
    "{%- if add_generation_prompt %}\n"
    "    {{- 'Assistant:\\n' }}\n"
    "{%- endif %}\n";

static void take_special_tokens(json_t *tokens, json_t *settings) {
    const char *key;
    json_t *value;
    json_object_foreach (settings, key, value) {
        json_t *content = json_is_object(value) ? json_object_get(value, "content") : value;
        if (text_ends(key, "_token") && json_is_string(content))
            json_object_set(tokens, key, content);
    }
}

static void name_special_token(json_t *names, const char *key, text_slice name) {
    if (name.text && !json_object_get(names, key))
        json_object_set_new(names, key, json_stringn(name.text, name.size));
}

/* transformers lets special_tokens_map.json win in a folder from before added_tokens_decoder. */
static bool read_special_tokens(chat_source *self, const tokenizer *tokens, json_t *config, error *err) {
    json_t *map;
    bool ok = companions_settings(tokens, "special_tokens_map.json", &map, err);
    bool is_old = !json_object_get(config, "added_tokens_decoder");
    self->special_tokens = json_object();
    take_special_tokens(self->special_tokens, config);
    take_special_tokens(self->special_tokens, is_old ? map : NULL);
    name_special_token(self->special_tokens, "bos_token", token_name(tokens, tokens->begin_id));
    name_special_token(self->special_tokens, "eos_token", token_name(tokens, tokens->end_id));
    json_decref(map);
    return ok;
}

static bool read_template_file(template_source *out, const tokenizer *tokens, const char *name, error *err) {
    file_path path = companion_path(tokens, name);
    if (!path_exists(path.text))
        return true;
    out->name = text_copy(path.text);
    buffer_append(&out->text, "", 0);
    return model_file_check(companion_folder(tokens, name), name, err) && file_read(path.text, &out->text, err);
}

static void take_template(template_source *out, const char *path, const char *label, const json_t *text) {
    free(out->name);
    out->name = text_format("%s: %s", path, label);
    out->text.count = 0;
    buffer_append(&out->text, json_string_value(text), json_string_length(text));
}

static bool read_config_templates(chat_source *self, const char *path, const json_t *entry, error *err) {
    if (json_is_string(entry))
        take_template(&self->plain, path, "chat_template", entry);
    else if (!part_is_null(entry) && !json_is_array(entry))
        return fail(err, ERR_INPUT, "%s: chat_template must be a string or a list", path);
    for (size_t i = 0; i < json_array_size(entry); i++) {
        const char *name = json_get_text(json_array_get(entry, i), "name");
        const json_t *text = json_object_get(json_array_get(entry, i), "template");
        if (!name || !json_is_string(text))
            return fail(err, ERR_INPUT, "%s: item %zu of chat_template needs a name and a template", path, i + 1);
        if (text_equal(name, "default"))
            take_template(&self->plain, path, "the chat_template `default`", text);
        if (text_equal(name, "tool_use"))
            take_template(&self->with_tools, path, "the chat_template `tool_use`", text);
    }
    return self->plain.name || !json_array_size(entry) ||
           fail(err, ERR_INPUT, "%s: chat_template has no template named default", path);
}

/* Some models with a vision tower have their template only in their processor's older file. */
static bool read_processor_template(chat_source *self, const tokenizer *tokens, error *err) {
    json_t *file;
    const bool ok = companions_settings(tokens, "chat_template.json", &file, err) &&
                    read_config_templates(self, companion_path(tokens, "chat_template.json").text,
                                          json_object_get(file, "chat_template"), err);
    json_decref(file);
    return ok;
}

static bool read_templates(chat_source *self, const tokenizer *tokens, const json_t *config, error *err) {
    if (!read_template_file(&self->plain, tokens, "chat_template.jinja", err) ||
        !read_template_file(&self->with_tools, tokens, CHAT_TEMPLATES_FOLDER "/tool_use.jinja", err))
        return false;
    if (self->with_tools.name && !self->plain.name)
        return fail(err, ERR_INPUT, "%s has no chat_template.jinja to go with it", self->with_tools.name);
    if (!self->plain.name && !read_config_templates(self, companion_path(tokens, "tokenizer_config.json").text,
                                                    json_object_get(config, "chat_template"), err))
        return false;
    if (!self->plain.name && !read_processor_template(self, tokens, err))
        return false;
    return self->plain.name ||
           hub_check_complete(companion_folder(tokens, "chat_template.jinja"), "chat_template.jinja", err);
}

static bool settle_default(chat_source *self, const tokenizer *tokens, error *err) {
    buffer text = {0};
    buffer_print(&text, "%s%s", tokens->begin_id >= 0 ? default_opening : "", default_text);
    self->is_default = !self->plain.name;
    if (self->is_default)
        self->plain = (template_source){text_copy("the default chat template"), text};
    self->has_default_text = !self->with_tools.name && text_equal(self->plain.text.items, text.items);
    if (!self->is_default)
        free(text.items);
    return !self->has_default_text || tokens->end_id >= 0 ||
           fail(err, ERR_INPUT,
                "%s has no chat template, and no end-of-text token for the default one to end a turn with; put a "
                "chat_template.jinja beside it, or name an eos_token in its tokenizer_config.json",
                tokens->path);
}

bool chat_source_read(chat_source *self, const tokenizer *tokens, error *err) {
    json_t *config;
    bool ok = companions_settings(tokens, "tokenizer_config.json", &config, err) &&
              read_special_tokens(self, tokens, config, err) &&
              (!tokens->folder || read_templates(self, tokens, config, err)) && settle_default(self, tokens, err);
    json_decref(config);
    return ok;
}

void chat_source_free(chat_source *self) {
    free(self->plain.name);
    free(self->plain.text.items);
    free(self->with_tools.name);
    free(self->with_tools.text.items);
    json_decref(self->special_tokens);
}
