/* A speed test's result: the medians of the figures of the steps after warm-up. */
#pragma once

#include "base/json.h"
#include "base/memory.h"

enum { SPEED_FIGURES = 12 };

/* Ready when zeroed. */
typedef struct {
    int64_t steps_seen;
    VECTOR(double) figures[SPEED_FIGURES];
} speed_meter;

/* Takes in the fields of a `step` record, unless it is among the first `warmup` that this process has seen. */
void speed_note(speed_meter *self, const json_t *step, int64_t warmup);
/* The fields of a `speed` record; NULL if no step was measured. */
json_t *speed_record(speed_meter *self, int64_t step);
