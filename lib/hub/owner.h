/* The process that the hub works for: a stage, which tells its supervisor, or a command, which tells the terminal. */
#pragma once

#include "base/error.h"
#include "hub/name.h"

/* Says what is going on; `total_bytes` is 0 unless it is a transfer. Cheap, so call it from every loop. */
void hub_owner_progress(const char *doing, int64_t done_bytes, int64_t total_bytes);
/* Says the same again, to show that the process lives. */
void hub_owner_tick(void);
/* Takes the progress bar away. */
void hub_owner_rest(void);
void hub_owner_pause(double seconds);
void hub_owner_warn(const char *format, ...) PRINTF_LIKE(1);

/* The commit that the run has for this name, or NULL. */
const char *hub_owner_pinned(const hub_name *name);
/* Has the run remember it. */
void hub_owner_pin(const hub_name *name, const char *commit);
