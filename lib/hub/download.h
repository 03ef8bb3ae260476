/* Brings one file into the cache: under its lock, from where an earlier attempt stopped, and checked against its hash
 * before it gets its name. */
#pragma once

#include "hub/cache.h"

/* Of all the files that one bar stands for. */
typedef struct {
    int64_t done_bytes, total_bytes;
} hub_tally;

/* `entry` is the path's in the listing. Unless `insists`, a failure is not tried again. Adds the file to `tally`. */
bool hub_download(const hub_snapshot *snapshot, const char *path, const json_t *entry, bool insists, hub_tally *tally,
                  error *err);
