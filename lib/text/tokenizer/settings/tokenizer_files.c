/* The files that make AutoTokenizer give a tokenizer's ids. */
#include "formats/model_file.h"
#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/token_marks.h"

text_list tokenizer_file_names(const tokenizer *self) {
    static const char *const usual[] = {TOKENIZER_COMPANIONS};
    text_list names = {0};
    if (!self->folder)
        return names;
    for (size_t i = 0; i < COUNT(usual); i++)
        if (path_exists(companion_path(self, usual[i]).text))
            PUSH(&names, text_copy(usual[i]));
    model_file_list_templates(companion_folder(self, CHAT_TEMPLATES_FOLDER), &names);
    return names;
}

static json_t *added_tokens_decoder(const tokenizer *self) {
    json_t *decoder = json_object();
    EACH (token, &self->added.tokens) {
        const text_slice content = added_content(&self->added, token->id);
        json_object_set_new(decoder, path_format("%" PRId32, token->id).text,
                            json_build("{ss% sb sb sb sb sb}", "content", content.text, content.size, "lstrip",
                                       token->lstrip, "normalized", token->normalized, "rstrip", token->rstrip,
                                       "single_word", token->single_word, "special", token->special));
    }
    return decoder;
}

static bool prefixes_bytes(const tokenizer *self) {
    for (size_t i = 0; self->pretokenizer.byte_level && i < self->pretokenizer.count; i++)
        if (self->pretokenizer.steps[i].kind == STEP_MARK)
            return true;
    return false;
}

/* Makes the inputs include token_type_ids just if the model was given types. Where no file lists the inputs,
 * transformers 4 would give the types under the generic class, which most models refuse, and 5 would not. */
static void settle_inputs(bool has_types, json_t *config) {
    json_t *inputs = json_object_get(config, "model_input_names");
    if (!json_is_array(inputs))
        json_object_set_new(config, "model_input_names",
                            json_build("[ss*s]", "input_ids", has_types ? "token_type_ids" : NULL, "attention_mask"));
    for (size_t i = json_array_size(inputs); !has_types && i-- > 0;)
        if (text_equal(json_string_value(json_array_get(inputs, i)), "token_type_ids"))
            json_array_remove(inputs, i);
}

/* A class that builds another pipeline than ours gives way to the generic one. */
static void settle_class(const tokenizer *self, const tokenizer_use *use, json_t *config) {
    if (self->rebuilder && !json_get_text(config, "tokenizer_class"))
        json_object_set_new(config, "tokenizer_class", json_string(self->rebuilder->name));
    const char *named = json_get_text(config, "tokenizer_class");
    const tokenizer_class *class = tokenizer_class_for(named, NULL);
    const bool is_replaced = !tokenizer_class_is_generic(named) && !tokenizer_class_fits(class, self);
    if (is_replaced)
        json_object_set_new(config, "tokenizer_class", json_string(GENERIC_TOKENIZER_CLASS));
    if (is_replaced || use->takes_types != self->gives_types)
        settle_inputs(use->takes_types && self->gives_types, config);
    if (json_get_flag(config, "add_prefix_space") != prefixes_bytes(self) && self->pretokenizer.byte_level)
        json_object_set_new(config, "add_prefix_space", json_boolean(prefixes_bytes(self)));
    class = tokenizer_class_for(json_get_text(config, "tokenizer_class"), use->model_type);
    for (size_t i = 0; class && class->assumed[i].key; i++)
        json_object_update_missing_new(config, json_build("{sn}", class->assumed[i].key));
    /* The model's type imposes this class. In this file the key runs no code: it holds the class to tokenizer.json. */
    if (class && !tokenizer_class_fits(class, self))
        json_object_set_new(config, "trust_remote_code", json_true());
}

bool tokenizer_states_types(const tokenizer *self) {
    return self->gives_types && (self->rebuilder || json_object_get(self->settings, "model_input_names"));
}

bool tokenizer_can_pad_with(const tokenizer *self, int32_t id) {
    return token_name(self, id).text &&
           (added_content(&self->added, id).text || self->added.splits_special || !added_has_special(&self->added));
}

/* transformers reads a classifier at the last token that is not the config's padding, and counts positions from the
 * start of the padded row. Without a token to pad with, it refuses a batch. */
static void settle_classifier(const tokenizer *self, const tokenizer_use *use, json_t *config) {
    const text_slice pad = token_name(self, tokenizer_can_pad_with(self, use->pad_id) ? use->pad_id : -1);
    if (!pad.text || companion_named_id(self, config, "pad_token") != use->pad_id)
        json_object_set_new(config, "pad_token", pad.text ? json_stringn(pad.text, pad.size) : json_null());
    json_object_set_new(config, "padding_side", json_string("right"));
    json_object_set_new(config, "truncation_side", json_string(token_cut_of(self).keeps_end ? "left" : "right"));
    json_object_set_new(config, "model_max_length", json_integer(use->classified_tokens));
}

/* transformers makes an added token of each one that is named, which would change the ids of its text. It is kept from
 * being matched, or else is not named. */
static void keep_unmatched(const tokenizer *self, json_t *config) {
    static const char *const keys[] = {"bos_token", "eos_token", "pad_token"};
    for (size_t i = 0; i < COUNT(keys) && !self->added.splits_special; i++) {
        const int32_t id = companion_named_id(self, config, keys[i]);
        if (id < 0 || added_content(&self->added, id).text)
            continue;
        if (added_has_special(&self->added))
            json_object_set_new(config, keys[i], json_null());
        else
            json_object_set_new(config, "split_special_tokens", json_true());
    }
}

/* NULL if the file that was read serves as it is. */
static json_t *exported_config(const tokenizer *self, const tokenizer_use *use) {
    json_t *config = json_deep_copy(self->settings);
    json_object_del(config, "auto_map"); /* no code is exported */
    json_object_del(config, "fix_mistral_regex");
    settle_class(self, use, config);
    if (use->classified_tokens)
        settle_classifier(self, use, config);
    keep_unmatched(self, config);
    const json_t *listed = json_object_get(config, "added_tokens_decoder");
    if (!self->has_implied_settings && json_equal(config, self->settings) &&
        (!listed || json_object_size(listed) == self->added.tokens.count)) {
        json_decref(config);
        return NULL;
    }
    /* With this key, transformers reads none of the older files. */
    json_object_set_new(config, "added_tokens_decoder", added_tokens_decoder(self));
    if (json_is_real(json_object_get(config, "model_max_length"))) /* the 31 digits that stand for no limit */
        json_object_del(config, "model_max_length");
    /* transformers 4 knows the list by this name alone, and 5 by both. */
    json_object_set(config, "additional_special_tokens", json_object_get(config, "extra_special_tokens"));
    json_object_del(config, "extra_special_tokens");
    /* A processor asks for tokens such as image_token by name, and only this key names them in both versions. */
    json_object_set(config, "extra_special_tokens", json_object_get(config, "model_specific_special_tokens"));
    json_object_del(config, "model_specific_special_tokens");
    return config;
}

/* A post_processor that puts nothing after a text. */
static json_t *opening_processor(const tokenizer *self) {
    json_t *single = json_build("[{s{ss si}}]", "Sequence", "id", "A", "type_id", 0), *specials = json_object();
    const text_slice name = token_name(self, self->begin_id);
    if (name.text) {
        json_array_insert_new(single, 0, json_build("{s{ss si}}", "SpecialToken", "id", "bos", "type_id", 0));
        json_object_set_new(
            specials, "bos",
            json_build("{ss s[i] s[s%]}", "id", "bos", "ids", self->begin_id, "tokens", name.text, name.size));
    }
    json_t *pair = json_deep_copy(single);
    json_array_append_new(pair, json_build("{s{ss si}}", "Sequence", "id", "B", "type_id", 1));
    return json_build("{ss so so so}", "type", "TemplateProcessing", "single", single, "pair", pair, "special_tokens",
                      specials);
}

static void list_file(json_t *files, const char *name, const char *way, const char *value) {
    json_object_set_new(files, name, json_build("{so}", way, json_text(value)));
}

json_t *tokenizer_files(const tokenizer *self, const tokenizer_use *use) {
    json_t *files = json_object(), *config = exported_config(self, use);
    list_file(files, "tokenizer.json", self->path ? "path" : "text",
              self->path ? self->path : builtin_tokenizer_text().text);
    json_t *changes = json_deep_copy(self->amendments);
    if (use->drops_closing)
        json_object_set_new(changes, "post_processor", opening_processor(self));
    if (json_object_size(changes))
        json_object_set(json_object_get(files, "tokenizer.json"), "changes", changes);
    json_decref(changes);
    text_list names = tokenizer_file_names(self);
    EACH (name, &names)
        list_file(files, *name, "path", companion_path(self, *name).text);
    text_list_free(&names);
    if (config) {
        buffer text = {0};
        json_append(&text, config, 2);
        buffer_append(&text, "\n", 1);
        list_file(files, "tokenizer_config.json", "text", text.items);
        free(text.items);
        json_decref(config);
    }
    return files;
}

bool tokenizer_write(const tokenizer *self, const char *model_type, bool takes_types, const char *folder, error *err) {
    json_t *files = tokenizer_files(self, &(tokenizer_use){.model_type = model_type, .takes_types = takes_types});
    json_t *source;
    const char *name;
    bool ok = true;
    json_object_foreach (files, name, source) {
        buffer content = {0};
        ok = ok && model_file_content(source, &content, err) && model_file_write(folder, name, &content, err);
        free(content.items);
    }
    json_decref(files);
    return ok;
}
