#include "tensorboard.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "charts.h"
#include "event_file.h"

#define NAME_START "events.out.tfevents."
#define NAME_END ".gradpipe"

enum { EMPTIED_KEPT_SECONDS = 3600, RECORDS_AT_ONCE = 200 };

/* A TensorBoard that is reading the file would never move on if it vanished, so it is emptied now, and removed by a
 * later start. */
static bool retire(const char *path, error *err) {
    struct stat info;
    if (lstat(path, &info) != 0 || !S_ISREG(info.st_mode))
        return true;
    if (info.st_size > EVENT_FILE_HEADER_BYTES)
        return truncate(path, EVENT_FILE_HEADER_BYTES) == 0 || fail_errno(err, ERR_SYSTEM, "emptying %s", path);
    if (clock_unix_seconds() - (double)info.st_mtime > EMPTIED_KEPT_SECONDS)
        unlink(path);
    return true;
}

static file_path event_file_path(const char *folder, int64_t stamp) {
    return path_format("%s/" NAME_START "%010" PRId64 NAME_END, folder, stamp);
}

/* Retires all of gradpipe's event files but the newest, and gives that one's stamp; -1 if there is none. */
static bool retire_older_files(const char *folder, int64_t *newest, error *err) {
    text_list names = {0};
    bool ok = folder_list(folder, &names, err);
    *newest = -1;
    EACH (name, &names) {
        if (fnmatch(NAME_START "[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9]" NAME_END, *name, 0) != 0)
            continue;
        ok = ok && (*newest < 0 || retire(event_file_path(folder, *newest).text, err));
        *newest = strtoll(*name + strlen(NAME_START), NULL, 10);
    }
    text_list_free(&names);
    return ok;
}

static void add_record(tensorboard *self, const json_t *record) {
    buffer summary = {0};
    int64_t step = json_get_integer(record, "step", -1);
    if (step >= 0)
        charts_add(&summary, record);
    if (step >= 0 && text_equal(json_get_text(record, "event"), "start"))
        charts_add_settings(&summary, path_folder(path_folder(self->path.text).text).text,
                            json_get_figure(record, "time"));
    if (summary.count)
        event_file_add_summary(&self->unwritten, json_get_figure(record, "time"), step, &summary);
    free(summary.items);
}

static bool flush(tensorboard *self, error *err) {
    bool ok = descriptor_write(self->descriptor, self->unwritten.items, self->unwritten.count) ||
              fail_errno(err, ERR_SYSTEM, "writing %s", self->path.text);
    self->unwritten.count = 0;
    return ok;
}

bool tensorboard_catch_up(tensorboard *self, error *err) {
    if (follower_is_stale(&self->earlier)) { /* the journal has been written anew */
        follower fresh = follower_new(path_folder(self->earlier.path.text).text);
        fresh.offset = self->earlier.offset;
        follower_free(&self->earlier);
        self->earlier = fresh;
    }
    for (int count = 0; self->behind && count < RECORDS_AT_ONCE; count++) {
        size_t size;
        const char *line = follower_next(&self->earlier, &size);
        json_t *record = line ? json_loadb(line, size, JSON_ALLOW_NUL, NULL) : NULL;
        add_record(self, record);
        json_decref(record);
        self->behind = line != NULL;
    }
    const bool ok = follower_check(&self->earlier, err) && flush(self, err);
    if (!self->behind)
        follower_free(&self->earlier);
    return ok;
}

/* The newest bookmark that matches the start of this event file; else an empty one. */
static bookmark find_bookmark(const char *run_folder, const char *path) {
    const bookmark_list marks = bookmarks_read(run_folder);
    for (size_t i = 0; i < marks.count; i++)
        if (prefix_is_of(&marks.items[i].charts, path))
            return marks.items[i];
    return (bookmark){0};
}

static bool open_file(tensorboard *self, file_path path, int flags, error *err) {
    self->path = path;
    self->descriptor = open(path.text, O_WRONLY | O_APPEND | O_CLOEXEC | flags, 0666);
    return self->descriptor >= 0 || fail_errno(err, ERR_SYSTEM, "opening %s", path.text);
}

/* A reader cannot be told to go back within a file, so a new one takes the place of `last`, with its first
 * `kept_bytes`. Every file starts by having the reader forget the earlier ones. */
static bool start_file(tensorboard *self, file_path path, const char *last, int64_t kept_bytes, error *err) {
    if (kept_bytes == 0) {
        event_file_add_header(&self->unwritten, clock_unix_seconds());
        event_file_add_restart(&self->unwritten, clock_unix_seconds());
        return retire(last, err) && open_file(self, path, O_CREAT | O_EXCL, err);
    }
    if (!open_file(self, path, O_CREAT | O_EXCL, err))
        return false;
    if (!prefix_copy(last, kept_bytes, self->descriptor) || fdatasync(self->descriptor) != 0)
        return fail_errno(err, ERR_SYSTEM, "writing %s", path.text);
    return retire(last, err);
}

bool tensorboard_open(tensorboard *self, const char *run_folder, error *err) {
    const file_path folder = path_join(run_folder, "tensorboard");
    int64_t stamp;
    if (!folder_make(folder.text, err) || !retire_older_files(folder.text, &stamp, err))
        return false;
    const int64_t now = (int64_t)clock_unix_seconds();
    /* Readers take files in the order of their names. */
    const file_path last = event_file_path(folder.text, stamp),
                    next = event_file_path(folder.text, MAX(now, stamp + 1));
    const bookmark known = find_bookmark(run_folder, last.text);
    struct stat info;
    const bool carries_on = known.charts.bytes > 0 && lstat(last.text, &info) == 0 && S_ISREG(info.st_mode) &&
                            info.st_size == known.charts.bytes;
    if (!(carries_on ? open_file(self, last, 0, err) : start_file(self, next, last.text, known.charts.bytes, err)))
        return false;
    self->earlier = follower_new(run_folder);
    self->earlier.offset = known.records.bytes;
    self->behind = true;
    return tensorboard_catch_up(self, err);
}

bool tensorboard_append(tensorboard *self, const json_t *record, error *err) {
    if (!self->behind)
        add_record(self, record);
    return flush(self, err);
}

bool tensorboard_sync(tensorboard *self, file_prefix *synced, error *err) {
    *synced = (file_prefix){0};
    if (self->behind)
        return true;
    if (fdatasync(self->descriptor) != 0)
        return fail_errno(err, ERR_SYSTEM, "writing %s", self->path.text);
    *synced = prefix_of(self->path.text, lseek(self->descriptor, 0, SEEK_END));
    return true;
}
