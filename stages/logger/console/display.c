#include "display.h"

#include <poll.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"

enum { KEPT_ROWS = 20, MOST_STEPS_A_KEPT_ROW = 1000 };

display display_new(void) {
    const bool can_overwrite = terminal_is_capable();
    return (display){.is_terminal = isatty(STDOUT_FILENO),
                     .can_overwrite = can_overwrite,
                     .table.steps.has_bar = can_overwrite,
                     .shown_time = -1e9};
}

/* What fits in PIPE_BUF does not block once poll has found room. */
static void put(const char *before, const char *line, const char *after) {
    const size_t size = text_valid_utf8(line, strnlen(line, PIPE_BUF - 16));
    char *text = text_format("%s%.*s%s", before, (int)size, line, after);
    if (poll(&(struct pollfd){.fd = STDOUT_FILENO, .events = POLLOUT}, 1, 0) == 1)
        descriptor_write(STDOUT_FILENO, text, strlen(text));
    free(text);
}

/* Frees the frame. */
static void put_rows(display *self, frame *rows, bool last_is_live) {
    for (size_t i = 0; i < rows->rows.count; i++) {
        const bool is_live = last_is_live && i + 1 == rows->rows.count;
        put(self->live_row ? "\r\033[K" : "", rows->rows.items[i], is_live ? "" : "\n");
        self->live_row = is_live;
    }
    frame_free(rows);
}

static void show_newest_step(display *self, bool stays) {
    frame out = {.style = frame_style_of_output()};
    step_line_take(&self->figures, self->newest_step);
    listing_put_step(&self->table, &out, &self->view, &self->figures, !stays);
    put_rows(self, &out, !stays);
    if (!stays || !self->can_overwrite)
        self->shown_time = clock_seconds();
    if (!stays)
        return;
    json_decref(self->newest_step);
    self->newest_step = NULL;
}

/* A round number. */
static int64_t steps_a_kept_row(int64_t steps) {
    int64_t power = 1;
    while (5 * power * KEPT_ROWS < steps && power < MOST_STEPS_A_KEPT_ROW)
        power *= 10;
    const int64_t factor = power * KEPT_ROWS >= steps ? 1 : 2 * power * KEPT_ROWS >= steps ? 2 : 5;
    return MIN(factor * power, MOST_STEPS_A_KEPT_ROW);
}

static void show_step_in_table(display *self, const json_t *record) {
    const int64_t step = json_get_integer(record, "step", 0);
    const bool is_first = !step_table_has_rows(&self->table.steps);
    const bool stays = is_first || step == self->view.steps || step % steps_a_kept_row(self->view.steps) == 0;
    json_decref(self->newest_step);
    self->newest_step = json_incref((json_t *)record);
    if (stays || clock_seconds() - self->shown_time >= (self->can_overwrite ? 0.1 : 1))
        show_newest_step(self, stays || !self->can_overwrite);
}

static void show_record_in_table(display *self, const json_t *record) {
    if (json_equal(json_object_get(self->newest_step, "step"), json_object_get(record, "step")))
        show_newest_step(self, true);
    frame out = {.style = frame_style_of_output()};
    listing_put_record(&self->table, &out, &self->view, record);
    put_rows(self, &out, false);
}

static void show_plainly(display *self, const json_t *record, bool is_step) {
    const bool is_last = json_get_integer(record, "step", 0) == self->view.steps;
    if (is_step && !is_last && clock_seconds() - self->shown_time < 1)
        return;
    if (is_step)
        self->shown_time = clock_seconds();
    char *text = view_text(&self->view, record);
    put("", text, "\n");
    free(text);
}

void display_show(display *self, const json_t *record) {
    view_follow(&self->view, record);
    const bool is_step = text_equal(json_get_text(record, "event"), "step");
    if (!self->is_terminal)
        show_plainly(self, record, is_step);
    else if (is_step)
        show_step_in_table(self, record);
    else
        show_record_in_table(self, record);
}

void display_close(display *self) {
    if (self->live_row)
        put("", "", "\n");
}
