/* Time, in seconds. */
#pragma once

#include <time.h>

static inline double clock_read(clockid_t which) {
    struct timespec now;
    clock_gettime(which, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* For durations. */
static inline double clock_seconds(void) {
    return clock_read(CLOCK_MONOTONIC);
}

/* For records. */
static inline double clock_unix_seconds(void) {
    return clock_read(CLOCK_REALTIME);
}
