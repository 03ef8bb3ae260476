#include "journal.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "formats/run/run_folder.h"

static bool open_at_end(journal *self, error *err) {
    const int descriptor = open(self->path.text, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return fail_errno(err, ERR_SYSTEM, "opening %s", self->path.text);
    if (self->descriptor >= 0)
        close(self->descriptor);
    self->descriptor = descriptor;
    self->bytes = lseek(descriptor, 0, SEEK_END);
    return folder_sync(self->stage->folder, err);
}

/* `next` is what the line of `line_bytes` that is about to be written will add to the table. */
static void leave_note(journal *self, json_t *next, size_t line_bytes) {
    stage_keep(self->stage, "journal",
               json_build("{sI sI sI sO sO* sI}", "generation", self->stage->generation, "bytes", self->bytes,
                          "highest_step", self->highest_step, "written", self->written, "next", next, "line_bytes",
                          (int64_t)line_bytes));
}

static bool read_note(journal *self, const json_t *note, error *err) {
    const int64_t before = json_get_integer(note, "bytes", 0), after = before + json_get_integer(note, "line_bytes", 0);
    struct stat info;
    self->highest_step = json_get_integer(note, "highest_step", INT64_MAX);
    json_object_update(self->written, json_object_get(note, "written"));
    if (stat(self->path.text, &info) != 0 || info.st_size < before)
        return true;
    if (info.st_size >= after)
        json_object_update(self->written, json_object_get(note, "next"));
    return info.st_size >= after || truncate(self->path.text, before) == 0 ||
           fail_errno(err, ERR_SYSTEM, "cutting the torn last line of %s", self->path.text);
}

bool journal_open(journal *self, stage *owner, rollback to, error *err) {
    json_decref(self->written); /* of an earlier try */
    if (self->stage && self->descriptor >= 0)
        close(self->descriptor);
    *self = (journal){owner, path_join(owner->folder, RUN_METRICS), -1, .written = json_object()};
    const json_t *note = json_object_get(owner->kept, "journal");
    if (note && !read_note(self, note, err))
        return false;
    if (json_get_integer(note, "generation", -1) != owner->generation) {
        json_t *lasting = json_build("{sO*}", SUPERVISOR_SOURCE, json_object_get(self->written, SUPERVISOR_SOURCE));
        json_decref(self->written);
        self->written = lasting;
        self->highest_step = -1;
        if (path_exists(self->path.text) && !rollback_apply(owner->folder, to, &self->highest_step, err))
            return false;
    }
    if (!open_at_end(self, err))
        return false;
    leave_note(self, NULL, 0);
    return true;
}

bool journal_has(const journal *self, const char *source, const json_t *place) {
    const json_t *last = json_object_get(self->written, source);
    const int64_t have = json_get_integer(last, "incarnation", 0), want = json_get_integer(place, "incarnation", 0);
    return have > want ||
           (have == want && json_get_integer(last, "sequence", 0) >= json_get_integer(place, "sequence", 0));
}

static bool write_line(journal *self, const buffer *line, error *err) {
    self->torn = (self->torn && ftruncate(self->descriptor, self->bytes) != 0) ||
                 !descriptor_write(self->descriptor, line->items, line->count);
    if (self->torn)
        return fail_errno(err, ERR_SYSTEM, "writing %s", self->path.text);
    self->bytes += (int64_t)line->count;
    return true;
}

bool journal_append(journal *self, const char *source, const json_t *event, bool *fresh, error *err) {
    *fresh = false;
    if (journal_has(self, source, event))
        return true;
    const char *once = json_get_text(event, "once"),
               *last_once = json_get_text(json_object_get(self->written, source), "once");
    buffer line = {0};
    *fresh = !text_equal(once, last_once);
    if (*fresh) {
        json_append(&line, json_object_get(event, "record"), 0);
        buffer_append(&line, "\n", 1);
        const int64_t step = rollback_step_of(json_object_get(event, "record"));
        self->highest_step = MAX(self->highest_step, step);
    }
    json_t *next = json_build("{s{sI sI ss*}}", source, "incarnation", json_get_integer(event, "incarnation", 0),
                              "sequence", json_get_integer(event, "sequence", 0), "once", once ? once : last_once);
    leave_note(self, next, line.count);
    const bool ok = write_line(self, &line, err);
    if (ok)
        json_object_update(self->written, next);
    json_decref(next);
    free(line.items);
    return ok;
}

bool journal_sync(journal *self, error *err) {
    if (!self->spoiled && fdatasync(self->descriptor) == 0)
        return true;
    self->spoiled = true;
    if (!rollback_renew(self->stage->folder, err) || !open_at_end(self, err))
        return false;
    self->spoiled = false;
    return true;
}
