/* What a tokenizer's settings change in its tokenizer.json: more added tokens, the space before a text, and the parts
 * that an encoder's class rebuilds. The changes are made to the JSON before it is read, so that an export can write the
 * pipeline that was used. */
#include "formats/vocab_file.h"
#include "text/tokenizer/pipeline.h"
#include "text/tokenizer/settings/encoder_classes.h"

static const char *const matching_flags[] = {"single_word", "lstrip", "rstrip", "normalized"};

typedef struct {
    tokenizer *owner;
    json_t *root;
    const json_t *vocabulary;
    json_t *entries;    /* the added tokens */
    json_t *by_content; /* the same */
    bool splits_special;
} amending;

static void note_change(amending *self, const char *part) {
    json_t *value = json_object_get(self->root, part);
    json_object_set(self->owner->amendments, part, value ? value : json_null());
}

static json_t *find_by_text(const json_t *object, const json_t *text) {
    return json_object_getn(object, json_string_value(text), json_string_length(text));
}

/* `token` is a text, or an object as transformers saves an AddedToken. */
static json_t *entry_for(const json_t *token, bool special) {
    json_t *entry = json_build("{si sO}", "id", 0, "content", companion_token_text(token));
    for (size_t i = 0; i < COUNT(matching_flags); i++) {
        const json_t *given = json_object_get(token, matching_flags[i]);
        const bool usual = !special && text_equal(matching_flags[i], "normalized");
        json_object_set_new(entry, matching_flags[i], json_boolean(given ? json_is_true(given) : usual));
    }
    json_object_set_new(entry, "special", json_boolean(special));
    return entry;
}

static bool match_alike(const amending *self, const json_t *a, const json_t *b) {
    bool same = !self->splits_special || json_get_flag(a, "special") == json_get_flag(b, "special");
    for (size_t i = 0; i < COUNT(matching_flags); i++)
        same &= json_get_flag(a, matching_flags[i]) == json_get_flag(b, matching_flags[i]);
    return same;
}

static void index_entry(amending *self, json_t *entry) {
    const json_t *content = json_object_get(entry, "content");
    json_object_setn(self->by_content, json_string_value(content), json_string_length(content), entry);
}

/* Takes over the entry. */
static void add_entry(amending *self, json_t *entry, bool replaces) {
    const json_t *content = json_object_get(entry, "content");
    json_t *known = find_by_text(self->by_content, content);
    /* A special token that is never matched needs no entry if the vocabulary gives it an id. */
    const bool is_idle = !json_string_length(content) || (self->splits_special && json_get_flag(entry, "special") &&
                                                          find_by_text(self->vocabulary, content));
    if (known ? replaces && !match_alike(self, known, entry) : !is_idle) {
        if (known) {
            json_object_update(known, entry);
        } else {
            json_array_append(self->entries, entry);
            index_entry(self, entry);
        }
        json_object_set(self->root, "added_tokens", self->entries);
        note_change(self, "added_tokens");
    }
    json_decref(entry);
}

/* A new list of the special tokens in the order in which transformers adds them. */
static json_t *special_tokens(json_t *settings) {
    static const char *const usual[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    json_t *tokens = json_array(), *value;
    const char *key;
    for (size_t i = 0; i < COUNT(usual); i++)
        json_array_append(tokens, json_object_get(settings, usual[i]));
    json_object_foreach (settings, key, value)
        if (text_ends(key, "_token"))
            json_array_append(tokens, value);
    json_object_foreach (json_object_get(settings, "model_specific_special_tokens"), key, value)
        json_array_append(tokens, value);
    json_array_extend(tokens, json_object_get(settings, "extra_special_tokens"));
    return tokens;
}

static bool is_among(const json_t *tokens, const json_t *content) {
    size_t index;
    const json_t *token;
    json_array_foreach (tokens, index, token)
        if (json_equal(companion_token_text(token), content))
            return true;
    return false;
}

typedef struct {
    int64_t id;
    json_t *entry;
} numbered_entry;

typedef VECTOR(numbered_entry) numbered_entries;

static int lowest_id_first(const void *a, const void *b) {
    const numbered_entry *x = a, *y = b;
    return (x->id > y->id) - (x->id < y->id);
}

static bool list_decoder(json_t *decoder, numbered_entries *out, error *err) {
    const char *key;
    json_t *token;
    if (decoder && !json_is_object(decoder))
        return fail(err, ERR_INPUT, "added_tokens_decoder must be an object");
    json_object_foreach (decoder, key, token) {
        if (!*key || key[strspn(key, "0123456789")] || !json_get_text(token, "content"))
            return fail(err, ERR_INPUT, "added_tokens_decoder must map each id to an object with a content");
        PUSH(out, (numbered_entry){strtoll(key, NULL, 10), entry_for(token, json_get_flag(token, "special"))});
    }
    return true;
}

/* Where tokenizer.json has a token of the same id, that one counts. */
static bool list_added_file(const amending *self, json_t *added, const json_t *specials, numbered_entries *out,
                            error *err) {
    const char *key;
    json_t *id, *taken = json_object(), *entry;
    size_t index;
    json_array_foreach (self->entries, index, entry)
        json_object_set(taken, figure_count(json_get_integer(entry, "id", -1)).text, entry);
    bool ok = true;
    json_object_foreach (added, key, id) {
        json_t *content = json_string(key);
        ok = ok && (json_is_integer(id) ||
                    fail(err, ERR_INPUT, "added_tokens.json beside it gives \"%.60s\" no whole number", key));
        if (ok && !json_object_get(taken, figure_count(json_integer_value(id)).text))
            PUSH(out, (numbered_entry){json_integer_value(id), entry_for(content, is_among(specials, content))});
        json_decref(content);
    }
    json_decref(taken);
    return ok;
}

/* The ids that the files state only give the order: as in transformers, a new token gets the next free id. */
static bool add_tokens(amending *self, json_t *added, error *err) {
    json_t *settings = self->owner->settings, *specials = special_tokens(settings), *token;
    numbered_entries listed = {0};
    const bool ok = list_decoder(json_object_get(settings, "added_tokens_decoder"), &listed, err) &&
                    list_added_file(self, added, specials, &listed, err);
    if (listed.count)
        qsort(listed.items, listed.count, sizeof *listed.items, lowest_id_first);
    EACH (each, &listed)
        add_entry(self, each->entry, true);
    size_t index;
    json_array_foreach (specials, index, token)
        if (companion_token_text(token))
            add_entry(self, entry_for(token, true), false);
    free(listed.items);
    json_decref(specials);
    return ok;
}

/* Unigram's vocabulary is a list of tokens with their scores. */
static bool has_token(const amending *self, const char *token) {
    size_t index;
    const json_t *entry;
    json_array_foreach (self->vocabulary, index, entry)
        if (text_equal(json_string_value(json_array_get(entry, 0)), token))
            return true;
    return json_object_get(self->vocabulary, token) || json_object_get(self->by_content, token);
}

/* A token that the vocabulary lacks is left out, since no model has an embedding for it. */
static void assume_token(amending *self, const char *key, const char *token) {
    tokenizer *owner = self->owner;
    if (!token || json_object_get(owner->settings, key) || !has_token(self, token))
        return;
    json_object_set_new(owner->settings, key, json_string(token));
    owner->has_implied_settings = true;
}

/* transformers turns off the file's own truncation and padding at each call. Only these defaults remain of them. */
static void assume_truncation_and_padding(amending *self) {
    const json_t *truncation = json_object_get(self->root, "truncation");
    if (text_equal(json_get_text(truncation, "direction"), "Left"))
        json_object_update_missing_new(self->owner->settings, json_build("{ss}", "truncation_side", "left"));
    assume_token(self, "pad_token", json_get_text(json_object_get(self->root, "padding"), "pad_token"));
}

static bool will_name(const amending *self, const tokenizer_class *class, const char *key) {
    const json_t *given = json_object_get(self->owner->settings, key);
    for (size_t i = 0; !given && class->assumed[i].key; i++)
        if (text_equal(class->assumed[i].key, key))
            return has_token(self, class->assumed[i].token);
    return json_string_length(companion_token_text(given)) > 0;
}

/* An encoder's class would make nonsense of another kind of vocabulary, so such a file is taken as it is. */
static bool suits_file(const amending *self, const tokenizer_class *class) {
    const class_pipeline *pipeline = class->pipeline;
    return !pipeline ||
           (pipeline->model == token_model_kind_of(self->root) && will_name(self, class, pipeline->opening_key) &&
            will_name(self, class, pipeline->closing_key));
}

/* An absent member counts as null or false. True if that is a change. */
static bool set_member(json_t *object, const char *key, json_t *value) {
    const json_t *old = json_object_get(object, key);
    return !(old ? json_equal(old, value) : json_is_null(value) || json_is_false(value)) &&
           json_object_set(object, key, value) == 0;
}

/* trust_remote_code holds the class to the file, except for its post_processor. */
static bool rebuild_parts(amending *self, const tokenizer_class *class, error *err) {
    self->owner->rebuilder = class;
    if (json_get_flag(self->owner->settings, "trust_remote_code") && !vocab_file_is(self->owner->path))
        return true;
    json_t *parts = class->pipeline->parts(self->owner->settings, self->root, err), *value;
    const char *key;
    if (!parts)
        return false;
    json_object_foreach (json_object_get(parts, "model"), key, value)
        if (set_member(json_object_get(self->root, "model"), key, value))
            note_change(self, "model");
    json_object_del(parts, "model");
    json_object_foreach (parts, key, value)
        if (set_member(self->root, key, value))
            note_change(self, key);
    json_decref(parts);
    return true;
}

static void remove_child(amending *self, const char *name, const char *children, const char *type) {
    json_t *list = json_object_get(json_object_get(self->root, name), children);
    for (size_t i = json_array_size(list); i-- > 0;) {
        if (text_equal(json_get_text(json_array_get(list, i), "type"), type)) {
            json_array_remove(list, i);
            note_change(self, name);
        }
    }
}

static void set_byte_prefix(amending *self, bool prefixed) {
    json_t *part = part_find(self->root, "pre_tokenizer", "pretokenizers", "ByteLevel");
    if (!part || json_equal(json_object_get(part, "add_prefix_space"), json_boolean(prefixed)))
        return;
    json_object_set_new(part, "add_prefix_space", json_boolean(prefixed));
    note_change(self, "pre_tokenizer");
}

/* A file of the older form, whose normalizer puts the mark before a text, keeps that form if the mark is wanted. */
static void set_mark_prefix(amending *self, bool prefixed, bool legacy) {
    const char *scheme = !prefixed ? "never" : legacy ? "always" : "first";
    json_t *part = part_find(self->root, "pre_tokenizer", "pretokenizers", "Metaspace");
    if (!part && !part_find(self->root, "normalizer", "normalizers", "Replace"))
        return;
    if (!prefixed) {
        remove_child(self, "normalizer", "normalizers", "Prepend");
        remove_child(self, "decoder", "decoders", "Strip");
    }
    if (part ? text_equal(json_get_text(part, "prepend_scheme"), scheme)
             : !prefixed || part_find(self->root, "normalizer", "normalizers", "Prepend"))
        return;
    if (!part) {
        part = json_build("{ss ss sb}", "type", "Metaspace", "replacement", "▁", "split", false);
        json_object_set_new(self->root, "pre_tokenizer", part);
    }
    json_object_set_new(part, "prepend_scheme", json_string(scheme));
    json_object_del(part, "add_prefix_space");
    note_change(self, "pre_tokenizer");
}

/* The generic class ignores these keys, and so does any class that trust_remote_code holds to the file. */
static bool set_prefix(amending *self, const tokenizer_class *class, error *err) {
    const json_t *settings = self->owner->settings;
    bool prefixed = class->prefix == PREFIX_MARK, legacy = false;
    if (!part_flag(settings, "add_prefix_space", &prefixed, err) || !part_flag(settings, "legacy", &legacy, err))
        return false;
    if (json_get_flag(settings, "trust_remote_code") || class->prefix == PREFIX_NONE)
        return true;
    if (class->prefix == PREFIX_BYTE)
        set_byte_prefix(self, prefixed);
    else if (json_is_boolean(json_object_get(settings, "add_prefix_space")) ||
             json_is_boolean(json_object_get(settings, "legacy")))
        set_mark_prefix(self, prefixed, legacy);
    return true;
}

bool amendments_make(tokenizer *owner, json_t *root, const tokenizer_class *class, json_t *added, error *err) {
    json_t *entries = json_object_get(root, "added_tokens"), *entry;
    if (!part_flag(owner->settings, "split_special_tokens", &owner->added.splits_special, err))
        return false;
    if (!part_is_null(entries) && !json_is_array(entries))
        return true; /* reading the file refuses it */
    amending self = {owner,
                     root,
                     json_object_get(json_object_get(root, "model"), "vocab"),
                     json_is_array(entries) ? json_incref(entries) : json_array(),
                     json_object(),
                     owner->added.splits_special};
    size_t index;
    json_array_foreach (self.entries, index, entry)
        index_entry(&self, entry);
    if (class && !suits_file(&self, class))
        class = NULL;
    for (size_t i = 0; class && class->assumed[i].key; i++)
        assume_token(&self, class->assumed[i].key, class->assumed[i].token);
    assume_truncation_and_padding(&self);
    const bool ok =
        add_tokens(&self, added, err) && (!class || (class->pipeline ? rebuild_parts : set_prefix)(&self, class, err));
    json_decref(self.entries);
    json_decref(self.by_content);
    return ok;
}

static json_t *text_and_id(const tokenizer *self, const char *key) {
    return json_build("[Oi]", companion_token_text(json_object_get(self->settings, key)),
                      tokenizer_named_id(self, key));
}

void amendments_frame(tokenizer *self, json_t *root) {
    if (!self->rebuilder)
        return;
    const class_pipeline *pipeline = self->rebuilder->pipeline;
    json_t *opening = text_and_id(self, pipeline->opening_key), *closing = text_and_id(self, pipeline->closing_key);
    json_t *frame = pipeline->frame(self->settings, opening, closing);
    if (set_member(root, "post_processor", frame))
        json_object_set(self->amendments, "post_processor", frame);
    json_decref(frame);
    json_decref(opening);
    json_decref(closing);
}

void amendments_number_tokens(tokenizer *self) {
    size_t index;
    json_t *entry;
    json_array_foreach (json_object_get(self->amendments, "added_tokens"), index, entry)
        json_object_set_new(entry, "id",
                            json_integer(added_id(&self->added, part_slice(json_object_get(entry, "content")))));
}
