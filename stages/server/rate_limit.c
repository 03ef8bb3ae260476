#include "rate_limit.h"

#include "base/hash.h"

/* 0 if all places are taken by others. */
static int64_t count(tally_place *places, uint64_t key, double now, double period_seconds) {
    tally_place *spare = NULL;
    for (tally_place *each = places; each < places + RATE_LIMIT_PLACES; each++) {
        if (!each->count || now - each->since >= period_seconds)
            spare = each;
        else if (each->key == key)
            return ++each->count;
    }
    if (spare)
        *spare = (tally_place){key, now, 1};
    return spare != NULL;
}

int64_t rate_limit_count_idle(rate_limit *self, const link_caller *caller, double now) {
    return count(self->idle, hash_bytes(0, caller->bytes, caller->size), now, 1);
}

bool rate_limit_excuse_stray(rate_limit *self, const link_caller *caller, double now) {
    return count(self->strays, hash_bytes(0, caller->bytes, caller->size), now, 1) <=
           INT64_C(4) * RATE_LIMIT_MOST_A_SECOND;
}

bool rate_limit_may_log(rate_limit *self, const char *kind, const char *address, double now) {
    return count(self->logged, hash_text(hash_text(0, kind), address), now, 60) == 1;
}
