#include "child.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"

enum { NAP_MICROSECONDS = 2000 };

volatile sig_atomic_t conform_interrupted;

bool work_folder_sleep(const work_folder *self, error *err) {
    usleep(NAP_MICROSECONDS);
    if (conform_interrupted)
        return fail(err, ERR_SYSTEM, "interrupted");
    return clock_seconds() < self->deadline ||
           fail(err, ERR_SYSTEM, "no end after %g seconds (--timeout)", self->timeout_seconds);
}

static int create(const char *path) {
    const int descriptor = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (descriptor < 0)
        die("gradpipe conform: creating %s: %s", path, strerror(errno));
    return descriptor;
}

child child_start(const work_folder *bench, const char *name, const char *command, const char *const *arguments) {
    child self = {.output = path_format("%s/%s.out", bench->folder.text, name),
                  .errors = path_format("%s/%s.err", bench->folder.text, name)};
    text_list flags = {0};
    for (; *arguments; arguments++)
        PUSH(&flags, text_copy(*arguments));
    const spawn_request request = {
        name,          command, .flags = &flags, .output = create(self.output.text), .errors = create(self.errors.text),
        .lifeline = -1};
    error err;
    if (!spawn(&request, &self.process, &err))
        die("gradpipe conform: %s", err.text);
    close(request.output);
    close(request.errors);
    text_list_free(&flags);
    return self;
}

void child_kill(child *self) {
    if (!self->has_ended)
        self->status = spawn_reap(&self->process);
    self->has_ended = true;
}

bool child_has_ended(child *self) {
    if (!self->has_ended && spawn_has_ended(self->process.pid))
        child_kill(self);
    return self->has_ended;
}

bool child_wait(const work_folder *bench, child *self, error *err) {
    bool ok = true;
    while (ok && !child_has_ended(self))
        ok = work_folder_sleep(bench, err);
    child_kill(self);
    return ok;
}

bool child_exited_with(const child *self, int code) {
    return WIFEXITED(self->status) && WEXITSTATUS(self->status) == code;
}

file_path child_describe_end(const child *self) {
    static const char speaker[] = ": gradpipe: ";
    const int errors = open(self->errors.text, O_RDONLY | O_CLOEXEC);
    char *whole = spawn_describe_end(self->status, errors, 0);
    const char *at = strstr(whole, speaker);
    const file_path end =
        at ? path_format("%.*s: %s", (int)(at - whole), whole, at + strlen(speaker)) : path_format("%s", whole);
    free(whole);
    if (errors >= 0)
        close(errors);
    return end;
}

json_t *child_answer(const child *self) {
    json_t *answer;
    return json_read_file(self->output.text, &answer, &(error){0}) ? answer : NULL;
}
