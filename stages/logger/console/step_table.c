#include "step_table.h"

#include <math.h>
#include <stdarg.h>

#include "step_text.h"

enum { TASKS = 8, TASK_TITLE_BYTES = 14, BAR_WIDTH = 10 };

/* From left to right. */
enum {
    STEP,
    LOSS,
    FIRST_TASK,
    ACCURACY = FIRST_TASK + TASKS,
    TOP5,
    RATE,
    GRAD_NORM,
    LOSS_SCALE,
    EPOCH,
    PEERS,
    THROUGHPUT,
    MFU,
    SECONDS,
    WAITING,
    MEMORY,
    REAL_SHARE,
    TARGET_SHARE,
    LEFT,
    BAR,
    COLUMNS
};
_Static_assert((int)COLUMNS <= STEP_TABLE_COLUMNS, "each has its place");

/* The most useful first. A column starts as wide as its usual values, so that it seldom has to grow. */
static const struct {
    int place, width;
    const char *title;
} kinds[] = {{STEP, 4, "step"},
             {LOSS, 7, "loss"},
             {LEFT, 6, "left"},
             {ACCURACY, 6, "accuracy"},
             {THROUGHPUT, 9, "tokens/s"},
             {RATE, 8, "lr"},
             {PEERS, 2, "peers"},
             {GRAD_NORM, 8, "grad norm"},
             {FIRST_TASK, 7, NULL},
             {EPOCH, 2, "epoch"},
             {BAR, BAR_WIDTH + 2, ""},
             {TOP5, 6, "top-5"},
             {MFU, 5, "mfu"},
             {LOSS_SCALE, 6, "loss scale"},
             {MEMORY, 9, "memory"},
             {SECONDS, 8, "step time"},
             {WAITING, 4, "waiting"},
             {TARGET_SHARE, 6, "targets"},
             {REAL_SHARE, 6, "real"}};

static figure formatted(const char *format, ...) PRINTF_LIKE(1);
static figure formatted(const char *format, ...) {
    figure out;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(out.text, sizeof out.text, format, arguments);
    va_end(arguments);
    return out;
}

static figure loss_cell(double loss) {
    return fabs(loss) < 100   ? formatted("%.4f", loss)
           : fabs(loss) < 1e5 ? formatted("%.1f", loss)
                              : formatted("%.1e", loss);
}

static figure if_known(double value, figure text) {
    return isnan(value) ? (figure){""} : text;
}

static figure share_cell(double share) {
    return if_known(share, formatted("%.1f%%", 100 * share));
}

static figure count_cell(double count) {
    return if_known(count, figure_count(whole_number(count)));
}

static void fill_progress(step_column *all, const step_line *line, const view *known, bool has_bar) {
    const int64_t step = whole_number(line->step), steps = known->steps;
    const bool has_length = steps > 0 && step <= steps;
    all[STEP].cell =
        has_length ? formatted("%*" PRId64 "/%" PRId64, (int)strlen(formatted("%" PRId64, steps).text), step, steps)
                   : formatted("%" PRId64, step);
    all[EPOCH].cell = count_cell(line->epoch);
    if (!has_length)
        return;
    all[LEFT].cell = figure_seconds((double)(steps - step) * known->seconds_a_step);
    const int filled = (int)((double)MAX(step, 0) / (double)steps * BAR_WIDTH);
    if (has_bar)
        all[BAR].cell = formatted("[%.*s%*s]", filled, "##########", BAR_WIDTH - filled, "");
}

static void fill_speed(step_column *all, const step_line *line) {
    const double images = line->images_per_second, seconds = line->step_seconds;
    if (!isnan(images) && !all[THROUGHPUT].title)
        all[THROUGHPUT].title = text_copy("images/s");
    all[THROUGHPUT].cell =
        images < 100 ? formatted("%.1f", images) : count_cell(isnan(images) ? line->tokens_per_second : images);
    all[MFU].cell = share_cell(line->mfu);
    all[MEMORY].cell = if_known(line->device_bytes, figure_bytes(whole_number(line->device_bytes)));
    if (!(seconds > 0))
        return;
    all[SECONDS].cell = seconds < 1 ? formatted("%.1f ms", 1000 * seconds) : formatted("%.2f s", seconds);
    double waited = 0;
    EACH (wait, &line->wait_seconds)
        waited += isnan(wait->value) ? 0 : wait->value;
    if (line->wait_seconds.count)
        all[WAITING].cell = formatted("%.0f%%", 100 * waited / seconds);
}

static void fill_tasks(step_column *all, const step_line *line) {
    EACH (task, &line->task_loss) {
        buffer title = {0};
        add_shortened(&title, task->name, task->name_bytes, TASK_TITLE_BYTES);
        step_column *own = all + FIRST_TASK;
        while (own < all + FIRST_TASK + TASKS && own->title &&
               (!text_equal(own->title, title.items) || *own->cell.text))
            own++;
        if (own < all + FIRST_TASK + TASKS && !isnan(task->value)) {
            own->title = own->title ? own->title : text_copy(title.items);
            own->cell = loss_cell(task->value);
        }
        free(title.items);
    }
}

static void fill(step_table *self, const step_line *line, const view *known) {
    step_column *all = self->columns;
    for (int i = 0; i < COLUMNS; i++)
        *all[i].cell.text = '\0';
    all[LOSS].cell = loss_cell(line->loss);
    all[ACCURACY].cell = share_cell(line->accuracy);
    all[TOP5].cell = share_cell(line->top5_accuracy);
    all[RATE].cell = if_known(line->lr, formatted("%.2e", line->lr));
    all[GRAD_NORM].cell =
        formatted(line->grad_norm >= 0.01 && line->grad_norm < 1e4 ? "%.3f" : "%.2e", line->grad_norm);
    all[LOSS_SCALE].cell = if_known(line->loss_scale, formatted("%.10g", line->loss_scale));
    all[PEERS].cell = count_cell(line->peers);
    all[REAL_SHARE].cell = share_cell(line->real_share);
    all[TARGET_SHARE].cell = share_cell(line->target_share);
    fill_progress(all, line, known, self->has_bar);
    fill_speed(all, line);
    fill_tasks(all, line);
}

static int title_width(const step_column *self) {
    return frame_width(&(frame){.style.unicode = true}, self->title);
}

/* Returns whether it has grown. */
static bool widen(step_column *self, const char *title, int least_width) {
    if (!*self->cell.text)
        return false;
    self->title = self->title ? self->title : text_copy(title);
    const int before = self->width;
    self->width = MAX(before ? before : MAX(least_width, title_width(self)), (int)strlen(self->cell.text));
    return self->width > before;
}

bool step_table_take(step_table *self, const step_line *line, const view *known, int columns) {
    fill(self, line, known);
    bool has_changed = false;
    int room = columns + STEP_TABLE_GAP;
    for (size_t i = 0; i < COUNT(kinds); i++) {
        step_column *first = &self->columns[kinds[i].place];
        for (step_column *each = first; each < first + (kinds[i].title ? 1 : TASKS); each++) {
            const bool has_grown = widen(each, kinds[i].title, kinds[i].width);
            const bool fits = each->width && (each->width + STEP_TABLE_GAP <= room || kinds[i].place == STEP);
            has_changed |= fits != each->is_shown || (fits && has_grown);
            each->is_shown = fits;
            room -= fits ? each->width + STEP_TABLE_GAP : 0;
        }
    }
    return has_changed;
}

static void put_cell(frame *out, const step_column *column, ink colour, const char *text) {
    frame_move(out, out->column + (out->column ? STEP_TABLE_GAP : 0) + column->width - frame_width(out, text));
    frame_put(out, colour, "%s", text);
}

void step_table_put_header(const step_table *self, frame *out) {
    for (const step_column *each = self->columns; each < self->columns + COLUMNS; each++)
        if (each->is_shown)
            put_cell(out, each, INK_BOLD, each->title);
    frame_end_row(out);
}

void step_table_put_row(const step_table *self, frame *out, bool live) {
    for (int i = 0; i < (live ? COLUMNS : BAR); i++) {
        const step_column *each = &self->columns[i];
        const bool is_lost = strstr(each->cell.text, "nan") || strstr(each->cell.text, "inf");
        const ink colour = is_lost                      ? INK_BAD
                           : i == BAR                   ? INK_ACCENT
                           : i > LOSS_SCALE && i < LEFT ? INK_FAINT
                                                        : INK_PLAIN;
        if (each->is_shown)
            put_cell(out, each, colour, each->cell.text);
    }
    frame_end_row(out);
}

bool step_table_has_rows(const step_table *self) {
    return self->columns[STEP].width > 0;
}

void step_table_put_step(const step_table *self, frame *out, int64_t step, const view *known) {
    const int length = known->steps > 0 ? (int)strlen(formatted("/%" PRId64, known->steps).text) : 0;
    put_cell(out, &self->columns[STEP], INK_PLAIN, formatted("%" PRId64 "%*s", step, length, "").text);
}

void step_table_put_loss(const step_table *self, frame *out, ink colour, double loss) {
    put_cell(out, &self->columns[LOSS], colour, loss_cell(loss).text);
}
