/* A chart of the report: series by step, as inline SVG that fills its width while its text keeps its size. */
#pragma once

#include "stages/logger/history/axis.h"
#include "stages/logger/history/history.h"

enum { CHART_LINES = MAX(HISTORY_TASKS, HISTORY_WAITS) };

typedef struct {
    const char *name;
    const series *values; /* NULL ends the list */
    int colour;           /* from 0; beyond the palette's end the colours come again, dashed */
    bool dotted;          /* an evaluation, with a dot for each value */
    bool noisy;           /* the page's script smooths it */
    bool stands_out;
} chart_line;

typedef struct {
    const char *id, *title;
    unit of;
    axis_style style;
    bool leading; /* it is large, and has a lane of markers for each kind of thing that happened */
    bool is_wide; /* it is large, without those */
    chart_line lines[CHART_LINES + 1];
} chart;

/* Appends nothing if no line has a value, unless it is the leading chart and a loss was null. */
void report_chart(buffer *out, const history *past, const chart *self);
/* For the lines of several runs, which have no markers. */
void report_chart_of_runs(buffer *out, const chart *self);
/* The classes that give a line's colour to a `key`. */
figure chart_line_classes(const chart_line *line);
