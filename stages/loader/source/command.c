#include "command.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/secret.h"

enum { READ_BYTES = 1 << 16, LINE_LIMIT_BYTES = 512 << 20, LAST_WORDS_BYTES = 1000 };
static const double NAP_SECONDS = 0.1, EXIT_NAP_SECONDS = 0.002;

/* The signals come blocked; they are ignored too, since a shell may unblock them. */
static _Noreturn void become(const char *text, int output, char **environment, pid_t parent) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGTERM, SIG_IGN);
    signal(SIGINT, SIG_IGN);
    signal(SIGUSR1, SIG_IGN);
    signal(SIGPIPE, SIG_DFL);
    if (getppid() == parent && dup2(output, STDOUT_FILENO) >= 0)
        execle("/bin/sh", "sh", "-c", text, (char *)NULL, environment);
    _exit(127);
}

static bool start(command *self, error *err) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return fail_errno(err, ERR_SYSTEM, "creating a pipe");
    text_list environment = {0};
    for (char **entry = environ; *entry; entry++)
        if (!text_starts(*entry, "GRADPIPE_LIFELINE="))
            PUSH(&environment, *entry);
    PUSH(&environment, NULL);
    self->errors_offset = lseek(STDERR_FILENO, 0, SEEK_END);
    pid_t parent = getpid();
    self->pid = fork();
    if (self->pid == 0)
        become(self->text, ends[1], environment.items, parent);
    self->started = self->pid > 0 || fail_errno(err, ERR_SYSTEM, "starting the command");
    free(environment.items);
    close(ends[1]);
    self->output = ends[0];
    fcntl(self->output, F_SETFL, O_NONBLOCK);
    return self->started;
}

/* What the shell has started ends at its next write, or with the loader's process group. */
void command_rewind(command *self) {
    if (self->started && !self->exited) {
        kill(self->pid, SIGKILL);
        waitpid(self->pid, NULL, 0);
    }
    if (self->started)
        close(self->output);
    free(self->unread.items);
    *self = (command){self->text, .patience_seconds = self->patience_seconds};
}

/* The last line that it wrote to standard error, after a colon; or nothing. */
static file_path last_words(const command *self) {
    char tail[LAST_WORDS_BYTES];
    int64_t end = lseek(STDERR_FILENO, 0, SEEK_END), from = MAX(self->errors_offset, end - (int64_t)sizeof tail);
    size_t size =
        end > from && descriptor_read_at(STDERR_FILENO, tail, (size_t)(end - from), from) ? (size_t)(end - from) : 0;
    while (size && tail[size - 1] == '\n')
        size--;
    secret_hide(tail, size);
    const char *newline = memrchr(tail, '\n', size), *last = newline ? newline + 1 : tail;
    return path_format("%s%.*s", size ? ": " : "", (int)(tail + size - last), last);
}

bool command_has_failed(const command *self) {
    return self->exited && self->status != 0;
}

static bool check_exit(command *self, error *err) {
    self->exited = self->exited || waitpid(self->pid, &self->status, WNOHANG) == self->pid;
    if (!command_has_failed(self))
        return true;
    int code = WIFSIGNALED(self->status) ? 128 + WTERMSIG(self->status) : WEXITSTATUS(self->status);
    if (code == 128 + SIGKILL)
        die("the command of loader.source was killed");
    if (WIFSIGNALED(self->status))
        return fail(err, ERR_SYSTEM, "the command was killed by signal %d (%s)%s", WTERMSIG(self->status),
                    strsignal(WTERMSIG(self->status)), last_words(self).text);
    /* The shell's codes for a program that cannot be run. */
    return fail(err, code == 126 || code == 127 ? ERR_INPUT : ERR_SYSTEM, "the command exited with code %d%s", code,
                last_words(self).text);
}

/* Returns whether anything came. */
static bool read_more(command *self) {
    char piece[READ_BYTES];
    ssize_t got = TEMP_FAILURE_RETRY(read(self->output, piece, sizeof piece));
    self->output_ended = got == 0 || (got < 0 && errno != EAGAIN);
    if (got <= 0)
        return false;
    if (self->taken)
        buffer_drop_front(&self->unread, self->taken);
    self->searched -= self->taken;
    self->taken = 0;
    self->silent_seconds = 0;
    buffer_append(&self->unread, piece, (size_t)got);
    return true;
}

static source_state take_line(command *self, size_t end, buffer *line) {
    *line = (buffer){self->unread.items + self->taken, .count = end - self->taken};
    self->taken = self->searched = end;
    return SOURCE_READY;
}

source_state command_next_line(command *self, buffer *line, error *err) {
    if (!self->started && !start(self, err))
        return SOURCE_FAILED;
    do {
        const buffer *unread = &self->unread;
        size_t fresh = unread->count - self->searched;
        const char *newline = fresh ? memchr(unread->items + self->searched, '\n', fresh) : NULL;
        if (newline)
            return take_line(self, (size_t)(newline + 1 - unread->items), line);
        self->searched = unread->count;
        if (unread->count - self->taken > LINE_LIMIT_BYTES) {
            error_set(err, ERR_INPUT, "a line runs on for over %s", figure_bytes(LINE_LIMIT_BYTES).text);
            return SOURCE_FAILED;
        }
    } while (read_more(self));
    if (!check_exit(self, err)) /* first, since a crash may have cut the last line short */
        return SOURCE_FAILED;
    if (!self->output_ended || !self->exited)
        return SOURCE_LATER;
    return self->taken < self->unread.count ? take_line(self, self->unread.count, line) : SOURCE_ENDED;
}

void command_wait(command *self, stage *owner, const port *watched) {
    double before = clock_seconds();
    if (!self->started)
        return;
    stage_wait(owner, watched, self->output_ended ? -1 : self->output,
               self->output_ended ? EXIT_NAP_SECONDS : NAP_SECONDS);
    self->silent_seconds += MIN(clock_seconds() - before, 2 * NAP_SECONDS); /* more means that the job was suspended */
    if (self->silent_seconds > self->patience_seconds)
        die("the command of loader.source has printed nothing for %gs, which is run.stall_timeout",
            self->patience_seconds);
}
