#include "hub/cache.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hub/settings.h"

enum { LISTING_VERSION = 1, DEEPEST_FOLDER = 32 };

static file_path folder_name(const hub_name *name) {
    if (!strchr(name->id, '/'))
        return path_format("models--%s", name->id);
    return path_format("%s--%s--%s", name->is_data ? "datasets" : "models", path_folder(name->id).text,
                       path_name(name->id));
}

static file_path place(const hub_snapshot *snapshot, const char *kind, const char *name, const char *ending) {
    return path_format("%s/%s/%s/%s%s", hub_cache_root().text, folder_name(&snapshot->name).text, kind, name, ending);
}

file_path hub_cache_folder(const hub_snapshot *snapshot) {
    return place(snapshot, "snapshots", snapshot->commit, "");
}

file_path hub_cache_blob(const hub_snapshot *snapshot, const char *hash) {
    return place(snapshot, "blobs", hash, "");
}

file_path hub_cache_lock(const hub_snapshot *snapshot, const char *hash) {
    return path_format("%s/.locks/%s/%s.lock", hub_cache_root().text, folder_name(&snapshot->name).text, hash);
}

bool hub_cache_read_revision(hub_snapshot *snapshot) {
    buffer text = {0};
    error ignored;
    bool found = file_read(place(snapshot, "refs", snapshot->name.revision, "").text, &text, &ignored);
    char *commit = found ? text_trimmed(text.items, text.count) : NULL;
    found = hub_is_hash(commit, HUB_COMMIT_DIGITS);
    if (found)
        snprintf(snapshot->commit, sizeof snapshot->commit, "%s", commit);
    free(commit);
    free(text.items);
    return found;
}

/* This and the listing serve only later starts, so a failure to write them does not stop this one. */
void hub_cache_write_revision(const hub_snapshot *snapshot) {
    hub_snapshot known = *snapshot;
    if (hub_cache_read_revision(&known) && text_equal(known.commit, snapshot->commit))
        return;
    file_path path = place(snapshot, "refs", snapshot->name.revision, "");
    error ignored;
    if (folder_make(path_folder(path.text).text, &ignored))
        file_replace(path.text, snapshot->commit, HUB_COMMIT_DIGITS, true, &ignored);
}

static bool has_every_hash(const json_t *listing) {
    const char *path;
    json_t *entry;
    json_object_foreach ((json_t *)listing, path, entry)
        if (!hub_entry_hash(entry))
            return false;
    return json_is_object(listing);
}

/* What the repository keeps of this kind for the same commit. */
static file_path beside(const char *snapshot_folder, const char *kind) {
    return path_format("%s/%s/%s", path_folder(path_folder(snapshot_folder).text).text, kind,
                       path_name(snapshot_folder));
}

static json_t *read_listing(const char *snapshot_folder, const char *kind) {
    json_t *saved;
    error ignored;
    if (!json_read_file(path_format("%s.json", beside(snapshot_folder, kind).text).text, &saved, &ignored))
        return NULL;
    json_t *listing = json_object_get(saved, "files");
    bool usable = json_get_integer(saved, "format_version", 0) == LISTING_VERSION && has_every_hash(listing);
    listing = usable ? json_incref(listing) : NULL;
    json_decref(saved);
    return listing;
}

static json_t *read_either_listing(const char *snapshot_folder) {
    json_t *own = read_listing(snapshot_folder, ".gradpipe");
    return own ? own : read_listing(snapshot_folder, "trees");
}

json_t *hub_cache_read_listing(const hub_snapshot *snapshot) {
    return read_either_listing(hub_cache_folder(snapshot).text);
}

bool hub_cache_may_lack(const char *snapshot_folder, const char *path) {
    if (path_exists(path_join(snapshot_folder, path).text) ||
        path_exists(path_join(beside(snapshot_folder, ".no_exist").text, path).text))
        return false;
    json_t *listing = read_either_listing(snapshot_folder);
    const bool may_have = !listing || json_object_get(listing, path);
    json_decref(listing);
    return may_have;
}

void hub_cache_write_listing(const hub_snapshot *snapshot, const json_t *listing) {
    file_path path = place(snapshot, ".gradpipe", snapshot->commit, ".json");
    json_t *saved = json_build("{si sO}", "format_version", LISTING_VERSION, "files", listing);
    error ignored;
    /* `hf cache` takes a repository without snapshots/ for damaged. */
    if (has_every_hash(listing) && folder_make(place(snapshot, "snapshots", "", "").text, &ignored) &&
        folder_make(path_folder(path.text).text, &ignored))
        json_write_file(path.text, saved, false, &ignored);
    json_decref(saved);
}

static void add_present(const char *folder, size_t root_length, int depth, json_t *listing) {
    text_list names = {0};
    error ignored;
    folder_list(folder, &names, &ignored);
    EACH (name, &names) {
        file_path path = path_join(folder, *name);
        struct stat info;
        if (stat(path.text, &info) != 0)
            continue;
        if (S_ISREG(info.st_mode))
            json_object_set_new(listing, path.text + root_length + 1,
                                json_build("{sI}", "size", (int64_t)info.st_size));
        else if (S_ISDIR(info.st_mode) && depth < DEEPEST_FOLDER)
            add_present(path.text, root_length, depth + 1, listing);
    }
    text_list_free(&names);
}

json_t *hub_cache_list_present(const hub_snapshot *snapshot) {
    json_t *listing = json_object();
    file_path folder = hub_cache_folder(snapshot);
    add_present(folder.text, strlen(folder.text), 0, listing);
    return listing;
}

bool hub_cache_has(const hub_snapshot *snapshot, const char *path, int64_t bytes) {
    struct stat info;
    return stat(path_join(hub_cache_folder(snapshot).text, path).text, &info) == 0 && S_ISREG(info.st_mode) &&
           info.st_size == bytes;
}

bool hub_cache_link(const hub_snapshot *snapshot, const char *path, const char *hash, error *err) {
    file_path link = path_join(hub_cache_folder(snapshot).text, path), target = path_format("../../blobs/%s", hash);
    for (const char *slash = path; (slash = strchr(slash, '/')); slash++)
        target = path_format("../%s", target.text);
    if (!folder_make(path_folder(link.text).text, err))
        return false;
    unlink(link.text);
    if (symlink(target.text, link.text) == 0 || errno == EEXIST)
        return true;
    /* A file system without links gets the file itself, as it does from huggingface_hub. */
    bool has_no_links = errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS;
    return (has_no_links && rename(hub_cache_blob(snapshot, hash).text, link.text) == 0) ||
           fail_errno(err, ERR_SYSTEM, "creating %s", link.text);
}
