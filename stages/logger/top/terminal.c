#include "terminal.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"

/* The alternate screen, without a cursor or wrapping: a row whose width we misjudge must not push the others down. */
static const char entering[] = "\033[?1049h\033[?25l\033[?7l", leaving[] = "\033[?7h\033[?25h\033[?1049l";

/* By name, since the terminal speaks UTF-8 also where that locale is not installed, as in most containers. */
static bool locale_is_utf8(void) {
    static const char *const variables[] = {"LC_ALL", "LC_CTYPE", "LANG"};
    for (size_t i = 0; i < COUNT(variables); i++) {
        const char *name = getenv(variables[i]);
        if (name && *name)
            return strcasestr(name, "utf-8") || strcasestr(name, "utf8");
    }
    return false;
}

frame_style terminal_style(void) {
    frame_style style = frame_style_of_output();
    style.unicode = locale_is_utf8();
    return style;
}

static void enter(terminal *self) {
    self->reads_keys = tcgetattr(STDIN_FILENO, &self->found) == 0;
    struct termios keys = self->found;
    keys.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
    keys.c_cc[VMIN] = 1;
    keys.c_cc[VTIME] = 0;
    if (self->reads_keys)
        tcsetattr(STDIN_FILENO, TCSANOW, &keys);
    descriptor_write(STDOUT_FILENO, entering, strlen(entering));
}

static void leave(terminal *self) {
    descriptor_write(STDOUT_FILENO, leaving, strlen(leaving));
    if (self->reads_keys)
        tcsetattr(STDIN_FILENO, TCSAFLUSH, &self->found);
    text_list_free(&self->shown);
}

terminal terminal_open(void) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGCONT, SIGWINCH};
    sigset_t handled;
    sigemptyset(&handled);
    for (size_t i = 0; i < COUNT(numbers); i++)
        sigaddset(&handled, numbers[i]);
    sigprocmask(SIG_BLOCK, &handled, NULL);
    terminal self = {.signals = signalfd(-1, &handled, SFD_CLOEXEC)};
    if (self.signals < 0)
        die("gradpipe top: signalfd: %s", strerror(errno));
    enter(&self);
    return self;
}

void terminal_close(terminal *self) {
    leave(self);
    close(self->signals);
}

void terminal_show(terminal *self, frame *next) {
    buffer out = {0};
    if (!self->shown.count)
        buffer_print(&out, "\033[2J");
    for (size_t i = 0; i < MAX(next->rows.count, self->shown.count); i++) {
        const char *row = i < next->rows.count ? next->rows.items[i] : "";
        if (!text_equal(row, i < self->shown.count ? self->shown.items[i] : ""))
            buffer_print(&out, "\033[%zuH%s\033[K", i + 1, row);
    }
    descriptor_write(STDOUT_FILENO, out.items, out.count);
    free(out.items);
    text_list_free(&self->shown);
    self->shown = next->rows;
    next->rows = (text_list){0};
    frame_free(next);
}

static bool take_signal(terminal *self) {
    struct signalfd_siginfo taken;
    if (read(self->signals, &taken, sizeof taken) != sizeof taken)
        return false;
    if (taken.ssi_signo == SIGTSTP) {
        leave(self);
        raise(SIGSTOP);
        enter(self);
    }
    text_list_free(&self->shown);
    return taken.ssi_signo == SIGTSTP || taken.ssi_signo == SIGCONT || taken.ssi_signo == SIGWINCH;
}

bool terminal_wait(terminal *self, double seconds) {
    const char redraw = '\f'; /* Ctrl-L */
    double deadline = clock_seconds() + seconds;
    do {
        struct pollfd watched[] = {{.fd = self->signals, .events = POLLIN},
                                   {.fd = self->reads_keys ? STDIN_FILENO : -1, .events = POLLIN},
                                   {.fd = STDOUT_FILENO}};
        if (poll(watched, COUNT(watched), (int)MAX((deadline - clock_seconds()) * 1000, 0)) <= 0)
            return true;
        if (watched[0].revents)
            return take_signal(self);
        char key;
        if (watched[2].revents || read(STDIN_FILENO, &key, 1) != 1 || key == 'q' || key == 'Q')
            return false;
        if (key == redraw)
            text_list_free(&self->shown);
    } while (self->shown.count && clock_seconds() < deadline);
    return true;
}
