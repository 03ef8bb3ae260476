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

/* Readers take files in the order of their names, so `stamp` is moved past those of the earlier ones. */
static bool retire_earlier_files(const char *folder, int64_t *stamp, error *err) {
    text_list names = {0};
    bool ok = folder_list(folder, &names, err);
    EACH (name, &names) {
        if (fnmatch(NAME_START "[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9]" NAME_END, *name, 0) != 0)
            continue;
        int64_t earlier = strtoll(*name + strlen(NAME_START), NULL, 10);
        *stamp = MAX(*stamp, earlier + 1);
        ok = ok && retire(path_join(folder, *name).text, err);
    }
    text_list_free(&names);
    return ok;
}

static void add_record(tensorboard *self, const json_t *record) {
    buffer summary = {0};
    int64_t step = json_get_integer(record, "step", -1);
    if (step >= 0)
        charts_add(&summary, record);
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

bool tensorboard_open(tensorboard *self, const char *run_folder, error *err) {
    file_path folder = path_join(run_folder, "tensorboard");
    double now = clock_unix_seconds();
    int64_t stamp = (int64_t)now;
    if (!folder_make(folder.text, err) || !retire_earlier_files(folder.text, &stamp, err))
        return false;
    self->path = path_format("%s/" NAME_START "%010" PRId64 NAME_END, folder.text, stamp);
    self->descriptor = open(self->path.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (self->descriptor < 0)
        return fail_errno(err, ERR_SYSTEM, "creating %s", self->path.text);
    event_file_add_header(&self->unwritten, now);
    event_file_add_restart(&self->unwritten, now);
    self->earlier = follower_new(run_folder);
    self->behind = true;
    return tensorboard_catch_up(self, err);
}

bool tensorboard_append(tensorboard *self, const json_t *record, error *err) {
    if (!self->behind)
        add_record(self, record);
    return flush(self, err);
}
