#include "detach.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/system/frame.h"

static int release = -1; /* the pipe on which the old process waits */

/* Until then, an interrupt is meant for the run. */
static _Noreturn void await_release(pid_t child, int released) {
    sigset_t caught;
    sigemptyset(&caught);
    sigaddset(&caught, SIGINT);
    sigaddset(&caught, SIGTERM);
    sigprocmask(SIG_BLOCK, &caught, NULL);
    struct pollfd watched[] = {{released, POLLIN, 0}, {signalfd(-1, &caught, SFD_NONBLOCK), POLLIN, 0}};
    while (poll(watched, COUNT(watched), -1) < 0 || !watched[0].revents)
        for (struct signalfd_siginfo got; read(watched[1].fd, &got, sizeof got) > 0;)
            kill(child, (int)got.ssi_signo);
    int status = 0;
    if (read(released, &(char){0}, 1) != 1)
        waitpid(child, &status, 0);
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 1);
}

void detach_begin(void) {
    int ends[2];
    const pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0)
        die("gradpipe: cannot detach: %s", strerror(errno));
    close(ends[child > 0]);
    if (child > 0)
        await_release(child, ends[0]);
    release = ends[1];
    setsid();
    const int nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    dup2(nothing, STDIN_FILENO);
    close(nothing);
}

int detach_output(const char *log_folder) {
    static int output = -1;
    if (release >= 0 && output < 0)
        output = open(path_join(log_folder, "supervisor.log").text, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    return output;
}

void detach_complete(const char *run_folder, const char *log_folder) {
    if (release < 0)
        return;
    char *line = text_format("running as process %d; `gradpipe top %s` watches it, and `gradpipe ctl %s stop` stops it",
                             (int)getpid(), run_folder, run_folder);
    frame_print_line(stdout, INK_PLAIN, line, "  ");
    free(line);
    fflush(stdout);
    dup2(detach_output(log_folder), STDOUT_FILENO);
    dup2(detach_output(log_folder), STDERR_FILENO);
    descriptor_write(release, "", 1);
    close(release);
    release = -1;
}
