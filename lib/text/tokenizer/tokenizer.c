/* Opens a tokenizer, and does what needs no encoder. */
#include <utf8proc.h>

#include "base/file.h"
#include "base/hash.h"
#include "formats/vocab_file.h"
#include "text/tokenizer/pipeline.h"

static bool read_special_ids(tokenizer *self, const json_t *root, error *err) {
    if (!postprocessor_read(&self->postprocessor, root, self->size, err))
        return false;
    const token_template *single = &self->postprocessor.single;
    self->begin_id = MAX(single->items[0].id, -1);
    for (size_t i = self->begin_id >= 0 ? 2 : 1; i < single->count; i++)
        PUSH(&self->closing_ids, single->items[i].id);
    return true;
}

/* The reference puts that mark only before the text's very first character, and none if the normalizer removed it. */
static bool check_first_mark(const tokenizer *self, error *err) {
    return self->pretokenizer.steps[0].scheme != PREPEND_FIRST || !normalizer_drops(&self->normalizer) ||
           fail(err, ERR_INPUT,
                "the pre_tokenizer Metaspace: the prepend_scheme first is not supported after a normalizer that "
                "removes characters");
}

static bool read_pipeline(tokenizer *self, json_t *root, error *err) {
    if (json_object_get(root, "version") && !text_equal(json_get_text(root, "version"), "1.0"))
        return fail(err, ERR_INPUT, "only version 1.0 is supported");
    if (!token_model_check(root, err) || !normalizer_read(&self->normalizer, root, err) ||
        !pretokenizer_read(&self->pretokenizer, root, err) || !check_first_mark(self, err) ||
        !token_model_read(&self->model, root, self->pretokenizer.byte_level, err) ||
        !added_read(&self->added, root, &self->model.vocabulary, &self->normalizer, err))
        return false;
    self->size = (int32_t)self->model.vocabulary.entries.count;
    EACH (token, &self->added.tokens)
        self->size = MAX(self->size, token->id + 1);
    amendments_frame(self, root);
    return read_special_ids(self, root, err) && detokenizer_read(&self->detokenizer, root, err);
}

/* Only the folder is resolved: in a hub cache the file is a link to a place without its companions. */
static char *absolute_folder(const char *path) {
    char *folder = realpath(path_folder(path).text, NULL);
    return folder ? folder : text_copy(path_folder(path).text);
}

static bool read_json(tokenizer *self, const char *path, json_t **out, error *err) {
    const text_slice builtin = builtin_tokenizer_text();
    const uint64_t builtin_hash = self->file_hash = hash_bytes(0, builtin.text, builtin.size);
    if (!self->path) {
        *out = json_loadb(builtin.text, builtin.size, 0, NULL);
        CHECK(*out);
    } else if (vocab_file_is(path)) {
        if (!vocab_file_read(path, out, err) || !hash_file(path, &self->file_hash, err))
            return false;
    } else if (!hash_file(path, &self->file_hash, err) || !json_read_file(path, out, err)) {
        return false;
    }
    self->is_bytes = self->file_hash == builtin_hash;
    return true;
}

static bool read_source(tokenizer *self, const char *source, const text_list *extra, error *err) {
    const file_path path = path_is_folder(source) ? vocab_file_or_tokenizer(source) : path_format("%s", source);
    if (!text_equal(source, "bytes")) {
        self->folder = absolute_folder(path.text);
        self->path = text_copy(path_join(self->folder, path_name(path.text)).text);
    }
    json_t *root = NULL;
    const bool ok = read_json(self, path.text, &root, err) && companions_apply(self, root, extra, err) &&
                    (read_pipeline(self, root, err) || wrap(err, "%s", path.text)) && companions_find_end(self, err);
    json_decref(root);
    amendments_number_tokens(self);
    self->is_bytes &= !json_object_size(self->amendments);
    return ok;
}

bool tokenizer_open(const char *source, tokenizer **out, error *err) {
    return tokenizer_open_adapted(source, NULL, out, err);
}

static bool open_with(const char *source, const char *adapter_folder, const text_list *extra, tokenizer **out,
                      error *err) {
    unicode_prepare();
    tokenizer *self = NEW(tokenizer);
    self->begin_id = -1;
    self->amendments = json_object();
    self->adapter_folder = adapter_folder ? realpath(adapter_folder, NULL) : NULL;
    bool ok = read_source(self, source, extra, err);
    if (!ok)
        tokenizer_free(self);
    *out = ok ? self : NULL;
    return ok;
}

bool tokenizer_open_adapted(const char *source, const char *adapter_folder, tokenizer **out, error *err) {
    return open_with(source, adapter_folder, &(text_list){0}, out, err);
}

bool tokenizer_extend(tokenizer **self, const text_list *tokens, error *err) {
    tokenizer *extended;
    if (!open_with((*self)->path ? (*self)->path : "bytes", (*self)->adapter_folder, tokens, &extended, err))
        return false;
    tokenizer_free(*self);
    *self = extended;
    return true;
}

void tokenizer_free(tokenizer *self) {
    if (!self)
        return;
    added_free(&self->added);
    normalizer_free(&self->normalizer);
    pretokenizer_free(&self->pretokenizer);
    token_model_free(&self->model);
    postprocessor_free(&self->postprocessor);
    free(self->path);
    free(self->folder);
    free(self->adapter_folder);
    free(self->closing_ids.items);
    json_decref(self->settings);
    json_decref(self->amendments);
    free(self);
}

int32_t tokenizer_size(const tokenizer *self) {
    return self->size;
}

int32_t tokenizer_begin_id(const tokenizer *self) {
    return self->begin_id;
}

int32_t tokenizer_end_id(const tokenizer *self) {
    return self->end_id;
}

const token_list *tokenizer_closing_ids(const tokenizer *self) {
    return &self->closing_ids;
}

int32_t tokenizer_named_id(const tokenizer *self, const char *key) {
    return companion_named_id(self, self->settings, key);
}

int32_t tokenizer_token_id(const tokenizer *self, const char *token) {
    const text_slice name = {token, strlen(token)};
    const int32_t id = added_id(&self->added, name);
    return id >= 0 ? id : vocabulary_id(&self->model.vocabulary, name);
}

const json_t *tokenizer_setting(const tokenizer *self, const char *key) {
    return json_object_get(self->settings, key);
}

uint64_t tokenizer_file_fingerprint(const tokenizer *self) {
    return hash_number(self->file_hash, (uint64_t)self->end_id);
}

uint64_t tokenizer_fingerprint(const tokenizer *self) {
    uint64_t hash = tokenizer_file_fingerprint(self);
    if (json_object_size(self->amendments))
        hash = json_hash(hash, self->amendments);
    if (self->model.kind != TOKEN_MODEL_BPE && self->gives_types)
        hash = hash_text(hash, "types");
    if (self->closing_ids.count)
        hash = hash_bytes(hash, self->closing_ids.items, self->closing_ids.count * sizeof *self->closing_ids.items);
    return self->added.splits_special && added_has_special(&self->added) ? hash_text(hash, "split") : hash;
}

static bool seam_is_safe(const tokenizer *self, seam place) {
    if (!added_passes(&self->added.raw, &place) || !normalizer_passes(&self->normalizer, &place) ||
        !added_passes(&self->added.normalized, &place))
        return false;
    seam_verdict verdict = pretokenizer_judge(&self->pretokenizer, &place);
    return verdict == SEAM_SEPARATE || (verdict == SEAM_JOINED && self->model.kind == TOKEN_MODEL_BPE &&
                                        bpe_separates(&self->model.bpe, place.before, place.after));
}

/* The character whose bytes are exactly [start, end), or -1. */
static int32_t checked_character(const char *text, size_t start, size_t end) {
    int32_t code;
    utf8proc_ssize_t size = (utf8proc_ssize_t)(end - start);
    return utf8proc_iterate((const utf8proc_uint8_t *)text + start, size, &code) == size ? code : -1;
}

size_t tokenizer_cut(const tokenizer *self, const char *text, size_t size) {
    seam place = {-1, -1, -1};
    for (size_t start = size, end = size; start-- > 0;) {
        if (unicode_is_trail(text[start]))
            continue;
        place = (seam){checked_character(text, start, end), place.before, place.after};
        if (place.before >= 0 && place.after >= 0 && place.next >= 0 && seam_is_safe(self, place))
            return end;
        end = start;
    }
    return 0;
}

void tokenizer_decode(const tokenizer *self, const int32_t *ids, size_t count, buffer *out) {
    size_t start = out->count, decoded = 0;
    buffer_append(out, "", 0);
    for (size_t i = 0; i < count; i++) {
        text_slice name = added_pattern(&self->added, ids[i]);
        if (!name.text)
            name = vocabulary_text(&self->model.vocabulary, ids[i]);
        if (name.text)
            detokenizer_append(&self->detokenizer, name, decoded++ == 0, out);
    }
    detokenizer_strip(&self->detokenizer, out, start);
}
