#include "text/tokenizer/models/bpe.h"

void bpe_scratch_free(bpe_scratch *scratch) {
    free(scratch->symbols.items);
    free(scratch->heap.items);
}

static void add_symbol(bpe_scratch *scratch, int32_t id) {
    int32_t index = (int32_t)scratch->symbols.count;
    PUSH(&scratch->symbols, (bpe_symbol){.id = id, .previous = index - 1, .next = index + 1});
}

static bool add_byte_symbols(const bpe_model *self, text_slice character, bpe_scratch *scratch) {
    for (size_t at = 0; at < character.size; at++)
        if (self->byte_ids[(unsigned char)character.text[at]] < 0)
            return false;
    for (size_t at = 0; at < character.size; at++)
        add_symbol(scratch, self->byte_ids[(unsigned char)character.text[at]]);
    return true;
}

/* As in the reference, an unknown token waits for the next known character, so byte tokens may overtake it. */
static void make_symbols(const bpe_model *self, text_slice word, bpe_scratch *scratch) {
    bool unknown_waits = false;
    scratch->symbols.count = 0;
    for (size_t at = 0, end = 0; at < word.size; at = end) {
        int32_t id = pair_table_get(&self->characters, unicode_next(word.text, &end), 0);
        if (id < 0 && add_byte_symbols(self, slice_cut(word, at, end), scratch))
            continue;
        if (unknown_waits && (id >= 0 || !self->fuse_unknown))
            add_symbol(scratch, self->unknown_id);
        if (id >= 0)
            add_symbol(scratch, id);
        unknown_waits = id < 0 && self->unknown_id >= 0;
    }
    if (unknown_waits)
        add_symbol(scratch, self->unknown_id);
}

static void heap_push(bpe_scratch *scratch, uint64_t key) {
    PUSH(&scratch->heap, key);
    uint64_t *heap = scratch->heap.items;
    size_t at = scratch->heap.count - 1;
    for (; at > 0 && heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        heap[at] = heap[(at - 1) / 2];
    heap[at] = key;
}

static uint64_t heap_pop(bpe_scratch *scratch) {
    uint64_t *heap = scratch->heap.items;
    size_t count = --scratch->heap.count, at = 0;
    uint64_t least = heap[0], moved = heap[count];
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (moved <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
    return least;
}

static void offer_merge(const bpe_model *self, bpe_scratch *scratch, int32_t index) {
    bpe_symbol *symbols = scratch->symbols.items, *left = &symbols[index];
    left->rank = left->next < 0 ? -1 : pair_table_get(&self->ranks, left->id, symbols[left->next].id);
    if (left->rank >= 0)
        heap_push(scratch, (uint64_t)left->rank << 32 | (uint64_t)index);
}

static void merge(const bpe_model *self, bpe_scratch *scratch, int32_t index) {
    bpe_symbol *symbols = scratch->symbols.items, *left = &symbols[index], *right = &symbols[left->next];
    left->id = self->merged.items[left->rank];
    left->next = right->next;
    right->rank = -1;
    if (left->next >= 0)
        symbols[left->next].previous = index;
    if (left->previous >= 0)
        offer_merge(self, scratch, left->previous);
    offer_merge(self, scratch, index);
}

static void merge_all(const bpe_model *self, bpe_scratch *scratch) {
    scratch->symbols.items[scratch->symbols.count - 1].next = -1;
    for (size_t i = 0; i < scratch->symbols.count; i++)
        offer_merge(self, scratch, (int32_t)i);
    while (scratch->heap.count) {
        uint64_t offer = heap_pop(scratch);
        int32_t rank = (int32_t)(offer >> 32), index = (int32_t)(offer & INT32_MAX);
        if (scratch->symbols.items[index].rank == rank) /* otherwise one of the two has changed since */
            merge(self, scratch, index);
    }
}

void bpe_encode(const bpe_model *self, text_slice word, bpe_scratch *scratch, token_list *out) {
    int32_t whole = self->ignore_merges ? vocabulary_id(self->vocabulary, word) : -1;
    if (whole >= 0) {
        PUSH(out, whole);
        return;
    }
    if (word.size >= INT32_MAX)
        die("the tokenizer cannot encode one word of %zu bytes", word.size);
    make_symbols(self, word, scratch);
    if (!scratch->symbols.count)
        return;
    merge_all(self, scratch);
    for (int32_t index = 0; index >= 0; index = scratch->symbols.items[index].next)
        PUSH(out, scratch->symbols.items[index].id);
}

/* The outermost character in the names of the tokens that stand for `code`: itself, or the bracket of a byte token.
 * -1 for an unknown character, which may vanish or fuse with its neighbours. */
static int32_t edge_character(const bpe_model *self, int32_t code, int32_t bracket) {
    if (pair_table_get(&self->characters, code, 0) >= 0)
        return code;
    return self->spells_all_bytes ? bracket : -1;
}

/* A merged token's name is its two parts' names joined. So a merge across this place has these two characters at its
 * joint. */
bool bpe_separates(const bpe_model *self, int32_t before, int32_t after) {
    int32_t left = edge_character(self, before, '>'), right = edge_character(self, after, '<');
    return !self->ignore_merges && left >= 0 && right >= 0 && pair_table_get(&self->joints, left, right) < 0;
}
