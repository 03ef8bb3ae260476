/* The run as it goes, on standard output. A terminal gets a table: some steps stay, and the last row shows the newest.
 * Anything else gets a plain line about once a second. Other records are always shown. A viewer that does not keep up
 * misses lines; it is never waited for. */
#pragma once

#include "listing.h"

typedef struct {
    view view;
    bool is_terminal, can_overwrite;
    listing table;
    step_line figures;
    json_t *newest_step; /* unless it is on the screen to stay */
    bool live_row;       /* is on the screen, with the cursor after it */
    double shown_time;
} display;

display display_new(void);
void display_show(display *self, const json_t *record);
void display_close(display *self);
