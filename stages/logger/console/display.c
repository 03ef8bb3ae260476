#include "display.h"

#include <poll.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "base/system/terminal_size.h"
#include "stages/logger/top/terminal.h"

display display_new(void) {
    return (display){.terminal = terminal_is_capable(), .shown_time = -1e9};
}

/* What fits in PIPE_BUF does not block once poll has found room. */
static void put(const char *before, const char *line, int width, const char *after) {
    char *text = text_format("%s%.*s%s", before, MIN(width, PIPE_BUF - 16), line, after);
    if (poll(&(struct pollfd){.fd = STDOUT_FILENO, .events = POLLOUT}, 1, 0) == 1)
        descriptor_write(STDOUT_FILENO, text, strlen(text));
    free(text);
}

/* How much of the live line fits on the screen, in whole fields. */
static int fitting_width(const char *line) {
    int columns = terminal_size_of(STDOUT_FILENO).columns, width = columns - 1;
    if ((int)strlen(line) < columns)
        return columns;
    while (width > 0 && !text_starts(line + width, "  "))
        width--;
    return width ? width : columns - 1;
}

void display_show(display *self, const json_t *record) {
    view_follow(&self->view, record);
    bool is_step = text_equal(json_get_text(record, "event"), "step");
    bool is_last = json_get_integer(record, "step", 0) == self->view.steps,
         live = self->terminal && is_step && !is_last;
    if (is_step && !is_last && clock_seconds() - self->shown_time < (self->terminal ? 0.1 : 1))
        return;
    if (is_step)
        self->shown_time = clock_seconds();
    char *line = view_text(&self->view, record, live);
    put(self->live_line ? "\r\033[K" : "", line, live ? fitting_width(line) : INT_MAX, live ? "" : "\n");
    self->live_line = live;
    free(line);
}

void display_close(display *self) {
    if (self->live_line)
        put("", "", 0, "\n");
}
