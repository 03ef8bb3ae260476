#include "rollback.h"

#include <stdio.h>
#include <unistd.h>

#include "base/pulse.h"
#include "bookmarks.h"
#include "formats/run/run_folder.h"
#include "stages/logger/history/step_line.h"

typedef struct {
    file_path path;
    FILE *from;
    rollback to;
    int64_t highest_step; /* of the lines so far that stay */
    char *line;
    size_t capacity;
    step_line figures;
} line_filter;

int64_t rollback_step_of(const json_t *record) {
    static const char *const repeated[] = {"step",       "eval",  "skip",  "inspect", "profile", "spike",
                                           "bad_record", "speed", "round", "done",    "experts", "sample"};
    /* It stands after its step's checkpoint, since a start from there decides anew whether the run finishes. */
    if (text_equal(json_get_text(record, "event"), "finish"))
        return whole_number(json_get_figure(record, "step")) + 1;
    for (size_t i = 0; i < COUNT(repeated); i++)
        if (text_equal(json_get_text(record, "event"), repeated[i]))
            return whole_number(json_get_figure(record, "step"));
    return -1;
}

static bool line_stays(line_filter *self, size_t size) {
    if (self->line[size - 1] != '\n')
        return false;
    const bool is_step = step_line_read(&self->figures, self->line, size);
    json_t *record = is_step ? NULL : json_loadb(self->line, size, JSON_ALLOW_NUL, NULL);
    const int64_t step = is_step ? whole_number(self->figures.step) : rollback_step_of(record);
    if (text_equal(json_get_text(record, "event"), "finish") && step > self->to.kept_step)
        self->to.last_step = step - 1; /* the ending that follows it goes with it */
    /* These records follow the last checkpoint, so they are written again if the run ends at that step again. */
    const bool is_done = text_equal(json_get_text(record, "event"), "done") || json_object_get(record, "best_step");
    const bool stays = (is_step || record) && (is_done ? step != self->to.last_step : step <= self->to.kept_step);
    json_decref(record);
    self->highest_step = stays ? MAX(self->highest_step, step) : self->highest_step;
    return stays;
}

/* 0 at the end, or on a failure. */
static size_t next_line(line_filter *self) {
    const ssize_t size = getline(&self->line, &self->capacity, self->from);
    pulse();
    return size > 0 ? (size_t)size : 0;
}

static bool copy_the_rest(line_filter *self, FILE *to) {
    for (size_t size; (size = next_line(self));)
        if (line_stays(self, size) && fwrite(self->line, size, 1, to) != 1)
            return false;
    return feof(self->from) && fflush(to) == 0;
}

/* The new file has the first `kept_bytes`, and then what stays of the lines that are not yet read. */
static bool replace(line_filter *self, int64_t kept_bytes, error *err) {
    file_path draft;
    const int descriptor = file_open_draft(self->path.text, &draft);
    FILE *to = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    const bool ok = (to && prefix_copy(self->path.text, kept_bytes, fileno(to)) && copy_the_rest(self, to) &&
                     fsync(fileno(to)) == 0 && rename(draft.text, self->path.text) == 0) ||
                    fail_errno(err, ERR_SYSTEM, "rewriting %s", self->path.text);
    if (to)
        fclose(to);
    unlink(draft.text);
    return ok;
}

static bool line_filter_open(line_filter *self, const char *run_folder, rollback to, const bookmark *start,
                             error *err) {
    *self = (line_filter){path_join(run_folder, RUN_METRICS), .to = to, .highest_step = start->highest_step};
    self->from = fopen(self->path.text, "re");
    return (self->from && fseeko(self->from, start->records.bytes, SEEK_SET) == 0) ||
           fail_errno(err, ERR_SYSTEM, "reading %s", self->path.text);
}

static void line_filter_close(line_filter *self) {
    if (self->from)
        fclose(self->from);
    free(self->line);
    step_line_free(&self->figures);
}

static bool filter_lines(line_filter *self, int64_t kept_bytes, error *err) {
    for (size_t size; (size = next_line(self)); kept_bytes += (int64_t)size)
        if (!line_stays(self, size))
            return replace(self, kept_bytes, err);
    return feof(self->from) || fail_errno(err, ERR_SYSTEM, "reading %s", self->path.text);
}

static const bookmark beginning = {.highest_step = -1};

static bookmark find_start(const char *run_folder, rollback to) {
    const bookmark_list marks = bookmarks_read(run_folder);
    for (size_t i = 0; i < marks.count; i++)
        if (marks.items[i].highest_step <= to.kept_step && marks.items[i].highest_step < to.last_step)
            return marks.items[i];
    return beginning;
}

bool rollback_apply(const char *run_folder, rollback to, int64_t *highest_step, error *err) {
    const bookmark start = find_start(run_folder, to);
    line_filter self;
    const bool ok =
        line_filter_open(&self, run_folder, to, &start, err) && filter_lines(&self, start.records.bytes, err);
    *highest_step = self.highest_step;
    line_filter_close(&self);
    return ok;
}

bool rollback_renew(const char *run_folder, error *err) {
    line_filter self;
    const bool ok =
        line_filter_open(&self, run_folder, (rollback){INT64_MAX, -1}, &beginning, err) && replace(&self, 0, err);
    line_filter_close(&self);
    return ok;
}
