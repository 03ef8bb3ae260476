/* Limits that keep one caller from taking a server's time or filling its log. They have a fixed size, and are ready
 * when zeroed. No I/O and no clock. */
#pragma once

#include "wire/link.h"

enum { RATE_LIMIT_PER_SECOND = 200, RATE_LIMIT_COUNTERS = 64 };

typedef struct {
    uint64_t key;
    double since;
    int64_t count;
} rate_counter;

typedef struct {
    rate_counter idle[RATE_LIMIT_COUNTERS], strays[RATE_LIMIT_COUNTERS], logged[RATE_LIMIT_COUNTERS];
} rate_limit;

/* Counts a message that brought no work, and returns how many that caller has sent within the present second. */
int64_t rate_limit_count_idle(rate_limit *self, const link_caller *caller, double now);
/* Counts a short piece that belongs to no queued call, and returns whether refused calls can account for it. A refused
 * call leaves at most four such pieces. */
bool rate_limit_allow_stray(rate_limit *self, const link_caller *caller, double now);
/* Whether to log this: once a minute for each kind of trouble from each address. */
bool rate_limit_may_log(rate_limit *self, const char *kind, const char *address, double now);
