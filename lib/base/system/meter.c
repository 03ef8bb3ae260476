#include "base/system/meter.h"

#include <unistd.h>

#include "base/clock.h"
#include "base/system/terminal_size.h"
#include "base/text.h"

static void print_figures(const meter *self, int64_t done_bytes, buffer *out) {
    enum { BAR_WIDTH = 10 };
    double share = (double)done_bytes / (double)self->total_bytes, seconds = clock_seconds() - self->first_time;
    int filled = (int)(share * BAR_WIDTH);
    buffer_print(out, "[%.*s%*s] %d%% of %s", filled, "##########", BAR_WIDTH - filled, "", (int)(share * 100),
                 figure_bytes(self->total_bytes).text);
    if (seconds < 0.5 || done_bytes == self->first_bytes)
        return;
    double speed = (double)(done_bytes - self->first_bytes) / seconds;
    buffer_print(out, "  %s/s  %s left", figure_bytes((int64_t)speed).text,
                 figure_seconds((double)(self->total_bytes - done_bytes) / speed).text);
}

/* A line that wrapped could not be drawn over. */
static int fitting_bytes(const char *line) {
    const size_t columns = (size_t)terminal_size_of(STDERR_FILENO).columns;
    return (int)text_valid_utf8(line, MIN(strlen(line), columns - 1));
}

void meter_draw(meter *self, const char *doing, int64_t done_bytes, int64_t total_bytes) {
    if (done_bytes < 0 || done_bytes >= total_bytes || !isatty(STDERR_FILENO) || text_equal(getenv("TERM"), "dumb")) {
        meter_clear(self);
        return;
    }
    if (!self->shown || total_bytes != self->total_bytes || done_bytes < self->first_bytes)
        *self = (meter){true, done_bytes, total_bytes, clock_seconds()};
    buffer line = {0};
    print_figures(self, done_bytes, &line);
    buffer_print(&line, "  %s", doing);
    char *safe = text_printable(line.items, line.count, false);
    fprintf(stderr, "\r\033[K%.*s", fitting_bytes(safe), safe);
    free(safe);
    free(line.items);
}

void meter_clear(meter *self) {
    if (self->shown)
        fputs("\r\033[K", stderr);
    self->shown = false;
}
