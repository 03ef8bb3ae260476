#include "text/tokenizer/models/trie.h"

static void add_token(token_trie *self, text_slice text, int32_t id) {
    int32_t node = TRIE_ROOT;
    for (size_t at = 0; at < text.size;) {
        const int32_t code = unicode_next(text.text, &at);
        int32_t child = pair_table_get(&self->children, node, code);
        if (child < 0) {
            child = (int32_t)self->ids.count;
            pair_table_set(&self->children, node, code, child);
            PUSH(&self->ids, -1);
        }
        node = child;
    }
    self->ids.items[node] = id;
}

bool trie_build(token_trie *self, const vocabulary *tokens, error *err) {
    /* A byte may take a node. This is twenty times what the largest published vocabularies have. */
    enum { TEXT_MIB = 64 };
    if (tokens->texts.count > (size_t)TEXT_MIB << 20)
        return fail(err, ERR_INPUT, "a vocab of more than %d MiB is not supported", TEXT_MIB);
    PUSH(&self->ids, -1);
    for (int32_t id = 0; (size_t)id < tokens->entries.count; id++) {
        const text_slice text = vocabulary_text(tokens, id);
        if (text.size > TRIE_TOKEN_BYTES)
            return fail(err, ERR_INPUT, "token %" PRId32 " has %zu bytes, and more than %d are not supported", id,
                        text.size, TRIE_TOKEN_BYTES);
        if (text.size)
            add_token(self, text, id);
    }
    return true;
}

void trie_free(token_trie *self) {
    pair_table_free(&self->children);
    free(self->ids.items);
}
