#include "text/tokenizer/models/wordpiece.h"

#include "text/tokenizer/parts/part.h"

bool wordpiece_read(wordpiece_model *self, const json_t *model, const vocabulary *tokens, error *err) {
    const text_slice unknown = part_slice(json_object_get(model, "unk_token"));
    const text_slice prefix = part_slice(json_object_get(model, "continuing_subword_prefix"));
    const int64_t most = json_get_integer(model, "max_input_chars_per_word", -1);
    if (!unknown.text || !prefix.text || most < 0)
        return fail(err, ERR_INPUT, "it needs unk_token, continuing_subword_prefix and max_input_chars_per_word");
    self->most_characters = (size_t)most;
    self->unknown_id = vocabulary_id(tokens, unknown);
    if (self->unknown_id < 0)
        return fail(err, ERR_INPUT, "the unk_token \"%.60s\" is not in the vocabulary", unknown.text);
    if (!trie_build(&self->trie, tokens, err))
        return false;
    self->continuing = TRIE_ROOT;
    for (size_t at = 0; at < prefix.size && self->continuing >= 0;)
        self->continuing = trie_step(&self->trie, self->continuing, prefix, &at);
    return true;
}

void wordpiece_free(wordpiece_model *self) {
    trie_free(&self->trie);
}

static bool is_too_long(const wordpiece_model *self, text_slice word) {
    size_t characters = 0;
    for (size_t at = 0; at < word.size && characters <= self->most_characters; at++)
        characters += !unicode_is_trail(word.text[at]);
    return characters > self->most_characters;
}

/* The longest token below `node` that starts at `*start`, which moves past it; or -1. */
static int32_t take_longest(const token_trie *trie, int32_t node, text_slice word, size_t *start) {
    int32_t id = -1;
    for (size_t at = *start; node >= 0 && at < word.size;) {
        node = trie_step(trie, node, word, &at);
        if (node >= 0 && trie->ids.items[node] >= 0) {
            id = trie->ids.items[node];
            *start = at;
        }
    }
    return id;
}

void wordpiece_encode(const wordpiece_model *self, text_slice word, token_list *out) {
    const size_t first = out->count;
    bool is_known = !is_too_long(self, word);
    for (size_t at = 0; is_known && at < word.size;) {
        const int32_t id = take_longest(&self->trie, at ? self->continuing : TRIE_ROOT, word, &at);
        PUSH(out, id);
        is_known = id >= 0;
    }
    if (!is_known) {
        out->count = first;
        PUSH(out, self->unknown_id);
    }
}
