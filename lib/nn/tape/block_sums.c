#include "nn/tape/block_sums.h"

int block_sums_declare(block_sums *self, const char *name) {
    CHECK(self->sum_count < MOST_BLOCK_SUMS);
    self->metrics[self->sum_count] = (metric){.field = name, .sum = name};
    return self->sum_count++;
}

int64_t block_sums_declare_counts(block_sums *self, int64_t count) {
    self->count_total += count;
    return self->count_total - count;
}

int64_t block_sums_declare_scratch(block_sums *self, int64_t token_bytes) {
    self->token_bytes += token_bytes;
    return self->token_bytes - token_bytes;
}

/* The sums and the counts, which lie end to end before the scratch. */
static int64_t figures_bytes(const block_sums *self) {
    return MOST_BLOCK_SUMS * (int64_t)sizeof(float) + self->count_total * (int64_t)sizeof(int32_t);
}

block_sums *block_sums_open(block_sums *self, device *on, int64_t tokens) {
    if (!self->sum_count && !self->count_total)
        return NULL;
    self->tokens = tokens;
    self->sums = device_take(on, figures_bytes(self) + tokens * self->token_bytes);
    self->counts = (int32_t *)(self->sums + MOST_BLOCK_SUMS);
    self->scratch = (char *)(self->counts + self->count_total);
    self->host_counts = NEW_ARRAY(int32_t, self->count_total + 1);
    return self;
}

void block_sums_free(block_sums *self) {
    free(self->host_counts);
}

void block_sums_clear(const block_sums *self, device *on) {
    if (self)
        device_zero(on, self->sums, figures_bytes(self));
}

void block_sums_collect(const block_sums *self, device *on, named_sums *total) {
    if (!self)
        return;
    float sums[MOST_BLOCK_SUMS];
    device_read(on, sums, self->sums, sizeof sums);
    device_read(on, self->host_counts, self->counts, self->count_total * (int64_t)sizeof(int32_t));
    for (int place = 0; place < self->sum_count; place++)
        named_sums_add(total, self->metrics[place].sum, sums[place]);
}
