#include "text/tokenizer/tables.h"

#include <stdio.h>

#include "base/hash.h"

static void pair_table_grow(pair_table *table) {
    pair_table old = *table;
    table->capacity = MAX(old.capacity * 2, 64);
    table->slots = NEW_ARRAY(struct pair_slot, table->capacity);
    memset(table->slots, 0xff, table->capacity * sizeof *table->slots);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.slots[i].value >= 0)
            *pair_table_slot(table, old.slots[i].left, old.slots[i].right) = old.slots[i];
    free(old.slots);
}

void pair_table_set(pair_table *table, int32_t left, int32_t right, int32_t value) {
    if (table->count * 2 >= table->capacity)
        pair_table_grow(table);
    struct pair_slot *slot = pair_table_slot(table, left, right);
    table->count += slot->value < 0;
    *slot = (struct pair_slot){left, right, value};
}

void pair_table_free(pair_table *table) {
    free(table->slots);
}

static int32_t short_hash(text_slice text) {
    return (int32_t)(hash_bytes(0, text.text, text.size) >> 33);
}

void vocabulary_add(vocabulary *self, text_slice text, int32_t id) {
    if (self->entries.count <= (size_t)id) {
        const size_t more = (size_t)id + 1 - self->entries.count;
        RESERVE(&self->entries, more);
        memset(self->entries.items + self->entries.count, 0, more * sizeof *self->entries.items);
        self->entries.count += more;
    }
    self->entries.items[id] = (vocabulary_entry){(uint32_t)self->texts.count, (uint32_t)text.size, true};
    buffer_append(&self->texts, text.text, text.size);
    int32_t hash = short_hash(text), earlier = 0;
    while (pair_table_get(&self->by_hash, hash, earlier) >= 0)
        earlier++;
    pair_table_set(&self->by_hash, hash, earlier, id);
}

int32_t vocabulary_id(const vocabulary *self, text_slice text) {
    int32_t hash = short_hash(text);
    for (int32_t earlier = 0, id; (id = pair_table_get(&self->by_hash, hash, earlier)) >= 0; earlier++) {
        const vocabulary_entry *entry = &self->entries.items[id];
        if (entry->size == text.size && memcmp(self->texts.items + entry->start, text.text, text.size) == 0)
            return id;
    }
    return -1;
}

int32_t vocabulary_byte_id(const vocabulary *self, int byte) {
    char name[16];
    return vocabulary_id(self, (text_slice){name, (size_t)snprintf(name, sizeof name, "<0x%02X>", byte)});
}

text_slice vocabulary_text(const vocabulary *self, int32_t id) {
    if (id < 0 || (size_t)id >= self->entries.count || !self->entries.items[id].present)
        return (text_slice){0};
    return (text_slice){self->texts.items + self->entries.items[id].start, self->entries.items[id].size};
}

void vocabulary_free(vocabulary *self) {
    free(self->texts.items);
    free(self->entries.items);
    pair_table_free(&self->by_hash);
}
