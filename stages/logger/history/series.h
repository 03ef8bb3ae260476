/* A figure by step, in bounded memory: as it grows, neighbouring steps share a bucket. A bucket keeps its extremes, so
 * a spike of one step in a million still shows. */
#pragma once

#include "base/memory.h"

enum { SERIES_BUCKETS = 600 };

typedef struct {
    int64_t first_step, last_step;
    int64_t count; /* of finite values; without one, the rest means nothing */
    double sum, low, high;
} bucket;

/* Ready when zeroed. */
typedef struct {
    VECTOR(bucket) buckets; /* in the order of their steps */
    int shift;              /* a bucket spans at most 2^shift steps */
    int64_t count;          /* of finite values */
    double last;            /* the newest value, which may be NaN */
} series;

/* A value that is not finite leaves a gap. `step` must not be negative. */
void series_add(series *self, int64_t step, double value);
void series_free(series *self);
/* All of it, as one bucket. */
bucket series_total(const series *self);

void bucket_merge(bucket *into, const bucket *other);

static inline double bucket_mean(const bucket *self) {
    return self->sum / (double)self->count;
}

static inline double bucket_middle(const bucket *self) {
    return (double)(self->first_step + self->last_step) / 2;
}
