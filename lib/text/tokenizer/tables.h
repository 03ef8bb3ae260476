/* The tokenizer's two hash tables. Both are empty when zeroed. */
#pragma once

#include "text/unicode.h"

/* From two numbers to a third that is not negative. */
typedef struct {
    struct pair_slot {
        int32_t left, right, value;
    } * slots;
    size_t count, capacity;
} pair_table;

static inline struct pair_slot *pair_table_slot(const pair_table *table, int32_t left, int32_t right) {
    size_t at = ((uint64_t)left << 32 | (uint64_t)right) * 0x9e3779b97f4a7c15U >> 32;
    for (;; at++) {
        struct pair_slot *slot = &table->slots[at & (table->capacity - 1)];
        if (slot->value < 0 || (slot->left == left && slot->right == right))
            return slot;
    }
}

/* -1 when absent. */
static inline int32_t pair_table_get(const pair_table *table, int32_t left, int32_t right) {
    return table->count ? pair_table_slot(table, left, right)->value : -1;
}

void pair_table_set(pair_table *table, int32_t left, int32_t right, int32_t value);
void pair_table_free(pair_table *table);

typedef struct {
    uint32_t start, size;
    bool present;
} vocabulary_entry;

/* Tables are indexed by id, so this bounds what a small file can make them take. */
enum { VOCABULARY_ID_LIMIT = 1 << 24 };

/* Between texts and ids. The ids may have gaps. */
typedef struct {
    buffer texts;
    VECTOR(vocabulary_entry) entries; /* by id */
    pair_table by_hash;               /* (hash of the text, how many earlier texts have that hash) to id */
} vocabulary;

/* The id must not be present. A text that is present keeps leading to its earlier id. */
void vocabulary_add(vocabulary *self, text_slice text, int32_t id);
/* -1 when absent. */
int32_t vocabulary_id(const vocabulary *self, text_slice text);
/* Of the token <0x00> to <0xFF>; -1 when absent. */
int32_t vocabulary_byte_id(const vocabulary *self, int byte);
/* Its `text` is NULL when absent. */
text_slice vocabulary_text(const vocabulary *self, int32_t id);
void vocabulary_free(vocabulary *self);
