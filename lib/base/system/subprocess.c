#include "base/system/subprocess.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"

enum { OURS, THEIRS };
enum { QUEUE_BYTES = 4 << 20 };

bool subprocess_start(subprocess *out, subprocess_kind kind, const char *const *words, error *err) {
    int ends[2];
    if (kind == SUBPROCESS_WRITES ? pipe2(ends, O_CLOEXEC) : socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
        return fail_errno(err, ERR_SYSTEM, "creating a channel to %s", words[0]);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[THEIRS], kind == SUBPROCESS_WRITES ? STDOUT_FILENO : STDIN_FILENO);
    if (kind == SUBPROCESS_SERVES) {
        setsockopt(ends[THEIRS], SOL_SOCKET, SO_SNDBUF, &(int){QUEUE_BYTES}, sizeof(int));
        posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    }
    file_path program = path_join(path_programs().text, words[0]);
    text_list arguments = {0};
    PUSH(&arguments, program.text);
    do
        PUSH(&arguments, (char *)*++words);
    while (*words);
    pid_t pid;
    const int cause = posix_spawn(&pid, program.text, &actions, NULL, arguments.items, environ);
    free(arguments.items);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[THEIRS]);
    if (cause != 0) {
        close(ends[OURS]);
        return fail(err, ERR_SYSTEM, "cannot start %s: %s", program.text, strerror(cause));
    }
    *out = (subprocess){pid, ends[OURS]};
    return true;
}

int subprocess_wait(const subprocess *self) {
    int status = 0;
    TEMP_FAILURE_RETRY(waitpid(self->pid, &status, 0));
    return status;
}

bool subprocess_check_reader(int status, const char *input, int *exit_code, error *err) {
    *exit_code = WEXITSTATUS(status);
    return WIFEXITED(status) || fail(err, ERR_SYSTEM, "the reader of %s died: %s", input, strsignal(WTERMSIG(status)));
}
