/* Limits that keep one caller from taking a server's time or filling its log. They have a fixed size, and are ready
 * when zeroed. No I/O and no clock. */
#pragma once

#include "wire/link.h"

enum { RATE_LIMIT_MOST_A_SECOND = 200, RATE_LIMIT_PLACES = 64 };

typedef struct {
    uint64_t key;
    double since;
    int64_t count;
} tally_place;

typedef struct {
    tally_place idle[RATE_LIMIT_PLACES], strays[RATE_LIMIT_PLACES], logged[RATE_LIMIT_PLACES];
} rate_limit;

/* Counts a message that brought no work, and returns how many that caller has sent within the present second. */
int64_t rate_limit_count_idle(rate_limit *self, const link_caller *caller, double now);
/* Counts a short piece of no call, and returns whether refused calls explain it. Each leaves at most four. */
bool rate_limit_excuse_stray(rate_limit *self, const link_caller *caller, double now);
/* Whether to log this: once a minute for each kind of trouble from each address. */
bool rate_limit_may_log(rate_limit *self, const char *kind, const char *address, double now);
