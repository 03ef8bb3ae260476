/* A repository at one commit: which commit that is, what it holds, and when the cache must stand in for the hub. */
#pragma once

#include "hub/cache.h"

typedef struct {
    hub_snapshot snapshot;
    json_t *listing;
    bool lists_only_present; /* the listing is what the cache happens to hold */

    /* The module's own. */
    bool is_current; /* the hub has just named this commit for the revision */
    bool is_cut_off; /* the hub is not asked again, because of `cause` */
    bool has_warned;
    error cause;
} hub_repository;

/* The commit is the one that was typed, else the run's, else the hub's, else the cache's. The repository lives as long
 * as the process, and the same name gives it again. */
bool hub_repository_open(const hub_name *name, hub_repository **out, error *err);

bool hub_repository_lists(const hub_repository *self, const char *path);

/* Makes sure that the listed files `needed` are in the snapshot's folder, and `spare` too unless the hub is cut off. */
bool hub_repository_fetch(hub_repository *self, const text_list *needed, const text_list *spare, error *err);

/* Call it once a fetch has succeeded. The cache's record of the revision moves to this commit; unless `is_usable`, only
 * if it has none, so that an interrupted update leaves the older snapshot for use offline. */
void hub_repository_settle(hub_repository *self, bool is_usable);
