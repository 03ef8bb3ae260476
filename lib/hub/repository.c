#include "hub/repository.h"

#include "hub/download.h"
#include "hub/owner.h"
#include "hub/settings.h"

static VECTOR(hub_repository *) opened;

static void cut_off(hub_repository *self, const error *cause) {
    self->is_cut_off = true;
    self->cause = *cause;
}

/* An error of the hub's own already says all; only offline mode needs to be told what is missing. */
static bool fail_uncached(const hub_repository *self, const char *what, error *err) {
    if (!hub_offline_variable() && self->cause.kind == ERR_INPUT)
        return fail(err, ERR_INPUT, "%s", self->cause.text);
    return fail(err, self->cause.kind, "%s is not in the hub's cache %s, and %s", what, hub_cache_root().text,
                self->cause.text);
}

static bool find_commit(hub_repository *self, error *err) {
    hub_snapshot *snapshot = &self->snapshot, cached = *snapshot;
    const hub_name *name = &snapshot->name;
    const char *fixed = hub_is_hash(name->revision, HUB_COMMIT_DIGITS) ? name->revision : hub_owner_pinned(name);
    if (fixed) {
        memcpy(snapshot->commit, fixed, sizeof snapshot->commit);
        return true;
    }
    bool is_cached = hub_cache_read_revision(&cached);
    self->is_current = !self->is_cut_off && hub_api_resolve(snapshot, !is_cached, err);
    if (self->is_current)
        return true;
    if (!self->is_cut_off)
        cut_off(self, err);
    *snapshot = cached;
    return is_cached || fail_uncached(self, path_format("%s@%s", name->id, name->revision).text, err);
}

static bool find_listing(hub_repository *self, error *err) {
    const hub_snapshot *snapshot = &self->snapshot;
    self->listing = hub_cache_read_listing(snapshot);
    if (self->listing)
        return true;
    bool is_cached = path_is_folder(hub_cache_folder(snapshot).text);
    if (!self->is_cut_off && hub_api_list(snapshot, !is_cached, &self->listing, err)) {
        hub_cache_write_listing(snapshot, self->listing);
        return true;
    }
    if (!self->is_cut_off)
        cut_off(self, err);
    if (!is_cached)
        return fail_uncached(self, path_format("%s@%s", snapshot->name.id, snapshot->commit).text, err);
    self->listing = hub_cache_list_present(snapshot);
    self->lists_only_present = true;
    return true;
}

static bool is_same_name(const hub_name *a, const hub_name *b) {
    return a->is_data == b->is_data && text_equal(a->id, b->id) && text_equal(a->revision, b->revision);
}

bool hub_repository_open(const hub_name *name, hub_repository **out, error *err) {
    EACH (each, &opened)
        if (is_same_name(&(*each)->snapshot.name, name)) {
            *out = *each;
            return true;
        }
    hub_repository *self = NEW(hub_repository);
    self->snapshot.name = *name;
    self->is_cut_off = hub_offline_variable() != NULL;
    if (self->is_cut_off)
        error_set(&self->cause, ERR_INPUT, "%s forbids downloads", hub_offline_variable());
    if (!find_commit(self, err) || !find_listing(self, err)) {
        if (hub_owner_pinned(name))
            error_prefix(err, "the run began with commit %.7s of %s, as its pins.json says", self->snapshot.commit,
                         name->id);
        free(self);
        return false;
    }
    hub_owner_pin(name, self->snapshot.commit);
    PUSH(&opened, *out = self);
    return true;
}

bool hub_repository_lists(const hub_repository *self, const char *path) {
    return json_object_get(self->listing, path) != NULL;
}

static int64_t listed_bytes(const hub_repository *self, const char *path) {
    return json_get_integer(json_object_get(self->listing, path), "size", -1);
}

/* `missing` borrows from `paths`. */
static bool find_missing(const hub_repository *self, const text_list *paths, text_list *missing, hub_tally *tally,
                         error *err) {
    EACH (path, paths) {
        if (!hub_is_safe_path(*path))
            return fail(err, ERR_INPUT, "%s has a file whose name is not safe to write: %s", self->snapshot.name.id,
                        *path);
        if (hub_cache_has(&self->snapshot, *path, listed_bytes(self, *path)))
            continue;
        PUSH(missing, *path);
        if (hub_entry_hash(json_object_get(self->listing, *path)))
            tally->total_bytes += listed_bytes(self, *path);
    }
    return true;
}

static bool fetch_one(hub_repository *self, const char *path, bool is_needed, hub_tally *tally, error *err) {
    file_path what = path_format("%s of %s", path, self->snapshot.name.id);
    if (self->is_cut_off)
        return !is_needed || fail_uncached(self, what.text, err);
    /* Where the hub has not been heard from, it may well be down, and a spare file is not worth the wait. */
    bool insists = is_needed || self->is_current || tally->done_bytes > 0;
    if (hub_download(&self->snapshot, path, json_object_get(self->listing, path), insists, tally, err))
        return true;
    error_prefix(err, "downloading %s", what.text);
    if (!insists)
        cut_off(self, err);
    return !insists;
}

bool hub_repository_fetch(hub_repository *self, const text_list *needed, const text_list *spare, error *err) {
    text_list missing = {0};
    hub_tally tally = {0};
    bool ok = find_missing(self, needed, &missing, &tally, err);
    size_t needed_count = missing.count;
    ok = ok && find_missing(self, spare, &missing, &tally, err);
    for (size_t i = 0; ok && i < missing.count; i++)
        ok = fetch_one(self, missing.items[i], i < needed_count, &tally, err);
    hub_owner_rest();
    free(missing.items);
    return ok;
}

void hub_repository_settle(hub_repository *self, bool is_usable) {
    hub_snapshot cached = self->snapshot;
    if (self->is_current && (is_usable || !hub_cache_read_revision(&cached)))
        hub_cache_write_revision(&self->snapshot);
    if (!self->is_cut_off || self->has_warned || hub_offline_variable())
        return;
    hub_owner_warn("using the cached copy of %s (commit %.7s): %s", self->snapshot.name.id, self->snapshot.commit,
                   self->cause.text);
    self->has_warned = true;
}
