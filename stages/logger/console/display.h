/* The run as it goes, on standard output: one live progress line on a terminal, and elsewhere a plain line about once a
 * second. Other records are always shown. A viewer that does not keep up misses lines; it is never waited for. */
#pragma once

#include "view.h"

typedef struct {
    view view;
    bool terminal;
    bool live_line; /* is on the screen, with the cursor after it */
    double shown_time;
} display;

display display_new(void);
void display_show(display *self, const json_t *record);
void display_close(display *self);
