/* Limits that keep one caller from taking a server's time or filling its log. They have a fixed size, and are ready
 * when zeroed. No I/O and no clock. */
#pragma once

#include "wire/link.h"

enum { MANNERS_MOST_A_SECOND = 200, MANNERS_PLACES = 64 };

typedef struct {
    uint64_t key;
    double since;
    int64_t count;
} tally_place;

typedef struct {
    tally_place idle[MANNERS_PLACES], strays[MANNERS_PLACES], logged[MANNERS_PLACES];
} manners;

/* Counts a message that brought no work, and returns how many that caller has sent within the present second. */
int64_t manners_count_idle(manners *self, const link_caller *caller, double now);
/* Counts a short piece of no call, and returns whether refused calls explain it. Each leaves at most four. */
bool manners_excuse_stray(manners *self, const link_caller *caller, double now);
/* Whether to log this: once a minute for each kind of trouble from each address. */
bool manners_may_log(manners *self, const char *kind, const char *address, double now);
