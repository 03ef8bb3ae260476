#include "journal.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/pulse.h"
#include "formats/run_folder.h"
#include "step_line.h"

typedef struct {
    int64_t kept_step, last_step;
} rollback;

static bool is_kept(const char *line, size_t size, rollback to) {
    static step_line quick; /* nearly all lines are of this kind */
    if (line[size - 1] == '\n' && step_line_read(&quick, line, size))
        return !(quick.step > (double)to.kept_step);
    static const char *const repeated[] = {"step", "eval", "skip", "inspect", "spike", "bad_record", "speed", "round"};
    json_t *record = line[size - 1] == '\n' ? json_loadb(line, size, JSON_ALLOW_NUL, NULL) : NULL;
    const char *event = json_get_text(record, "event");
    const int64_t step = json_get_integer(record, "step", 0);
    bool kept = record && !(text_equal(event, "done") && step == to.last_step);
    for (size_t i = 0; kept && i < COUNT(repeated); i++)
        kept = !text_equal(event, repeated[i]) || step <= to.kept_step;
    json_decref(record);
    return kept;
}

/* Returns whether any line was left out. */
static bool copy_kept(FILE *from, FILE *to, rollback back) {
    char *line = NULL;
    size_t capacity = 0;
    bool dropped = false;
    for (ssize_t size; (size = getline(&line, &capacity, from)) > 0; pulse()) {
        if (is_kept(line, (size_t)size, back))
            fwrite(line, (size_t)size, 1, to);
        else
            dropped = true;
    }
    free(line);
    return dropped;
}

static bool rewrite(const char *path, rollback back, bool always, error *err) {
    file_path draft = path_format("%s.tmp", path);
    FILE *from = fopen(path, "re"), *to = from ? fopen(draft.text, "we") : NULL;
    bool changes = to && (copy_kept(from, to, back) || always);
    bool ok = to && !ferror(from) &&
              (!changes || (fflush(to) == 0 && !ferror(to) && fsync(fileno(to)) == 0 && rename(draft.text, path) == 0));
    if (!ok)
        error_set_errno(err, ERR_SYSTEM, "rewriting %s", path);
    if (from)
        fclose(from);
    if (to)
        fclose(to);
    unlink(draft.text);
    return ok;
}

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
               json_build("{sI sI sO sO* sI}", "generation", self->stage->generation, "bytes", self->bytes, "written",
                          self->written, "next", next, "line_bytes", (int64_t)line_bytes));
}

static bool read_note(journal *self, const json_t *note, error *err) {
    const int64_t before = json_get_integer(note, "bytes", 0), after = before + json_get_integer(note, "line_bytes", 0);
    struct stat info;
    json_object_update(self->written, json_object_get(note, "written"));
    if (stat(self->path.text, &info) != 0 || info.st_size < before)
        return true;
    if (info.st_size >= after)
        json_object_update(self->written, json_object_get(note, "next"));
    return info.st_size >= after || truncate(self->path.text, before) == 0 ||
           fail_errno(err, ERR_SYSTEM, "cutting the torn last line of %s", self->path.text);
}

bool journal_open(journal *self, stage *owner, int64_t kept_step, int64_t last_step, error *err) {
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
        if (path_exists(self->path.text) && !rewrite(self->path.text, (rollback){kept_step, last_step}, false, err))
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
    if (!rewrite(self->path.text, (rollback){INT64_MAX, -1}, true, err) || !open_at_end(self, err))
        return false;
    self->spoiled = false;
    return true;
}
