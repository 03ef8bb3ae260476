/* Reads and checks the BPE model of a tokenizer.json. */
#include "base/text.h"
#include "text/tokenizer/models/bpe.h"
#include "text/tokenizer/parts/part.h"

bool bpe_check(const json_t *model, error *err) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    if (!json_is_object(json_object_get(model, "vocab")) || !json_is_array(json_object_get(model, "merges")))
        return fail(err, ERR_INPUT, "the model is not a BPE with a vocab object and a list of merges");
    if (!part_is_null(json_object_get(model, "dropout")) && json_get_figure(model, "dropout") != 0)
        return fail(err, ERR_INPUT, "the model's dropout is not supported");
    for (size_t i = 0; i < COUNT(affixes); i++) {
        const json_t *affix = json_object_get(model, affixes[i]);
        if (!part_is_null(affix) && (!json_is_string(affix) || json_string_length(affix) > 0))
            return fail(err, ERR_INPUT, "the model's %s is not supported", affixes[i]);
    }
    return true;
}

static void find_characters(bpe_model *self) {
    for (int32_t id = 0; (size_t)id < self->vocabulary->entries.count; id++) {
        const int32_t code = unicode_only(vocabulary_text(self->vocabulary, id));
        if (code >= 0)
            pair_table_set(&self->characters, code, 0, id);
    }
}

static bool split_pair(const json_t *merge, text_slice sides[2], error *err) {
    sides[0] = part_slice(json_array_get(merge, 0));
    sides[1] = part_slice(json_array_get(merge, 1));
    return (json_array_size(merge) == 2 && sides[0].text && sides[1].text) ||
           fail(err, ERR_INPUT, "expected a pair of strings");
}

static bool split_line(const json_t *merge, text_slice sides[2], error *err) {
    text_slice line = part_slice(merge);
    const char *space = line.text ? memchr(line.text, ' ', line.size) : NULL;
    if (!space || space != memrchr(line.text, ' ', line.size))
        return fail(err, ERR_INPUT, "expected a string of two tokens with one space between them");
    sides[0] = slice_cut(line, 0, (size_t)(space - line.text));
    sides[1] = slice_cut(line, sides[0].size + 1, line.size);
    return true;
}

static bool find_token(const bpe_model *self, text_slice text, int32_t *id, error *err) {
    *id = vocabulary_id(self->vocabulary, text);
    return *id >= 0 || fail(err, ERR_INPUT, "\"%.*s\" is not in vocab", (int)text.size, text.text);
}

static bool add_merge(bpe_model *self, const text_slice sides[2], buffer *joined, error *err) {
    int32_t left, right, made;
    joined->count = 0;
    buffer_append(joined, sides[0].text, sides[0].size);
    buffer_append(joined, sides[1].text, sides[1].size);
    if (!find_token(self, sides[0], &left, err) || !find_token(self, sides[1], &right, err) ||
        !find_token(self, slice_of(joined), &made, err))
        return false;
    pair_table_set(&self->ranks, left, right, (int32_t)self->merged.count);
    PUSH(&self->merged, made);
    if (sides[0].size && sides[1].size)
        pair_table_set(&self->joints, unicode_before(sides[0].text, sides[0].size), unicode_at(sides[1].text, 0), 0);
    return true;
}

static bool read_merges(bpe_model *self, const json_t *merges, error *err) {
    bool as_pairs = json_is_array(json_array_get(merges, 0)), ok = true;
    buffer joined = {0};
    for (size_t i = 0; ok && i < json_array_size(merges); i++) {
        const json_t *merge = json_array_get(merges, i);
        if (!as_pairs && json_is_string(merge) && text_starts(json_string_value(merge), "#version"))
            continue;
        text_slice sides[2];
        ok = ((as_pairs ? split_pair : split_line)(merge, sides, err) && add_merge(self, sides, &joined, err)) ||
             wrap(err, "merge %zu", i + 1);
    }
    free(joined.items);
    return ok;
}

static bool occurs_in_utf8(int byte) {
    return byte != 0xC0 && byte != 0xC1 && byte < 0xF5;
}

static void find_byte_tokens(bpe_model *self, bool byte_fallback) {
    self->spells_all_bytes = true;
    for (int byte = 0; byte < 256; byte++) {
        self->byte_ids[byte] = byte_fallback ? vocabulary_byte_id(self->vocabulary, byte) : -1;
        self->spells_all_bytes &= self->byte_ids[byte] >= 0 || !occurs_in_utf8(byte);
    }
}

static bool knows_alphabet(const bpe_model *self) {
    for (int byte = 0; byte < 256; byte++)
        if (occurs_in_utf8(byte) && pair_table_get(&self->characters, alphabet_character((unsigned char)byte), 0) < 0)
            return false;
    return true;
}

/* The tokenizers library objects to an unk_token that is not in the vocabulary only when it needs that token. */
static bool read_unknown(bpe_model *self, const json_t *name, bool byte_level, error *err) {
    self->unknown_id = -1;
    if (part_is_null(name))
        return true;
    if (!json_is_string(name))
        return fail(err, ERR_INPUT, "unk_token must be a string");
    if (self->spells_all_bytes || (byte_level && knows_alphabet(self)))
        return true;
    return find_token(self, part_slice(name), &self->unknown_id, err) || wrap(err, "unk_token");
}

bool bpe_read(bpe_model *self, const json_t *model, const vocabulary *tokens, bool byte_level, error *err) {
    bool byte_fallback = false;
    self->vocabulary = tokens;
    find_characters(self);
    if (!part_flag(model, "byte_fallback", &byte_fallback, err) ||
        !part_flag(model, "fuse_unk", &self->fuse_unknown, err) ||
        !part_flag(model, "ignore_merges", &self->ignore_merges, err) ||
        !read_merges(self, json_object_get(model, "merges"), err))
        return false;
    find_byte_tokens(self, byte_fallback);
    return read_unknown(self, json_object_get(model, "unk_token"), byte_level, err);
}

void bpe_free(bpe_model *self) {
    pair_table_free(&self->characters);
    pair_table_free(&self->ranks);
    pair_table_free(&self->joints);
    free(self->merged.items);
}
