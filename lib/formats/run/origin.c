#include "formats/run/origin.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/pulse.h"
#include "formats/model_folder.h"
#include "formats/run/checkpoint.h"
#include "formats/run/run_folder.h"
#include "hub/hub.h"
#include "wire/stage.h"

#define SOURCE_NOTE "source.txt"

enum { MOST_ATTEMPTS = 20, LOCK_PAUSE_US = 5000, LINKED_FROM_BYTES = 1 << 20 };

static stage *joined;
static text_list followed; /* run folders */

void origin_join(stage *owner) {
    joined = owner->folder ? owner : NULL;
}

static bool has_stamp(const char *folder) {
    return path_exists(path_join(folder, FINAL_STAMP).text);
}

/* The run that `path` would belong to. */
static file_path run_around(const char *path) {
    return path_join(path, checkpoint_is(path) ? "../.." : has_stamp(path) ? ".." : ".");
}

void origin_follow(const char *path) {
    const file_path run = run_around(path);
    if (!path_exists(path_join(run.text, RUN_PINS).text))
        return;
    json_t *pins = run_pins(run.text);
    hub_add_pins(pins);
    json_decref(pins);
    if (joined)
        PUSH(&followed, text_copy(run.text));
}

/* It needs no file to be there, and so is the same after one is deleted. */
static file_path absolute_name(const char *typed) {
    file_path path = path_expand(typed), here;
    if (*path.text == '/' || !getcwd(here.text, sizeof here.text))
        return path;
    return path_join(here.text, path.text + (text_starts(path.text, "./") ? strlen("./") : 0));
}

/* A name is pinned twice: as it is typed, which holds when the project's folder moves, and in full, which holds when
 * the command is given from elsewhere. */
static bool find_pinned(const char *run, const json_t *pins, const char *name, file_path *out) {
    const char *kept = json_get_text(pins, path_expand(name).text);
    kept = kept ? kept : json_get_text(pins, absolute_name(name).text);
    if (!kept || !text_starts(kept, RUN_ORIGIN "/") || !path_is_folder(path_join(run, kept).text))
        return false;
    *out = path_join(run, kept);
    return true;
}

static void pin(const char *name, const char *kept) {
    const file_path names[] = {path_expand(name), absolute_name(name)};
    const file_path value = path_format(RUN_ORIGIN "/%s/%s", path_name(path_folder(kept).text), path_name(kept));
    for (size_t i = 0; i < COUNT(names); i++)
        stage_tell(joined, message_new("pin", 0,
                                       json_build("{so so}", "name", json_text(names[i].text), "value",
                                                  json_text(value.text))));
}

static file_path entry_of(const char *name) {
    const file_path whole = absolute_name(name);
    const char *last = path_name(whole.text);
    const int plain = (int)strspn(last, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-");
    return path_format("%s/" RUN_ORIGIN "/%.*s-%s", joined->folder, MIN(plain, 40), last,
                       hash_hex(hash_text(0, whole.text)).text);
}

static bool find_in_entry(const char *entry, file_path *out) {
    text_list names = {0};
    bool found = false;
    folder_list(entry, &names, &(error){0});
    EACH (name, &names)
        if (path_is_folder(path_join(entry, *name).text)) {
            *out = path_join(entry, *name);
            found = true;
        }
    text_list_free(&names);
    return found;
}

bool origin_recall(const char *typed, file_path *out) {
    if (!joined)
        return false;
    if (find_pinned(joined->folder, json_object_get(joined->hello, "pins"), typed, out))
        return true;
    if (!stage_command_is(joined, "run") || !find_in_entry(entry_of(typed).text, out))
        return false;
    pin(typed, out->text);
    return true;
}

static bool is_named_as_kept(const char *folder) {
    return text_equal(path_name(path_folder(path_folder(folder).text).text), RUN_ORIGIN);
}

bool origin_source(const char *folder, file_path *out) {
    const file_path entry = path_folder(folder);
    buffer note = {0};
    const bool is_kept = is_named_as_kept(folder) &&
                         file_check_regular(path_join(entry.text, SOURCE_NOTE).text, &(error){0}) &&
                         file_read(path_join(entry.text, SOURCE_NOTE).text, &note, &(error){0}) && note.count > 1;
    if (is_kept)
        *out = path_format("%.*s", (int)note.count - 1, note.items);
    free(note.items);
    return is_kept;
}

static bool is_same_file(const struct stat *one, const char *path) {
    struct stat other;
    return stat(path, &other) == 0 && one->st_dev == other.st_dev && one->st_ino == other.st_ino;
}

/* A link shares an edit. Nobody edits a checkpoint's tensors, and its index would tell. */
static bool is_large_tensor_file(const char *path, int64_t bytes) {
    return bytes >= LINKED_FROM_BYTES && text_ends(path, ".safetensors");
}

/* Closes `entry` to those who cannot reach `source`, a real path. The folders above both guard the entry already. */
static bool restrict_as_source(const char *entry, file_path source, error *err) {
    struct stat own, info;
    file_path real;
    if (stat(entry, &own) != 0 || !realpath(entry, real.text))
        return fail_errno(err, ERR_SYSTEM, "%s", entry);
    mode_t mode = own.st_mode & ALLPERMS;
    for (; !text_starts(real.text, path_join(source.text, "").text); source = path_folder(source.text)) {
        if (stat(source.text, &info) != 0)
            return fail_errno(err, ERR_INPUT, "%s", source.text);
        if (!(info.st_mode & S_IXOTH))
            mode &= ~(mode_t)S_IRWXO;
        if (!(info.st_mode & (info.st_gid == own.st_gid ? S_IXGRP : S_IXOTH)))
            mode &= ~(mode_t)S_IRWXG;
    }
    return mode == (own.st_mode & ALLPERMS) || chmod(entry, mode) == 0 ||
           fail_errno(err, ERR_SYSTEM, "making %s private", entry);
}

/* A run moves a folder away before it removes anything from it. So one that is still in its place afterwards was copied
 * whole; *has_moved says that it was not. */
static bool fill_entry(const char *draft, const char *folder, bool *has_moved, error *err) {
    const int held = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC); /* so that its inode is not used again */
    struct stat before;
    file_path real, source;
    bool ok = (held >= 0 && fstat(held, &before) == 0 && realpath(folder, real.text)) ||
              fail_errno(err, ERR_INPUT, "%s", folder);
    *has_moved = !ok && err->system_cause == ENOENT;
    if (ok) {
        const file_path note = path_format("%s\n", origin_source(real.text, &source) ? source.text : real.text);
        ok = folder_copy(folder, path_join(draft, path_name(real.text)).text,
                         checkpoint_is(folder) ? is_large_tensor_file : NULL, err) &&
             restrict_as_source(draft, real, err) &&
             file_replace(path_join(draft, SOURCE_NOTE).text, note.text, strlen(note.text), true, err);
        *has_moved = !is_same_file(&before, folder);
    }
    if (held >= 0)
        close(held);
    return ok && (!*has_moved || fail(err, ERR_INPUT, "%s was replaced while it was being read", folder));
}

/* Of two that race, the first to rename its draft decides for both. */
static bool make_entry(const char *entry, const char *path, error *err) {
    const file_path origins = path_folder(entry);
    file_path draft = path_format("%s/.%s.XXXXXX", origins.text, path_name(entry));
    if (!mkdtemp(draft.text))
        return fail_errno(err, ERR_SYSTEM, "creating a folder in %s", origins.text);
    const file_path filled = path_join(draft.text, "entry");
    bool ok = false, has_moved = true;
    for (int attempt = 0; !ok && has_moved && attempt < MOST_ATTEMPTS; attempt++) {
        model_location found;
        folder_remove(filled.text);
        has_moved = false;
        ok = model_locate_on_disk(path, &found, err) && fill_entry(filled.text, found.folder.text, &has_moved, err);
    }
    ok = ok && (rename(filled.text, entry) == 0 || path_is_folder(entry) ||
                fail_errno(err, ERR_SYSTEM, "creating %s", entry));
    folder_remove(draft.text);
    return ok && folder_sync(origins.text, err);
}

/* The lock only spares the others the work, so a file system without one will do. */
static bool keep(const char *name, const char *path, file_path *out, error *err) {
    const file_path entry = entry_of(name), origins = path_folder(entry.text);
    if (!folder_make(origins.text, err))
        return false;
    const int lock = open(origins.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    for (; flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK; pulse())
        usleep(LOCK_PAUSE_US);
    const bool ok = path_is_folder(entry.text) || make_entry(entry.text, path, err);
    if (lock >= 0)
        close(lock);
    return ok && (origin_recall(name, out) ||
                  fail(err, ERR_INPUT, "%s should hold what the run started from, and is empty", entry.text));
}

static bool is_kept_here(const char *path) {
    struct stat origins;
    return stat(path_join(joined->folder, RUN_ORIGIN).text, &origins) == 0 &&
           is_same_file(&origins, path_join(path, "../..").text);
}

static bool belongs_to_a_run(const char *path) {
    return run_folder_is(path) || checkpoint_is(path) || (has_stamp(path) && run_folder_is(run_around(path).text)) ||
           origin_source(path, &(file_path){""});
}

/* A name such as `latest` may have been moved on to the very run that pinned it, and then means that run. */
static bool find_followed(const char *name, file_path *out) {
    struct stat named = {0};
    stat(run_around(path_expand(name).text).text, &named);
    bool found = false;
    EACH (run, &followed) {
        if (is_same_file(&named, *run))
            continue;
        json_t *pins = run_pins(*run);
        found = found || find_pinned(*run, pins, name, out);
        json_decref(pins);
    }
    return found;
}

bool origin_is_pinned(const char *typed) {
    file_path kept;
    return origin_recall(typed, &kept) || find_followed(typed, &kept);
}

/* `path` is where `name` leads, unless a run has pinned it. */
static bool resolve(const char *name, file_path path, file_path *out, error *err) {
    if (origin_recall(name, out))
        return true;
    find_followed(name, &path);
    *out = path;
    if (!joined || !stage_command_is(joined, "run") || !belongs_to_a_run(path.text) || is_kept_here(path.text))
        return true;
    return keep(name, path.text, out, err);
}

bool origin_resolve(const char *typed, file_path *out, error *err) {
    return resolve(typed, path_expand(typed), out, err);
}

/* Where `run` has the kept folder `named`. */
static bool find_in_run(const char *run, const char *named, file_path *out) {
    const file_path entry = path_folder(named);
    const file_path there = path_format("%s/" RUN_ORIGIN "/%s/%s", run, path_name(entry.text), path_name(named));
    if (!path_is_folder(there.text))
        return false;
    *out = there;
    return true;
}

bool origin_resolve_base(const char *adapter_folder, const char *named, const char *source, file_path *out,
                         error *err) {
    file_path path = path_expand(named);
    if (!is_named_as_kept(named))
        return resolve(named, path, out, err);
    bool found = find_in_run(run_around(adapter_folder).text, named, &path);
    EACH (run, &followed)
        found = found || find_in_run(*run, named, &path);
    if (source && !path_exists(path.text) && path_exists(source))
        path = path_format("%s", source);
    return resolve(named, path, out, err);
}
