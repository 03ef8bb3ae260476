/* Which stage holds a run back. */
#pragma once

#include "formats/run/run_manifest.h"
#include "history.h"
#include "run_status.h"

typedef struct {
    const char *stage; /* a process's name, borrowed; NULL if none holds the run back */
    char text[512];    /* a sentence, not yet printable; empty if there is nothing to go by */
} bottleneck;

/* Of a live run, at this moment: a wait under way, else the last seconds' steps. */
bottleneck bottleneck_now(const history *past, const run_status *now, const run_manifest *plan);
/* Over all its steps. */
bottleneck bottleneck_overall(const history *past, const run_manifest *plan);
