#include "reward/program.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/secret.h"

enum { MOST_OUTPUT_BYTES = 1 << 16, KEPT_ERROR_BYTES = 4096, LAST_WORDS_BYTES = 500 };
enum { NAP_MS = 100, EXIT_NAP_MS = 1 };
enum { OUTPUT, ERRORS, TETHER, PIPE_COUNT };

typedef struct {
    pid_t pid;
    int input; /* a file in memory, so that neither side can block on it */
    int pipes[PIPE_COUNT][2];
} child;

static void close_once(int *descriptor) {
    if (*descriptor >= 0)
        close(*descriptor);
    *descriptor = -1;
}

static bool open_channels(child *self, const buffer *input, error *err) {
    self->input = memfd_create("sample", MFD_CLOEXEC);
    bool ok = self->input >= 0 && descriptor_write(self->input, input->items, input->count) &&
              lseek(self->input, 0, SEEK_SET) == 0;
    for (int i = 0; ok && i < PIPE_COUNT; i++)
        ok = pipe2(self->pipes[i], O_CLOEXEC) == 0;
    return ok || fail_errno(err, ERR_SYSTEM, "starting the program");
}

/* The program gets a process group of its own, and none of the signals that a stage blocks or ignores. */
static int spawn(child *self, const char *command) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, self->input, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, self->pipes[OUTPUT][1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, self->pipes[ERRORS][1], STDERR_FILENO);
    posix_spawn_file_actions_adddup2(&actions, self->pipes[TETHER][0], STDERR_FILENO + 1);
    sigset_t none, all;
    sigemptyset(&none);
    sigfillset(&all);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
    text_list environment = {0};
    for (char **entry = environ; *entry; entry++)
        if (!text_starts(*entry, "GRADPIPE_LIFELINE="))
            PUSH(&environment, *entry);
    PUSH(&environment, NULL);
    char name[] = "sh", flag[] = "-c";
    const int cause = posix_spawn(&self->pid, "/bin/sh", &actions, &attributes,
                                  (char *[]){name, flag, (char *)command, NULL}, environment.items);
    free(environment.items);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return cause;
}

/* Should this process die, the tether's other end closes, and the kernel kills the program's group. */
static bool start(child *self, const char *command, error *err) {
    const int cause = spawn(self, command), tether = self->pipes[TETHER][0];
    if (cause != 0)
        return fail(err, ERR_SYSTEM, "starting the program: %s", strerror(cause));
    fcntl(tether, F_SETOWN, -self->pid);
    fcntl(tether, F_SETSIG, SIGKILL);
    fcntl(tether, F_SETFL, O_ASYNC);
    close_once(&self->pipes[TETHER][0]);
    close_once(&self->pipes[OUTPUT][1]);
    close_once(&self->pipes[ERRORS][1]);
    return true;
}

/* Returns whether either pipe had something to say within the time. */
static bool read_some(child *self, int wait_ms, program_result *out) {
    struct pollfd watched[] = {{self->pipes[OUTPUT][0], .events = POLLIN}, {self->pipes[ERRORS][0], .events = POLLIN}};
    if (poll(watched, COUNT(watched), wait_ms) <= 0)
        return false;
    for (int i = OUTPUT; i <= ERRORS; i++) {
        char piece[KEPT_ERROR_BYTES];
        const ssize_t size = watched[i].revents ? TEMP_FAILURE_RETRY(read(watched[i].fd, piece, sizeof piece)) : 0;
        if (size > 0)
            buffer_append(i == OUTPUT ? &out->output : &out->errors, piece, (size_t)size);
        else if (watched[i].revents)
            close_once(&self->pipes[i][0]);
    }
    if (out->errors.count > KEPT_ERROR_BYTES)
        buffer_drop_front(&out->errors, out->errors.count - KEPT_ERROR_BYTES);
    return true;
}

/* It is not reaped, so that its number still names its group. */
static bool has_exited(const child *self) {
    siginfo_t info = {0};
    return waitid(P_PID, (id_t)self->pid, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

static bool await_exit(child *self, const reward_settings *settings, program_result *out, error *err) {
    for (double waited = 0; waited < settings->timeout_seconds;) {
        const double before = clock_seconds();
        const bool is_over = has_exited(self), is_silent = self->pipes[OUTPUT][0] < 0 && self->pipes[ERRORS][0] < 0;
        if (is_over)
            kill(-self->pid, SIGKILL);
        if (!read_some(self, is_over ? 0 : is_silent ? EXIT_NAP_MS : NAP_MS, out) && is_over)
            return true;
        if (out->output.count > MOST_OUTPUT_BYTES)
            return fail(err, ERR_INPUT, "the program printed over %s", figure_bytes(MOST_OUTPUT_BYTES).text);
        if (settings->on_wait)
            settings->on_wait(settings->wait_context);
        waited += MIN(clock_seconds() - before, 2e-3 * NAP_MS); /* more means that the job was suspended */
    }
    return fail(err, ERR_SYSTEM, "the program had not ended after %gs", settings->timeout_seconds);
}

static bool check_status(int status, error *err) {
    if (WIFSIGNALED(status))
        return fail(err, ERR_SYSTEM, "the program was killed by signal %d (%s)", WTERMSIG(status),
                    strsignal(WTERMSIG(status)));
    const int code = WEXITSTATUS(status); /* 126 and 127 are the shell's, for a program that cannot be run */
    return code == 0 ||
           fail(err, code == 126 || code == 127 ? ERR_INPUT : ERR_SYSTEM, "the program exited with code %d", code);
}

static void add_last_words(buffer *errors, error *err) {
    while (errors->count && errors->items[errors->count - 1] == '\n')
        errors->items[--errors->count] = '\0';
    if (!errors->count)
        return;
    secret_hide(errors->items, errors->count);
    const char *newline = memrchr(errors->items, '\n', errors->count);
    const error plain = *err;
    error_set(err, plain.kind, "%s: %.*s", plain.text, LAST_WORDS_BYTES, newline ? newline + 1 : errors->items);
}

bool program_run(const reward_settings *settings, const buffer *input, program_result *out, error *err) {
    child self = {.input = -1, .pipes = {{-1, -1}, {-1, -1}, {-1, -1}}};
    *out = (program_result){0};
    buffer_append(&out->output, "", 0);
    bool ok = open_channels(&self, input, err) && start(&self, settings->program, err);
    if (ok) {
        int status = 0;
        ok = await_exit(&self, settings, out, err);
        kill(-self.pid, SIGKILL);
        const bool is_reaped = TEMP_FAILURE_RETRY(waitpid(self.pid, &status, 0)) == self.pid;
        ok = ok && (is_reaped || fail_errno(err, ERR_SYSTEM, "waiting for the program")) && check_status(status, err);
    }
    close_once(&self.input);
    for (int i = 0; i < PIPE_COUNT; i++)
        close_once(&self.pipes[i][0]), close_once(&self.pipes[i][1]);
    if (!ok)
        add_last_words(&out->errors, err);
    return ok;
}
