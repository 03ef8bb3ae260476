#include "journal.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "formats/run_folder.h"

static bool is_kept(const char *line, size_t size, int64_t kept_step) {
    static const char *const repeated[] = {"step", "eval", "skip", "inspect", "spike", "bad_record"};
    json_t *record = line[size - 1] == '\n' ? json_loadb(line, size, JSON_ALLOW_NUL, NULL) : NULL;
    bool kept = record != NULL;
    for (size_t i = 0; kept && i < COUNT(repeated); i++)
        kept = !text_equal(json_get_text(record, "event"), repeated[i]) ||
               json_get_integer(record, "step", 0) <= kept_step;
    json_decref(record);
    return kept;
}

/* Returns whether any line was left out. */
static bool copy_kept(FILE *from, FILE *to, int64_t kept_step) {
    char *line = NULL;
    size_t capacity = 0;
    bool dropped = false;
    for (ssize_t size; (size = getline(&line, &capacity, from)) > 0;) {
        if (is_kept(line, (size_t)size, kept_step))
            fwrite(line, (size_t)size, 1, to);
        else
            dropped = true;
    }
    free(line);
    return dropped;
}

static bool roll_back(const char *path, int64_t kept_step, error *err) {
    file_path draft = path_format("%s.tmp", path);
    FILE *from = fopen(path, "re"), *to = from ? fopen(draft.text, "we") : NULL;
    bool dropped = to && copy_kept(from, to, kept_step);
    bool ok = to && !ferror(from) &&
              (!dropped || (fflush(to) == 0 && !ferror(to) && fsync(fileno(to)) == 0 && rename(draft.text, path) == 0));
    if (!ok)
        error_set_errno(err, ERR_SYSTEM, "rewriting %s", path);
    if (from)
        fclose(from);
    if (to)
        fclose(to);
    unlink(draft.text);
    return ok;
}

bool journal_open(journal *self, const char *run_folder, int64_t kept_step, error *err) {
    self->path = path_join(run_folder, RUN_METRICS);
    if (path_exists(self->path.text) && !roll_back(self->path.text, kept_step, err))
        return false;
    self->descriptor = open(self->path.text, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    return self->descriptor >= 0 ? folder_sync(run_folder, err)
                                 : fail_errno(err, ERR_SYSTEM, "opening %s", self->path.text);
}

bool journal_append(journal *self, const json_t *record, error *err) {
    buffer line = {0};
    json_append(&line, record, 0);
    buffer_append(&line, "\n", 1);
    bool ok = descriptor_write(self->descriptor, line.items, line.count) ||
              fail_errno(err, ERR_SYSTEM, "writing %s", self->path.text);
    free(line.items);
    return ok;
}

bool journal_sync(journal *self, error *err) {
    return fdatasync(self->descriptor) == 0 || fail_errno(err, ERR_SYSTEM, "syncing %s", self->path.text);
}
