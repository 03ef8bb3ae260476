#include "output_file.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

static file_path draft;

static void remove_draft_and_die(int number) {
    unlink(draft.text);
    signal(number, SIG_DFL);
    raise(number);
}

/* A signal that is ignored, as under nohup, stays so. */
static void guard_draft(void) {
    static const int numbers[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    for (size_t i = 0; i < COUNT(numbers); i++)
        if (signal(numbers[i], remove_draft_and_die) == SIG_IGN)
            signal(numbers[i], SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
}

bool output_file_open(output_file *self, const char *path, const char *input, error *err) {
    *self = (output_file){path ? path : "standard output", .descriptor = path ? -1 : STDOUT_FILENO};
    struct stat there, read;
    const bool exists = (path ? stat(path, &there) : fstat(STDOUT_FILENO, &there)) == 0;
    if (exists && stat(input, &read) == 0 && there.st_dev == read.st_dev && there.st_ino == read.st_ino)
        return fail(err, ERR_INPUT, "%s is the input file; give --out another name", self->name);
    if (!path)
        return true;
    if (exists && !S_ISREG(there.st_mode)) {
        self->descriptor = open(path, O_WRONLY | O_CLOEXEC);
    } else if (*path) {
        if (!realpath(path, self->path.text)) /* so that a link stays one */
            self->path = path_format("%s", path);
        guard_draft();
        self->descriptor = file_open_draft(self->path.text, &draft);
    }
    return self->descriptor >= 0 || fail_errno(err, ERR_INPUT, "--out: cannot write %s", path);
}

bool output_file_write(output_file *self, const buffer *text, error *err) {
    char *harmless = text->count && isatty(self->descriptor) ? text_printable(text->items, text->count, true) : NULL;
    const bool ok = descriptor_write(self->descriptor, harmless ? harmless : text->items,
                                     harmless ? strlen(harmless) : text->count) ||
                    fail_errno(err, ERR_SYSTEM, "writing %s", self->name);
    free(harmless);
    return ok;
}

bool output_file_commit(output_file *self, error *err) {
    if (*self->path.text && (fsync(self->descriptor) != 0 || rename(draft.text, self->path.text) != 0))
        return fail_errno(err, ERR_SYSTEM, "writing %s", self->name);
    return true;
}

void output_file_close(output_file *self) {
    if (self->descriptor > STDERR_FILENO)
        close(self->descriptor);
    if (*draft.text)
        unlink(draft.text);
}
