/* Where values lie along one side of a chart, and how they are written. */
#pragma once

#include "series.h"

#include "base/text.h"

typedef enum { UNIT_PLAIN, UNIT_COUNT, UNIT_SHARE, UNIT_BYTES, UNIT_SECONDS } unit;

enum { AXIS_TICKS = 12 };

typedef struct {
    double low, high; /* never equal */
    bool logarithmic;
    int tick_count;
    double ticks[AXIS_TICKS];
} axis;

typedef enum {
    AXIS_FROM_ZERO,
    AXIS_FITTED, /* to the values; logarithmic when they span so much that a spike would flatten the rest */
} axis_style;

/* An axis that holds the values of `range`. */
axis axis_of_values(const bucket *range, axis_style style, unit of);
axis axis_of_steps(int64_t first, int64_t last);
/* From 0 to 1; what lies outside is moved to the edge. */
double axis_place(const axis *self, double value);
double axis_value(const axis *self, double place);

/* As short as it can be, for a tick. */
figure figure_brief(double value, unit of);
/* With the digits that a reader compares; NaN is "-". */
figure figure_in(double value, unit of);
/* Unix seconds in local time, by a format of strftime. */
figure figure_moment(double seconds, const char *format);
