#include "compute/nvidia/child.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/pulse.h"

enum { PATIENCE_SECONDS = 60 };

static _Noreturn void run_child(int printed, void (*body)(void *), void *context) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (dup2(printed, STDOUT_FILENO) < 0 || chdir("/") != 0)
        _exit(1);
    const int nothing = open("/dev/null", O_RDWR);
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDERR_FILENO);
    closefrom(STDERR_FILENO + 1);
    body(context);
    _exit(0);
}

static void await_child(const char *what, pid_t child) {
    const double start = clock_seconds();
    int status = 0;
    while (waitpid(child, &status, WNOHANG) == 0) {
        if (clock_seconds() - start > PATIENCE_SECONDS) {
            kill(child, SIGKILL);
            die("looking for NVIDIA's libraries: %s did not answer in %d seconds; LD_LIBRARY_PATH can name their "
                "folders",
                what, PATIENCE_SECONDS);
        }
        pulse();
        usleep(1000);
    }
    if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)
        die("looking for NVIDIA's libraries: the process that ran %s was killed", what);
}

void child_ask(const char *what, void (*body)(void *context), void *context, buffer *output) {
    /* Not a pipe, which a process that the child leaves behind could hold open. */
    const int printed = memfd_create("gradpipe-answer", 0);
    const pid_t child = printed < 0 ? -1 : fork();
    if (child < 0)
        die("starting a process for %s: %s", what, strerror(errno));
    if (child == 0)
        run_child(printed, body, context);
    await_child(what, child);
    char piece[4096];
    lseek(printed, 0, SEEK_SET);
    for (ssize_t size; output && (size = read(printed, piece, sizeof piece)) > 0;)
        buffer_append(output, piece, (size_t)size);
    close(printed);
}

static void execute(void *context) {
    char *const *command = context;
    execv(command[0], command);
}

text_list child_lines(const char *const *command) {
    buffer output = {0};
    child_ask(command[0], execute, (void *)command, &output);
    const text_list lines = text_split(output.items ? output.items : "", '\n');
    free(output.items);
    return lines;
}
