#include "top.h"

#include <math.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/options.h"
#include "curve.h"
#include "formats/run/run_folder.h"
#include "formats/run/status_table.h"
#include "stages.h"
#include "stages/logger/history/axis.h"
#include "stages/logger/history/bottleneck.h"
#include "terminal.h"

typedef struct {
    bool once;
} top_settings;

static const option options[] = {
    {"once", OPTION_AT(top_settings, once), .fallback = "false",
     .help = "Print one frame and exit, as when the output is no terminal."},
    {0},
};

typedef struct {
    file_path run;
    history *past;
    bool caught_up;
    run_status now;
    run_manifest plan;
} top;

/* A label and its value, on the next row if they do not fit on this one. */
static void put_field(frame *out, const char *label, ink colour, const char *value, const char *suffix) {
    int width = (int)(strlen(label) + strlen(suffix)) + frame_width(out, value), gap = out->style.columns < 70 ? 2 : 3;
    if (out->column && out->column + gap + width > out->style.columns)
        frame_end_row(out);
    frame_move(out, out->column ? out->column + gap : 0);
    frame_put(out, INK_FAINT, "%s", label);
    frame_put(out, colour, "%s", value);
    frame_put(out, INK_FAINT, "%s", suffix);
}

static void put_progress_bar(frame *out, double share) {
    int width = out->style.columns - (int)strlen(" 100%"), filled = (int)(share * width);
    if (width < 10)
        return;
    for (int i = 0; i < width; i++)
        frame_put(out, i < filled ? INK_ACCENT : INK_FAINT, "%s",
                  i < filled ? frame_glyph(out, "━", "#") : frame_glyph(out, "─", "."));
    frame_put(out, INK_PLAIN, " %3d%%", (int)(100 * share));
    frame_end_row(out);
}

static void put_heading(frame *out, const top *self, bool roomy) {
    const history *past = self->past;
    int64_t steps = past->view.steps;
    bool has_length = steps > 0 && past->step <= steps;
    put_field(out, "", status_ink(self->now.state), self->now.state, "");
    put_field(out, "step ", INK_BOLD, figure_count(past->step).text,
              has_length ? path_format("/%s", figure_count(steps).text).text : "");
    if (!self->caught_up)
        put_field(out, "reading ", INK_WARNING, figure_in(follower_progress(&past->lines), UNIT_SHARE).text, "");
    else if (self->now.live && has_length && past->view.timed_steps)
        put_field(out, "", INK_BOLD, figure_seconds((double)(steps - past->step) * past->view.seconds_a_step).text,
                  " left");
    if (past->has_step && roomy)
        put_field(out, "", INK_PLAIN, figure_seconds(history_seconds(past)).text, " trained");
    int room = out->style.columns - out->column - 3;
    const char *name = frame_width(out, self->run.text) <= room ? self->run.text : path_name(self->run.text);
    if (room >= 8) {
        frame_move(out, out->style.columns - MIN(frame_width(out, name), room));
        frame_put(out, INK_BOLD, "%s", name);
    }
    frame_end_row(out);
    if (has_length && roomy)
        put_progress_bar(out, (double)past->step / (double)steps);
}

static void put_curve_field(frame *out, const char *label, ink colour, const series *values, unit of) {
    if (values->count)
        put_field(out, label, colour, figure_in(values->last, of).text, "");
}

static void put_figures(frame *out, const top *self, bool roomy) {
    const history *past = self->past;
    const series *curves = past->curves;
    double loss = curves[CURVE_LOSS].last;
    double speed = self->now.live ? past->recent_tokens / past->recent_seconds : past->tokens / past->step_seconds;
    if (past->has_step)
        put_field(out, "loss ", isnan(loss) ? INK_BAD : INK_ACCENT,
                  isnan(loss) ? "null" : figure_in(loss, UNIT_PLAIN).text, "");
    put_curve_field(out, "valid ", INK_WARNING, &curves[CURVE_VALID_LOSS], UNIT_PLAIN);
    put_curve_field(out, "valid accuracy ", INK_WARNING, &curves[CURVE_VALID_ACCURACY], UNIT_SHARE);
    put_curve_field(out, "macro F1 ", INK_WARNING, &past->valid_scores[SCORE_MACRO_F1], UNIT_SHARE);
    put_curve_field(out, "rmse ", INK_WARNING, &past->valid_scores[SCORE_RMSE], UNIT_PLAIN);
    if (isfinite(speed))
        put_field(out, "", INK_PLAIN, figure_in(speed, UNIT_COUNT).text, past->of_images ? " images/s" : " tokens/s");
    put_curve_field(out, "lr ", INK_PLAIN, &curves[CURVE_RATE], UNIT_PLAIN);
    if (roomy) {
        put_curve_field(out, "grad norm ", INK_PLAIN, &curves[CURVE_GRAD_NORM], UNIT_PLAIN);
        put_curve_field(out, "accuracy ", INK_PLAIN, &curves[CURVE_ACCURACY], UNIT_SHARE);
        if (past->epoch && out->column + 10 + (int)strlen(figure_count(past->epoch).text) <= out->style.columns)
            put_field(out, "epoch ", INK_PLAIN, figure_count(past->epoch).text, "");
    }
    if (out->column)
        frame_end_row(out);
}

static void put_records(frame *out, const history *past, int count) {
    size_t all = json_array_size(past->latest);
    for (size_t i = all - (size_t)count; i < all; i++) {
        const json_t *record = json_array_get(past->latest, i);
        char *text = view_text(&past->view, record);
        if (out->style.columns >= 50)
            frame_put(out, INK_FAINT, "%8s  ", figure_moment(json_get_figure(record, "time"), "%H:%M:%S").text);
        frame_put(out, view_ink(record), "%.*s", (int)strcspn(text, "\n"), text);
        frame_end_row(out);
        free(text);
    }
}

/* The rows that each part gets. A part that gets any also gets `gap` blank ones above it. */
typedef struct {
    int gap, stages, tables, curve, records;
} shares;

static int grant(int *left, int gap, int least, int most) {
    int granted = MIN(most, *left - gap);
    if (granted < least || granted <= 0)
        return 0;
    *left -= granted + gap;
    return granted;
}

static shares share_out(const top *self, int left, int columns) {
    int records = (int)json_array_size(self->past->latest), stages = (int)self->now.entries.count;
    bool draws = top_curve_has_values(self->past) && columns >= TOP_CURVE_LEAST_COLUMNS;
    shares out = {.gap = left >= 17};
    out.stages = stages ? grant(&left, out.gap, MIN(stages + 1, 3), MIN(stages + 1, MAX(left / 2, 8))) : 0;
    const int tables = top_tables_height(&self->now);
    out.tables = grant(&left, out.gap, MIN(tables, 3), MIN(tables, MAX(left / 2, 6)));
    out.curve = draws ? grant(&left, out.gap, TOP_CURVE_LEAST_ROWS, TOP_CURVE_LEAST_ROWS) : 0;
    out.records = grant(&left, out.gap, 1, MIN(records, out.curve ? MAX(left / 3 + 1, 2) : left));
    out.curve += out.curve ? grant(&left, 0, 1, 24 - out.curve) : 0;
    out.stages += out.stages ? grant(&left, 0, 1, stages + 1 - out.stages) : 0;
    out.tables += out.tables ? grant(&left, 0, 1, tables - out.tables) : 0;
    return out;
}

static void put_gap(frame *out, const shares *parts, int rows_below) {
    if (parts->gap && rows_below)
        frame_end_row(out);
}

static frame draw(const top *self, frame_style style, int rows, int verdict_rows) {
    frame out = {.style = style}, verdict = {.style = style};
    bool roomy = rows >= 20;
    put_heading(&out, self, roomy);
    put_figures(&out, self, roomy);
    if (self->now.cause)
        frame_put_wrapped(&out, status_ink(self->now.state), self->now.cause, verdict_rows);
    bottleneck slow = self->now.live ? bottleneck_now(self->past, &self->now, &self->plan)
                                     : bottleneck_overall(self->past, &self->plan);
    if (*slow.text && self->caught_up)
        frame_put_wrapped(&verdict, slow.stage ? INK_WARNING : INK_PLAIN, slow.text, verdict_rows);
    shares parts = share_out(self, rows - (int)(out.rows.count + verdict.rows.count), style.columns);
    put_gap(&out, &parts, parts.curve);
    if (parts.curve)
        top_curve_draw(&out, self->past, parts.curve);
    put_gap(&out, &parts, parts.stages);
    top_stages_draw(&out, &self->now, self->now.live ? slow.stage : NULL, parts.stages);
    frame_take(&out, &verdict);
    put_gap(&out, &parts, parts.tables);
    top_tables_draw(&out, &self->now, parts.tables);
    put_gap(&out, &parts, parts.records);
    put_records(&out, self->past, parts.records);
    while (out.rows.count > (size_t)rows)
        free(out.rows.items[--out.rows.count]);
    return out;
}

static void look_at_processes(top *self) {
    run_status earlier = self->now;
    self->now = run_status_read(self->run.text);
    run_status_measure(&self->now, &earlier);
    run_status_free(&earlier);
    run_manifest_free(&self->plan);
    self->plan = run_manifest_read(self->run.text);
}

static bool print_once(top *self, error *err) {
    const useconds_t sample_us = 200000; /* processor use is the difference of two samples */
    history_update(self->past, INFINITY);
    look_at_processes(self);
    if (self->now.live) {
        usleep(sample_us);
        look_at_processes(self);
    }
    self->caught_up = history_update(self->past, INFINITY);
    if (!follower_check(&self->past->lines, err))
        return false;
    frame_style style = terminal_style();
    style.colours = false;
    const int rows = MAX(26, 2 * (int)self->now.entries.count + 16) + 8 + 2 * top_tables_height(&self->now);
    frame out = draw(self, style, rows, 8);
    frame_print(&out, stdout);
    return fflush(stdout) == 0 || fail_errno(err, ERR_SYSTEM, "writing the output");
}

static bool watch(top *self, error *err) {
    const double frame_seconds = 0.5, reading_seconds = 0.15;
    terminal screen = terminal_open();
    bool ok;
    double looked_time = -INFINITY;
    do {
        if (clock_seconds() - looked_time >= 0.9 * frame_seconds) {
            looked_time = clock_seconds();
            look_at_processes(self);
        }
        self->caught_up = history_update(self->past, reading_seconds);
        ok = follower_check(&self->past->lines, err);
        const frame_style style = terminal_style();
        frame next = draw(self, style, style.rows, style.rows >= 14 ? 3 : 1);
        terminal_show(&screen, &next);
    } while (ok && terminal_wait(&screen, self->caught_up ? frame_seconds : 0));
    terminal_close(&screen);
    return ok;
}

int top_main(int argc, char **argv) {
    static top self;
    top_settings settings = {0};
    text_list words = options_command(argc, argv, "RUN", "Shows a run as it goes; q quits.", options, &settings);
    self.run = path_expand(words.items[0]);
    text_list_free(&words);
    error err;
    if (!run_folder_require(self.run.text, &err))
        return error_print("gradpipe top", &err);
    self.past = history_new(self.run.text);
    bool ok = settings.once || !terminal_is_capable() ? print_once(&self, &err) : watch(&self, &err);
    history_free(self.past);
    run_status_free(&self.now);
    run_manifest_free(&self.plan);
    return ok ? 0 : error_print("gradpipe top", &err);
}
