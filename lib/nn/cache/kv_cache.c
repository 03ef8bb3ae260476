#include "nn/cache/kv_cache.h"

#include <string.h>

/* Pages, or states. What was released last is taken first, so that a CPU touches no more memory than is in use. */
typedef struct {
    char *memory;
    int64_t item_bytes, count, untouched_from;
    int32_t *users;
    VECTOR(int32_t) released;
} pool;

struct kv_cache {
    const cache_plan *plan;
    device *device;
    kv_cache_sizes sizes;
    pool pages[MOST_POOLS], states;
    /* The pass's whole lengths, then its states, then a table for each pool. */
    int32_t *staging, *arrays;
    resumed_records records;
};

#define EACH_POOL for (int p = 0; p < self->plan->pool_count; p++)

static void pool_init(pool *self, device *on, int64_t item_bytes, int64_t count) {
    *self = (pool){item_bytes ? device_take(on, item_bytes * count) : NULL, item_bytes, count,
                   .users = NEW_ARRAY(int32_t, count)};
}

static void pool_free(pool *self, device *on) {
    device_release(on, self->memory, self->item_bytes * self->count);
    free(self->users);
    free(self->released.items);
}

static int64_t pool_room(const pool *self) {
    return self->count - self->untouched_from + (int64_t)self->released.count;
}

static int32_t pool_take(pool *self) {
    CHECK(pool_room(self) > 0);
    const int32_t item =
        self->released.count ? self->released.items[--self->released.count] : (int32_t)self->untouched_from++;
    self->users[item] = 1;
    return item;
}

static int32_t pool_copy(pool *self, device *on, int32_t from) {
    const int32_t to = pool_take(self);
    device_copy(on, STREAM_MAIN, self->memory + to * self->item_bytes, self->memory + from * self->item_bytes,
                self->item_bytes);
    return to;
}

static void pool_release(pool *self, int32_t item) {
    if (item >= 0 && --self->users[item] == 0)
        PUSH(&self->released, item);
}

static int64_t pages_for(int64_t tokens) {
    return divide_up(tokens, PAGE_TOKENS);
}

/* For `texts` that have `tokens` together. A text's window may start and end within a page. */
static int64_t pages_needed(const kv_cache *self, int p, int64_t texts, int64_t tokens) {
    const int64_t window = self->plan->pools[p].window;
    return pages_for(window ? MIN(tokens, texts * (window + PAGE_TOKENS) + self->sizes.pass_tokens) : tokens) + texts;
}

static int64_t page_bytes(const kv_cache *self, int p) {
    return activation_bytes(self->device, self->plan->pools[p].page_elements);
}

/* How long the texts can be on average. */
static int64_t affordable_length(const kv_cache *self, int64_t bytes) {
    for (int64_t length = self->sizes.positions;; length = length * 15 / 16) {
        int64_t needed = 0;
        EACH_POOL needed += pages_needed(self, p, self->sizes.texts, self->sizes.texts * length) * page_bytes(self, p);
        if (needed <= bytes || length == 0)
            return needed <= bytes ? length : -1;
    }
}

static int64_t table_entries(const kv_cache *self) {
    return self->sizes.texts * pages_for(self->sizes.positions);
}

static int64_t array_bytes(const kv_cache *self) {
    const int64_t entries = self->sizes.pass_tokens + self->sizes.texts + self->plan->pool_count * table_entries(self);
    return entries * (int64_t)sizeof(int32_t);
}

kv_cache *kv_cache_new(const cache_plan *plan, device *on, kv_cache_sizes sizes) {
    kv_cache *self = NEW(kv_cache);
    *self = (kv_cache){plan, on, .sizes = sizes};
    const int64_t state_bytes = plan->state_floats * (int64_t)sizeof(float);
    const int64_t states = state_bytes ? MIN(sizes.texts, MAX(sizes.most_bytes / 2 / state_bytes, 1)) : sizes.texts;
    pool_init(&self->states, on, state_bytes, states);
    const int64_t length = affordable_length(self, sizes.most_bytes - states * state_bytes);
    EACH_POOL {
        const int64_t for_all = length < 0 ? 0 : pages_needed(self, p, sizes.texts, sizes.texts * length);
        pool_init(&self->pages[p], on, page_bytes(self, p), MAX(for_all, pages_needed(self, p, 1, sizes.positions)));
    }
    self->staging = allocate(1, (size_t)array_bytes(self));
    self->arrays = device_take(on, array_bytes(self));
    return self;
}

void kv_cache_free(kv_cache *self) {
    EACH_POOL pool_free(&self->pages[p], self->device);
    pool_free(&self->states, self->device);
    device_release(self->device, self->arrays, array_bytes(self));
    free(self->staging);
    free(self);
}

bool kv_cache_has_room(const kv_cache *self, cache_demand demand) {
    bool has = pool_room(&self->states) > 0;
    EACH_POOL has &=
        pool_room(&self->pages[p]) >= pages_needed(self, p, demand.readers, demand.tokens) + demand.growers;
    return has;
}

bool kv_cache_reserve(kv_cache *self, cached_text *text, int64_t length) {
    CHECK(length <= self->sizes.positions);
    bool fits = text->has_state || pool_room(&self->states) > 0;
    EACH_POOL fits &= pool_room(&self->pages[p]) >= pages_for(length) - (int64_t)text->pages[p].count;
    if (!fits)
        return false;
    if (!text->has_state)
        text->state = pool_take(&self->states), text->has_state = true;
    EACH_POOL {
        while ((int64_t)text->pages[p].count < pages_for(length))
            PUSH(&text->pages[p], pool_take(&self->pages[p]));
    }
    return true;
}

/* The first that the query at `position` reads. */
static int64_t first_page(const kv_cache *self, int p, int64_t position) {
    return attention_first_key(&(attention_layout){.window = self->plan->pools[p].window}, position) / PAGE_TOKENS;
}

void kv_cache_advance(kv_cache *self, cached_text *text, int64_t length) {
    EACH_POOL {
        for (int64_t page = first_page(self, p, text->length); page < first_page(self, p, length); page++) {
            pool_release(&self->pages[p], text->pages[p].items[page]);
            text->pages[p].items[page] = -1;
        }
    }
    text->length = length;
}

void kv_cache_release(kv_cache *self, cached_text *text) {
    EACH_POOL {
        EACH (page, &text->pages[p])
            pool_release(&self->pages[p], *page);
        free(text->pages[p].items);
    }
    if (text->has_state)
        pool_release(&self->states, text->state);
    *text = (cached_text){0};
}

bool kv_cache_rewinds(const kv_cache *self) {
    return kv_cache_can_fork(self, &(cached_text){.length = self->sizes.positions}, 0);
}

bool kv_cache_can_fork(const kv_cache *self, const cached_text *text, int64_t length) {
    bool can = length == text->length || (length < text->length && !self->plan->state_floats);
    EACH_POOL can &= first_page(self, p, length) == first_page(self, p, text->length);
    return can;
}

bool kv_cache_fork(kv_cache *self, const cached_text *text, int64_t length, cached_text *out) {
    CHECK(length > 0 && kv_cache_can_fork(self, text, length) && !out->has_state);
    bool fits = pool_room(&self->states) > 0;
    EACH_POOL fits &= length % PAGE_TOKENS == 0 || pool_room(&self->pages[p]) > 0;
    if (!fits)
        return false;
    *out = (cached_text){length, .has_state = true};
    out->state = self->states.memory ? pool_copy(&self->states, self->device, text->state) : pool_take(&self->states);
    EACH_POOL {
        const int32_t *page = text->pages[p].items;
        for (; page < text->pages[p].items + length / PAGE_TOKENS; page++) {
            if (*page >= 0)
                self->pages[p].users[*page]++;
            PUSH(&out->pages[p], *page);
        }
        if (length % PAGE_TOKENS)
            PUSH(&out->pages[p], pool_copy(&self->pages[p], self->device, *page));
    }
    return true;
}

static int64_t table_start(const kv_cache *self, int p) {
    const resumed_records *now = &self->records;
    return now->tokens + now->records + p * now->records * pages_for(now->longest_record);
}

void kv_cache_load(kv_cache *self, ragged_batch *rows, const text_piece *pieces, const cached_text *const *texts,
                   int64_t count) {
    ragged_load_pieces(rows, self->device, pieces, count);
    rows->cache = self;
    const ragged_shape *shape = &rows->shape;
    CHECK(count <= self->sizes.texts && shape->tokens <= self->sizes.pass_tokens);
    self->records =
        (resumed_records){shape->tokens, count, shape->longest_record, rows->offsets, rows->positions.index};
    for (int64_t record = 0, token = 0; record < count; record++) {
        const cached_text *text = texts[record];
        const text_piece *piece = &pieces[record];
        CHECK(text->has_state && text->length == piece->from);
        for (int64_t position = piece->from; position < piece->to; position++)
            self->staging[token++] = (int32_t)piece->whole_length;
        self->staging[shape->tokens + record] = text->state;
        EACH_POOL memcpy(self->staging + table_start(self, p) + record * pages_for(shape->longest_record),
                         text->pages[p].items, (size_t)pages_for(piece->to) * sizeof(int32_t));
    }
    device_write(self->device, self->arrays, self->staging,
                 table_start(self, self->plan->pool_count) * (int64_t)sizeof(int32_t));
}

resumed_records kv_cache_records(const kv_cache *self) {
    return self->records;
}

kv_pages kv_cache_pages(const kv_cache *self, page_part part) {
    return (kv_pages){activation_at(self->device, (activation *)self->pages[part.pool].memory, part.offset),
                      self->plan->pools[part.pool].page_elements, self->arrays + table_start(self, part.pool),
                      pages_for(self->records.longest_record)};
}

record_states kv_cache_states(const kv_cache *self, int64_t offset) {
    return (record_states){(float *)self->states.memory + offset, self->plan->state_floats,
                           self->arrays + self->records.tokens};
}

const int32_t *kv_cache_whole_lengths(const kv_cache *self) {
    return self->arrays;
}
