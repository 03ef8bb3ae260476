#include "rate_limit.h"

#include "base/hash.h"

/* Counts one event of `key`, and returns the count in its period; 0 if other keys have taken all the counters. */
static int64_t count(rate_counter *counters, uint64_t key, double now, double period_seconds) {
    rate_counter *spare = NULL;
    for (rate_counter *each = counters; each < counters + RATE_LIMIT_COUNTERS; each++) {
        if (!each->count || now - each->since >= period_seconds)
            spare = each;
        else if (each->key == key)
            return ++each->count;
    }
    if (spare)
        *spare = (rate_counter){key, now, 1};
    return spare != NULL;
}

int64_t rate_limit_count_idle(rate_limit *self, const link_caller *caller, double now) {
    return count(self->idle, hash_bytes(0, caller->bytes, caller->size), now, 1);
}

bool rate_limit_allow_stray(rate_limit *self, const link_caller *caller, double now) {
    return count(self->strays, hash_bytes(0, caller->bytes, caller->size), now, 1) <=
           INT64_C(4) * RATE_LIMIT_PER_SECOND;
}

bool rate_limit_may_log(rate_limit *self, const char *kind, const char *address, double now) {
    return count(self->logged, hash_text(hash_text(0, kind), address), now, 60) == 1;
}
