/* A progress bar for a transfer, as one live line on standard error. It shows only on a terminal. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Ready when zeroed. */
typedef struct {
    bool shown; /* is on the screen, with the cursor after it */
    int64_t first_bytes, total_bytes;
    double first_time;
} meter;

/* Draws it anew, with the speed and the time left; once all is done, it clears it. */
void meter_draw(meter *self, const char *doing, int64_t done_bytes, int64_t total_bytes);
/* Call it before printing anything else. */
void meter_clear(meter *self);
