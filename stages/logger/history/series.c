#include "series.h"

#include <math.h>
#include <string.h>

void bucket_merge(bucket *into, const bucket *other) {
    into->first_step = MIN(into->first_step, other->first_step);
    into->last_step = MAX(into->last_step, other->last_step);
    if (!other->count)
        return;
    into->low = into->count ? MIN(into->low, other->low) : other->low;
    into->high = into->count ? MAX(into->high, other->high) : other->high;
    into->sum += other->sum;
    into->count += other->count;
}

static void coarsen(series *self) {
    bucket *all = self->buckets.items;
    size_t kept = 1;
    self->shift++;
    for (size_t i = 1; i < self->buckets.count; i++) {
        if (all[i].first_step >> self->shift == all[kept - 1].first_step >> self->shift)
            bucket_merge(&all[kept - 1], &all[i]);
        else
            all[kept++] = all[i];
    }
    self->buckets.count = kept;
}

void series_add(series *self, int64_t step, double value) {
    CHECK(step >= 0);
    const double limit = 1e100; /* beyond any float32, and far from overflowing a sum or an axis */
    bucket added = {.first_step = step, .last_step = step, .count = isfinite(value) != 0};
    if (added.count)
        added.sum = added.low = added.high = MAX(-limit, MIN(value, limit));
    self->count += added.count;
    self->last = added.count ? added.sum : NAN;
    size_t at = self->buckets.count;
    while (at && self->buckets.items[at - 1].first_step >> self->shift > step >> self->shift)
        at--;
    if (at && self->buckets.items[at - 1].first_step >> self->shift == step >> self->shift) {
        bucket_merge(&self->buckets.items[at - 1], &added);
        return;
    }
    RESERVE(&self->buckets, 1);
    memmove(self->buckets.items + at + 1, self->buckets.items + at, (self->buckets.count++ - at) * sizeof added);
    self->buckets.items[at] = added;
    while (self->buckets.count > SERIES_BUCKETS)
        coarsen(self);
}

void series_free(series *self) {
    free(self->buckets.items);
}

bucket series_total(const series *self) {
    bucket total = {.first_step = INT64_MAX};
    EACH (each, &self->buckets)
        bucket_merge(&total, each);
    return total;
}
