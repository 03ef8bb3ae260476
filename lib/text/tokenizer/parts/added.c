#include "text/tokenizer/parts/added.h"

enum { TRIE_END = 256, ANY_CHARACTER = 0x110000 };

static bool read_token(added_tokens *self, const json_t *entry, const vocabulary *known, int32_t *next_id, error *err) {
    text_slice content = part_slice(json_object_get(entry, "content"));
    added_token token = {.normalized = !json_get_flag(entry, "special"), .special = json_get_flag(entry, "special")};
    if (!content.text)
        return fail(err, ERR_INPUT, "content must be a string");
    if (!part_flag(entry, "single_word", &token.single_word, err) || !part_flag(entry, "lstrip", &token.lstrip, err) ||
        !part_flag(entry, "rstrip", &token.rstrip, err) || !part_flag(entry, "normalized", &token.normalized, err))
        return false;
    if (!content.size)
        return true;
    int32_t repeated = vocabulary_id(&self->contents, content);
    if (repeated >= 0) {
        token.id = self->tokens.items[repeated].id;
        self->tokens.items[repeated] = token;
        return true;
    }
    token.id = vocabulary_id(known, content);
    if (token.id < 0)
        token.id = (*next_id)++;
    if (pair_table_get(&self->by_id, token.id, 0) >= 0)
        return fail(err, ERR_INPUT, "another added token has the id %" PRId32, token.id);
    pair_table_set(&self->by_id, token.id, 0, (int32_t)self->tokens.count);
    vocabulary_add(&self->contents, content, (int32_t)self->tokens.count);
    PUSH(&self->tokens, token);
    return true;
}

/* No cut may fall inside a token; nor after one, where a new piece begins and gets its prefix; nor before one that
 * looks at the character before it. */
static void forbid_cuts(added_matcher *matcher, const added_token *token) {
    int32_t before = ANY_CHARACTER;
    for (size_t at = 0; at < token->pattern.count;) {
        int32_t code = unicode_next(token->pattern.items, &at);
        if (before != ANY_CHARACTER || token->single_word)
            pair_table_set(&matcher->neighbours, before, code, 0);
        before = code;
    }
    pair_table_set(&matcher->neighbours, before, ANY_CHARACTER, 0);
    matcher->strips |= token->lstrip || token->rstrip;
}

static bool enter_pattern(added_matcher *matcher, text_slice pattern, int32_t index, error *err) {
    int32_t node = 0;
    for (size_t at = 0; at < pattern.size; at++) {
        int32_t byte = (unsigned char)pattern.text[at], child = pair_table_get(&matcher->trie, node, byte);
        if (child < 0) {
            child = (int32_t)matcher->trie.count + 1;
            pair_table_set(&matcher->trie, node, byte, child);
        }
        node = child;
    }
    if (pair_table_get(&matcher->trie, node, TRIE_END) >= 0)
        return fail(err, ERR_INPUT, "two added tokens are normalized to \"%s\"", pattern.text);
    pair_table_set(&matcher->trie, node, TRIE_END, index);
    matcher->first_bytes[(unsigned char)pattern.text[0]] = true;
    return true;
}

static bool enter_token(added_tokens *self, int32_t index, const normalizer *rules, error *err) {
    added_token *token = &self->tokens.items[index];
    added_matcher *matcher = token->normalized ? &self->normalized : &self->raw;
    buffer scratch[2] = {0};
    text_slice pattern = vocabulary_text(&self->contents, index);
    if (token->normalized)
        pattern = normalizer_apply(rules, pattern, PIECE_OPENS_TEXT, scratch);
    if (pattern.size)
        buffer_append(&token->pattern, pattern.text, pattern.size);
    free(scratch[0].items);
    free(scratch[1].items);
    if (!token->pattern.count)
        return fail(err, ERR_INPUT, "the normalizer leaves nothing of the added token with the id %" PRId32, token->id);
    forbid_cuts(matcher, token);
    return enter_pattern(matcher, slice_of(&token->pattern), index, err);
}

bool added_read(added_tokens *self, const json_t *root, const vocabulary *known, const normalizer *rules, error *err) {
    const json_t *entries = json_object_get(root, "added_tokens");
    if (!part_is_null(entries) && !json_is_array(entries))
        return fail(err, ERR_INPUT, "added_tokens must be a list");
    int32_t next_id = (int32_t)known->by_hash.count;
    for (size_t i = 0; i < json_array_size(entries); i++)
        if (!read_token(self, json_array_get(entries, i), known, &next_id, err))
            return wrap(err, "added token %zu", i + 1);
    for (size_t i = 0; i < self->tokens.count; i++)
        if (!enter_token(self, (int32_t)i, rules, err))
            return false;
    return true;
}

static void matcher_free(added_matcher *matcher) {
    pair_table_free(&matcher->trie);
    pair_table_free(&matcher->neighbours);
}

void added_free(added_tokens *self) {
    EACH (token, &self->tokens)
        free(token->pattern.items);
    free(self->tokens.items);
    vocabulary_free(&self->contents);
    pair_table_free(&self->by_id);
    matcher_free(&self->raw);
    matcher_free(&self->normalized);
}

bool added_has_special(const added_tokens *self) {
    EACH (token, &self->tokens)
        if (token->special)
            return true;
    return false;
}

int32_t added_id(const added_tokens *self, text_slice content) {
    int32_t index = vocabulary_id(&self->contents, content);
    return index < 0 ? -1 : self->tokens.items[index].id;
}

text_slice added_content(const added_tokens *self, int32_t id) {
    return vocabulary_text(&self->contents, pair_table_get(&self->by_id, id, 0));
}

text_slice added_pattern(const added_tokens *self, int32_t id) {
    int32_t index = pair_table_get(&self->by_id, id, 0);
    return index < 0 ? (text_slice){0} : slice_of(&self->tokens.items[index].pattern);
}

static const added_token *longest_at(const added_scan *scan, size_t at) {
    const pair_table *trie = &scan->matcher->trie;
    int32_t longest = -1, node = 0;
    while (at < scan->text.size && (node = pair_table_get(trie, node, (unsigned char)scan->text.text[at++])) >= 0) {
        int32_t index = pair_table_get(trie, node, TRIE_END);
        if (index >= 0)
            longest = index;
    }
    return longest < 0 ? NULL : &scan->added->tokens.items[longest];
}

static bool touches_word(text_slice text, size_t start, size_t end) {
    return (start > 0 && (unicode_classes[unicode_before(text.text, start)] & UNICODE_WORD)) ||
           (end < text.size && (unicode_classes[unicode_at(text.text, end)] & UNICODE_WORD));
}

/* The token found ends at scan->searched. One that is passed over still hides those that overlap it. */
static const added_token *search(added_scan *scan) {
    for (size_t at = scan->searched; scan->matcher->trie.count && at < scan->text.size; at++) {
        if (!scan->matcher->first_bytes[(unsigned char)scan->text.text[at]])
            continue;
        const added_token *token = longest_at(scan, at);
        if (!token)
            continue;
        scan->searched = at + token->pattern.count;
        if (!(token->special && scan->added->splits_special) &&
            (!token->single_word || !touches_word(scan->text, at, scan->searched)))
            return token;
        at = scan->searched - 1;
    }
    return NULL;
}

static size_t spaces_start(text_slice text, size_t limit, size_t at) {
    for (size_t earlier = at; at > limit && (unicode_classes[unicode_previous(text.text, &earlier)] & UNICODE_SPACE);)
        at = earlier;
    return MAX(at, limit);
}

bool added_next(added_scan *scan, text_slice *ordinary, int32_t *id) {
    if (scan->finished)
        return false;
    const added_token *token = search(scan);
    if (!token) {
        *ordinary = slice_cut(scan->text, scan->taken, scan->text.size);
        *id = -1;
        return scan->finished = true;
    }
    size_t start = scan->searched - token->pattern.count, end = scan->searched;
    if (token->lstrip)
        start = spaces_start(scan->text, scan->taken, start);
    /* As in the reference, the search goes on inside the white space that rstrip takes, so tokens may overlap. */
    if (token->rstrip)
        end = scan->spaces_end = unicode_run_end(scan->text, MAX(end, scan->spaces_end), UNICODE_SPACE, UNICODE_SPACE);
    *ordinary = slice_cut(scan->text, scan->taken, MAX(start, scan->taken));
    *id = start < end ? token->id : -1;
    scan->taken = end;
    return true;
}

bool added_passes(const added_matcher *matcher, const seam *place) {
    return !(matcher->strips && (unicode_classes[place->before] & UNICODE_SPACE)) &&
           pair_table_get(&matcher->neighbours, place->before, place->after) < 0 &&
           pair_table_get(&matcher->neighbours, place->before, ANY_CHARACTER) < 0 &&
           pair_table_get(&matcher->neighbours, ANY_CHARACTER, place->after) < 0;
}
