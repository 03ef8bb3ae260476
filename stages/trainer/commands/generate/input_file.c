#include "input_file.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "wire/prompts.h"

enum { READ_BYTES = 1 << 16 };

static bool start_loader(const char *input, const json_t *options, pid_t *pid, int *output, error *err) {
    file_path program = path_join(path_programs().text, "gradpipe-loader"), read = path_expand(input);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return fail_errno(err, ERR_SYSTEM, "creating a pipe");
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    char tool[] = PROMPTS_TOOL, *spelled = json_dumps(options, JSON_COMPACT);
    const int cause = posix_spawn(pid, program.text, &actions, NULL,
                                  (char *[]){program.text, tool, read.text, spelled, NULL}, environ);
    posix_spawn_file_actions_destroy(&actions);
    free(spelled);
    close(ends[1]);
    *output = ends[0];
    if (cause != 0)
        close(ends[0]);
    return cause == 0 || fail(err, ERR_SYSTEM, "cannot start %s: %s", program.text, strerror(cause));
}

static bool add_whole_lines(completer *with, buffer *held, size_t searched, error *err) {
    size_t start = 0;
    bool ok = true;
    for (const char *end; ok && (end = memchr(held->items + searched, '\n', held->count - searched));
         start = searched) {
        searched = (size_t)(end + 1 - held->items);
        json_t *line = json_loadb(held->items + start, searched - start, JSON_ALLOW_NUL, NULL);
        ok = line ? completer_add_line(with, line, err)
                  : fail(err, ERR_SYSTEM, "the loader sent a line that is no JSON");
        json_decref(line);
    }
    if (start)
        buffer_drop_front(held, start);
    return ok;
}

/* While no prompt is there, those under way go on: their writer may be waiting for the answers. */
static bool complete_all(completer *with, int from, error *err) {
    buffer held = {0};
    char fresh[READ_BYTES];
    bool ok = true;
    for (ssize_t size = 1; ok && size > 0;) {
        if (completer_is_busy(with) && poll(&(struct pollfd){from, .events = POLLIN}, 1, 0) <= 0) {
            ok = completer_step(with, err);
            continue;
        }
        size = TEMP_FAILURE_RETRY(read(from, fresh, sizeof fresh));
        const size_t searched = held.count;
        ok = size >= 0 || fail_errno(err, ERR_SYSTEM, "reading from the loader");
        buffer_append(&held, fresh, (size_t)MAX(size, 0));
        ok = ok && add_whole_lines(with, &held, searched, err);
    }
    free(held.items);
    return ok && completer_finish(with, err);
}

bool input_file_complete(completer *with, const char *input, const json_t *options, int *exit_code, error *err) {
    pid_t pid;
    int from, status = 0;
    if (!start_loader(input, options, &pid, &from, err))
        return false;
    const bool ok = complete_all(with, from, err);
    if (!ok)
        kill(pid, SIGKILL);
    close(from);
    TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    *exit_code = WEXITSTATUS(status);
    return ok && (WIFEXITED(status) ||
                  fail(err, ERR_SYSTEM, "the reader of %s died: %s", input, strsignal(WTERMSIG(status))));
}
