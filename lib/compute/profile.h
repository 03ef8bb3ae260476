/* Time by kernel, with no profiler: between begin and end, each call of the device's table is timed, by the clock on a
 * CPU and by two marks in the stream on a GPU. It changes no result. */
#pragma once

#include "compute/device.h"

typedef struct {
    const char *kernel;
    kernel_path path; /* PATH_COUNT for a kernel that has only one */
    int64_t calls;
    double seconds;
} profile_row;

typedef struct {
    VECTOR(profile_row) rows; /* the longest first; for the caller to free */
    double seconds;
} profile_table;

void profile_begin(device *on);
/* Waits for the device, and also sets the seconds of its slow paths. A call that built or checked a library's plan
 * counts as the mean of the others in its row. */
profile_table profile_end(device *on);
