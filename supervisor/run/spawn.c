#include "spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/secret.h"
#include "wire/lifeline.h"

enum { ANSWER_LIMIT_BYTES = 1 << 20, ASK_ATTEMPTS = 5 };

static text_list command_line(const spawn_request *request) {
    text_list words = {0};
    if (request->command) {
        PUSH(&words, text_copy("/bin/sh"));
        PUSH(&words, text_copy("-c"));
        PUSH(&words, text_format("%s \"$@\"", request->command));
        PUSH(&words, text_copy(request->stage));
    } else {
        PUSH(&words, text_format("%s/gradpipe-%s", path_programs().text, request->stage));
    }
    if (request->mode)
        PUSH(&words, text_copy(request->mode));
    for (size_t i = 0; request->flags && i < request->flags->count; i++)
        PUSH(&words, text_copy(request->flags->items[i]));
    PUSH(&words, NULL);
    return words;
}

/* PDEATHSIG reaches only this process, and a wrapped stage may be stopped or may not look at its lifeline. */
static void tie_group(int tether) {
    const int kept = fcntl(tether, F_DUPFD, LIFELINE_DESCRIPTOR + 1);
    fcntl(kept, F_SETOWN, -getpid());
    fcntl(kept, F_SETSIG, SIGKILL);
    fcntl(kept, F_SETFL, O_ASYNC);
}

/* A shell unblocks signals. They are ignored, so that a signal to the whole job does not end a wrapper and its stage
 * with it. */
static void ignore_job_signals(void) {
    signal(SIGTERM, SIG_IGN);
    signal(SIGINT, SIG_IGN);
    signal(SIGUSR1, SIG_IGN);
}

/* The supervisor's only other threads are ZeroMQ's, and they hold no lock that is needed here. The signals that it has
 * blocked stay blocked, so one sent to the whole job cannot kill a stage that is just starting. */
static _Noreturn void exec_stage(const spawn_request *request, pid_t parent, int tether) {
    setpgid(0, 0);
    tie_group(tether);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(1);
    sigset_t children;
    sigemptyset(&children);
    sigaddset(&children, SIGCHLD);
    sigprocmask(SIG_UNBLOCK, &children, NULL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    if (request->output >= 0)
        dup2(request->output, STDOUT_FILENO);
    dup2(request->errors, STDERR_FILENO);
    EACH (descriptor, &request->inherited)
        fcntl(*descriptor, F_SETFD, 0);
    if (request->lifeline >= 0 && request->command)
        ignore_job_signals();
    if (request->lifeline >= 0) {
        dup2(request->lifeline, LIFELINE_DESCRIPTOR);
        fcntl(LIFELINE_DESCRIPTOR, F_SETFD, 0);
        setenv("GRADPIPE_LIFELINE", text_format("%d", LIFELINE_DESCRIPTOR), 1);
    }
    /* An idle OpenMP thread otherwise spins for milliseconds, on a core that another stage or run could use. The
     * library reads this as it loads, so a stage cannot set it for itself. */
    if (!getenv("OMP_WAIT_POLICY"))
        setenv("GOMP_SPINCOUNT", "3000", 0);
    const char *path = getenv("PATH"); /* so that a command can wrap one of our stages by its name */
    setenv("PATH", text_format("%s:%s", path_programs().text, path ? path : "/usr/bin:/bin"), 1);
    text_list words = command_line(request);
    execv(words.items[0], words.items);
    die("cannot run %s: %s", words.items[0], strerror(errno));
}

bool spawn(const spawn_request *request, spawned *out, error *err) {
    const pid_t parent = getpid();
    int tether[2];
    if (pipe2(tether, O_CLOEXEC) != 0)
        return fail_errno(err, ERR_SYSTEM, "starting %s", request->stage);
    const pid_t pid = fork();
    if (pid == 0)
        exec_stage(request, parent, tether[0]);
    const bool ok = pid > 0 || fail_errno(err, ERR_SYSTEM, "starting %s", request->stage);
    close(tether[0]);
    if (!ok) {
        close(tether[1]);
        return false;
    }
    setpgid(pid, pid); /* here too, so that the group exists before anything is sent to it */
    *out = (spawned){pid, tether[1]};
    return true;
}

bool spawn_has_ended(pid_t child) {
    siginfo_t ended = {0};
    return waitid(P_PID, (id_t)child, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 || ended.si_pid;
}

int spawn_reap(const spawned *process) {
    int status = 0;
    kill(-process->pid, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(process->pid, &status, 0));
    while (waitpid(-process->pid, NULL, 0) > 0) /* a supervisor adopts the orphans, and one may be a stage's writer */
        continue;
    close(process->tether);
    return status;
}

int spawn_scratch_file(void) {
    int descriptor = memfd_create("gradpipe-errors", MFD_CLOEXEC);
    if (descriptor < 0)
        die("cannot create a scratch file: %s", strerror(errno));
    return descriptor;
}

/* Without the last newlines. */
static size_t read_tail(int errors, int64_t offset, char *tail, size_t room) {
    int64_t end = lseek(errors, 0, SEEK_END), start = MAX(offset, end - (int64_t)room);
    size_t size =
        end > start && descriptor_read_at(errors, tail, (size_t)(end - start), start) ? (size_t)(end - start) : 0;
    while (size && tail[size - 1] == '\n')
        size--;
    secret_hide(tail, size);
    return size;
}

void spawn_show_errors(int errors, int64_t offset) {
    char tail[8192];
    const size_t size = read_tail(errors, offset, tail, sizeof tail);
    if (!memchr(tail, '\n', size))
        return;
    char *text = text_printable(tail, size, true);
    fprintf(stderr, "%s\n", text);
    free(text);
}

char *spawn_describe_end(int status, int errors, int64_t offset) {
    char tail[4096];
    const size_t size = read_tail(errors, offset, tail, sizeof tail);
    const char *newline = memrchr(tail, '\n', size), *last = newline ? newline + 1 : tail;
    int length = (int)(tail + size - last);
    if (WIFSIGNALED(status))
        return text_format("was killed by signal %d (%s)%s%.*s", WTERMSIG(status), strsignal(WTERMSIG(status)),
                           length ? ": " : "", length, last);
    return text_format("exited with code %d%s%.*s", WEXITSTATUS(status), length ? ": " : "", length, last);
}

/* The output and the program can end in either order. The program may close its output and hang, or exit and leave a
 * child that holds the pipe. */
static bool read_answer(int descriptor, pid_t writer, double seconds, buffer *out, error *err) {
    enum { LOOK_MS = 20, EXIT_LOOK_MS = 1 };
    struct pollfd output = {.fd = descriptor, .events = POLLIN};
    for (const double deadline = clock_seconds() + seconds; clock_seconds() < deadline;) {
        const bool has_ended = spawn_has_ended(writer);
        char piece[4096];
        if (poll(&output, 1, has_ended ? 0 : output.fd < 0 ? EXIT_LOOK_MS : LOOK_MS) == 1) {
            const ssize_t got = read(descriptor, piece, sizeof piece);
            buffer_append(out, piece, (size_t)MAX(got, 0));
            output.fd = got > 0 ? descriptor : -1;
        } else if (has_ended) {
            return true;
        }
        if (out->count > ANSWER_LIMIT_BYTES)
            return fail(err, ERR_SYSTEM, "printed more than %s", figure_bytes(ANSWER_LIMIT_BYTES).text);
    }
    return fail(err, ERR_SYSTEM, "was still running after %s", figure_seconds(seconds).text);
}

/* A stray line before the JSON is the commonest slip, so the first is quoted. */
static bool parse_answer(buffer *text, int status, int errors, json_t **answer, error *err) {
    *answer = text->count ? json_loadb(text->items, text->count, 0, NULL) : NULL;
    if (json_is_object(*answer))
        return true;
    json_decref(*answer);
    char *end = spawn_describe_end(status, errors, 0);
    if (text->count) {
        secret_hide(text->items, text->count);
        error_set(err, ERR_SYSTEM, "%s; its output begins \"%.*s\"", end, (int)MIN(strcspn(text->items, "\n"), 60),
                  text->items);
    } else {
        error_set(err, ERR_SYSTEM, "%s", end);
    }
    free(end);
    return false;
}

bool spawn_was_killed(int status) {
    /* A shell reports its child's signal as a code. */
    return WIFSIGNALED(status) ? WTERMSIG(status) == SIGKILL : WEXITSTATUS(status) == 128 + SIGKILL;
}

/* *killed says that somebody else ended it, so that asking again may help. */
static bool ask_once(spawn_request request, double seconds, json_t **answer, int *code, bool *killed, error *err) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return fail_errno(err, ERR_SYSTEM, "creating a pipe");
    request.output = ends[1];
    request.errors = spawn_scratch_file();
    request.lifeline = -1;
    spawned asked;
    buffer text = {0};
    bool ok = spawn(&request, &asked, err);
    close(ends[1]);
    if (ok) {
        error cause;
        ok = read_answer(ends[0], asked.pid, seconds, &text, &cause);
        const int status = spawn_reap(&asked);
        *code = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
        *killed = ok && spawn_was_killed(status);
        text.count *= !*killed; /* without its exit code, an answer to --check means nothing */
        ok = ok && parse_answer(&text, status, request.errors, answer, &cause);
        if (!ok) {
            spawn_show_errors(request.errors, 0);
            error_set(err, request.command && !*killed ? ERR_INPUT : ERR_SYSTEM,
                      "%s did not answer %s with a JSON object, and %s", request.stage, request.mode, cause.text);
        }
    }
    free(text.items);
    close(ends[0]);
    close(request.errors);
    return ok;
}

bool spawn_ask(spawn_request request, double seconds, json_t **answer, int *code, error *err) {
    for (int attempt = 1;; attempt++) {
        bool killed = false;
        const bool ok = ask_once(request, seconds, answer, code, &killed, err);
        if (!killed || attempt == ASK_ATTEMPTS)
            return ok;
    }
}
