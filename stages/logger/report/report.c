#include "report.h"

#include <math.h>
#include <sys/stat.h>

#include "base/options.h"
#include "chart.h"
#include "classes.h"
#include "compared.h"
#include "experts.h"
#include "formats/run/run_folder.h"
#include "graph.h"
#include "html.h"
#include "page.h"
#include "samples.h"
#include "settings.h"
#include "stages/logger/history/bottleneck.h"
#include "tables.h"

#define COMPARISON_PAGE "comparison.html"

typedef struct {
    const char *out;
} command_settings;

static const option options[] = {
    {"out", OPTION_AT(command_settings, out),
     .help = "Where to write the page. Unset, it is report.html in the run folder, or for several runs " COMPARISON_PAGE
             " in the present folder."},
    {0},
};

typedef struct {
    const char *name;
    history *past;
    run_status now;
    run_manifest plan;
} report;

/* The colours of the waits follow those of forward, backward and optimizer. */
enum { FIRST_WAIT_COLOUR = 3, WAIT_COLOURS = 5 };

/* Without the reason why it is no GPU, which the table of starts has. */
static file_path device_of(const json_t *start) {
    const char *device = json_get_text(start, "device");
    const char *reason = device && text_starts(device, "on the CPU") ? strstr(device, " (") : NULL;
    return path_format("%.*s", reason ? (int)MIN(reason - device, 1000) : 1000, device ? device : "");
}

static void add_about(buffer *out, const report *self) {
    const json_t *start = self->past->start;
    int64_t all = json_get_integer(start, "parameters", 0), trainable = json_get_integer(start, "trainable", all);
    int64_t replicas = json_get_integer(start, "replicas", 1);
    file_path size = trainable == all ? path_format("%s parameters", figure_count(all).text)
                                      : path_format("%s of %s parameters trained", figure_count(trainable).text,
                                                    figure_count(all).text);
    file_path copies = path_format("%" PRId64 " replicas", replicas);
    const file_path device = device_of(start);
    const char *facts[] = {run_manifest_value(&self->plan, "run", "model"),
                           all ? size.text : NULL,
                           run_manifest_value(&self->plan, "loader", "data"),
                           replicas > 1 ? copies.text : NULL,
                           *device.text ? device.text : NULL,
                           json_get_text(start, "precision")},
               *separator = "";
    buffer_print(out, "<p class=about>");
    for (size_t i = 0; i < COUNT(facts); i++) {
        if (!facts[i])
            continue;
        buffer_print(out, "%s<bdi>", separator);
        html_text_cut(out, facts[i], 200);
        buffer_print(out, "</bdi>");
        separator = " · ";
    }
    buffer_print(out, "</p>\n");
}

static void add_heading(buffer *out, const report *self) {
    const char *state = self->now.state;
    const char *look = text_equal(state, "finished") || text_equal(state, "running") || text_equal(state, "failed")
                           ? state
                           : "warning";
    buffer_print(out, "<header><h1>");
    html_text(out, self->name);
    buffer_print(out, "</h1><span id=state class=%s>", look);
    html_text_cut(out, state, 40);
    buffer_print(out, "</span></header>\n");
    add_about(out, self);
    const char *early = json_get_text(self->past->finish, "cause");
    if (early && !self->now.cause) {
        buffer_print(out, "<div id=early class='card finished'>Finished early: ");
        html_text_cut(out, early, 1000);
        buffer_print(out, "</div>\n");
    }
    if (self->now.cause) {
        buffer_print(out, "<div id=cause class='card %s'>", look);
        html_text_cut(out, self->now.cause, 4000);
        buffer_print(out, "</div>\n");
    }
}

/* All three texts are our own. */
static void add_tile(buffer *out, const char *title, figure value, const char *note) {
    buffer_print(out, "<div class=card><dt>%s</dt><dd><b>%s</b><small>%s</small></dd></div>\n", title, value.text,
                 note);
}

static void add_result_tiles(buffer *out, const history *past) {
    const series *curves = past->curves;
    if (past->has_step)
        add_tile(out, "Loss",
                 isnan(curves[CURVE_LOSS].last) ? (figure){"null"} : figure_in(curves[CURVE_LOSS].last, UNIT_PLAIN),
                 past->null_losses.count
                     ? path_format("%s without one", figure_count(past->null_losses.count).text).text
                     : "of the last step");
    if (curves[CURVE_VALID_LOSS].count)
        add_tile(out, "Validation loss", figure_in(curves[CURVE_VALID_LOSS].last, UNIT_PLAIN),
                 curves[CURVE_VALID_LOSS].last == past->best_valid_loss
                     ? "the best so far"
                     : path_format("best %s, step %s", figure_in(past->best_valid_loss, UNIT_PLAIN).text,
                                   figure_count(past->best_valid_step).text)
                           .text);
    if (curves[CURVE_VALID_ACCURACY].count)
        add_tile(
            out, "Validation accuracy", figure_in(curves[CURVE_VALID_ACCURACY].last, UNIT_SHARE),
            path_format("best %s", figure_in(series_total(&curves[CURVE_VALID_ACCURACY]).high, UNIT_SHARE).text).text);
    const series *scores = past->valid_scores;
    if (scores[SCORE_MACRO_F1].count)
        add_tile(out, "Validation macro F1", figure_in(scores[SCORE_MACRO_F1].last, UNIT_SHARE),
                 path_format("best %s", figure_in(series_total(&scores[SCORE_MACRO_F1]).high, UNIT_SHARE).text).text);
    if (scores[SCORE_RMSE].count)
        add_tile(out, "Validation RMSE", figure_in(scores[SCORE_RMSE].last, UNIT_PLAIN),
                 scores[SCORE_PEARSON].count
                     ? path_format("Pearson %s", figure_in(scores[SCORE_PEARSON].last, UNIT_PLAIN).text).text
                     : "");
    if (curves[CURVE_TEST_LOSS].count)
        add_tile(out, "Test loss", figure_in(curves[CURVE_TEST_LOSS].last, UNIT_PLAIN),
                 curves[CURVE_TEST_ACCURACY].count
                     ? path_format("accuracy %s", figure_in(curves[CURVE_TEST_ACCURACY].last, UNIT_SHARE).text).text
                     : "");
}

static const char *speed_unit(const history *past) {
    return past->of_images ? "images a second" : "tokens a second";
}

static void add_summary(buffer *out, const history *past) {
    buffer_print(out, "<dl id=summary>\n");
    add_tile(out, "Step", figure_count(past->step),
             past->view.steps ? path_format("of %s", figure_count(past->view.steps).text).text : "");
    add_result_tiles(out, past);
    if (past->step_seconds > 0) {
        add_tile(
            out, "Time", figure_seconds(history_seconds(past)),
            path_format("%s %s", figure_in(past->tokens, UNIT_COUNT).text, past->of_images ? "images" : "tokens").text);
        add_tile(out, "Throughput", figure_in(past->tokens / past->step_seconds, UNIT_COUNT), speed_unit(past));
    }
    static const struct {
        const char *title;
        note_kind kind;
    } troubles[] = {{"Restarts", NOTE_RESTART}, {"Spikes", NOTE_SPIKE}, {"Skipped updates", NOTE_SKIP}};
    for (size_t i = 0; i < COUNT(troubles); i++)
        if (past->notes[troubles[i].kind].marks.count)
            add_tile(out, troubles[i].title, figure_count(past->notes[troubles[i].kind].marks.count), "");
    buffer_print(out, "</dl>\n");
}

static void add_task_charts(buffer *out, const history *past) {
    chart train = {"task-loss", "Loss by task", UNIT_PLAIN, .style = AXIS_FITTED},
          valid = {"valid-task-loss", "Validation loss by task", UNIT_PLAIN, .style = AXIS_FITTED};
    for (size_t i = 0; i < past->tasks.count; i++) {
        const named_series *task = &past->tasks.items[i];
        train.lines[i] = (chart_line){task->name, &task->train, .colour = (int)i, .noisy = true};
        valid.lines[i] = (chart_line){task->name, &task->valid, (int)i, .dotted = true};
    }
    report_chart(out, past, &train);
    report_chart(out, past, &valid);
}

static void add_learning(buffer *out, const history *past) {
    const series *curves = past->curves;
    page_add_learning_heading(out);
    buffer_print(out, "%s<div class=charts>\n", past->has_step ? "" : "<p>No step has been taken.</p>\n");
    report_chart(out, past,
                 &(chart){"loss", "Loss", UNIT_PLAIN, AXIS_FITTED, .leading = true,
                          .lines = {{"training", &curves[CURVE_LOSS], .colour = 0, .noisy = true},
                                    {"validation", &curves[CURVE_VALID_LOSS], 1, .dotted = true},
                                    {"test", &curves[CURVE_TEST_LOSS], 2, .dotted = true}}});
    add_task_charts(out, past);
    report_chart(out, past,
                 &(chart){"accuracy", "Accuracy", UNIT_SHARE, AXIS_FROM_ZERO,
                          .lines = {{"training", &curves[CURVE_ACCURACY], .colour = 0, .noisy = true},
                                    {"validation", &curves[CURVE_VALID_ACCURACY], 1, .dotted = true},
                                    {"test", &curves[CURVE_TEST_ACCURACY], 2, .dotted = true}}});
    report_chart(out, past,
                 &(chart){"rate", "Learning rate", UNIT_PLAIN, AXIS_FROM_ZERO,
                          .lines = {{"lr", &curves[CURVE_RATE], .colour = 0}}});
    report_chart(out, past,
                 &(chart){"grad-norm", "Gradient norm", UNIT_PLAIN, AXIS_FITTED,
                          .lines = {{"before clipping", &curves[CURVE_GRAD_NORM], .colour = 0, .noisy = true}}});
    buffer_print(out, "</div>\n");
    if (past->has_more_tasks)
        buffer_print(out, "<p><small>The first %d tasks are charted; metrics.jsonl has the others.</small></p>\n",
                     HISTORY_TASKS);
}

typedef struct {
    buffer bar, rows;
    double all_seconds, used_seconds;
    int64_t steps;
} time_table;

static void add_time_part(time_table *self, const char *look, const char *prefix, const char *name, double seconds) {
    double share = seconds / self->all_seconds;
    if (!(share >= 0.0005)) { /* it would read 0.0% */
        self->used_seconds += seconds;
        return;
    }
    buffer_print(&self->bar, "<rect class=%s x='%.2f%%' width='%.2f%%' height='100%%'/>", look,
                 100 * self->used_seconds / self->all_seconds, 100 * share);
    buffer_print(&self->rows, "<tr><td class='key %s'>%s", look, prefix);
    html_text_cut(&self->rows, name, 80);
    buffer_print(&self->rows, "<td class=number>%s<td class='number wide'>%s<td class=number>%s</tr>\n",
                 figure_in(seconds, UNIT_SECONDS).text, figure_in(seconds / (double)self->steps, UNIT_SECONDS).text,
                 figure_in(share, UNIT_SHARE).text);
    self->used_seconds += seconds;
}

static int wait_colour(size_t index) {
    return FIRST_WAIT_COLOUR + (int)(index % WAIT_COLOURS);
}

static void add_time_table(buffer *out, const report *self) {
    const history *past = self->past;
    time_table table = {.all_seconds = history_seconds(past),
                        .steps = past->curves[CURVE_LOSS].count + past->null_losses.count};
    add_time_part(&table, "c0", "", "forward", past->forward_seconds);
    add_time_part(&table, "c1", "", "backward", past->backward_seconds);
    add_time_part(&table, "c2", "", "optimizer", past->optimizer_seconds);
    for (size_t i = 0; i < past->waits.count; i++)
        add_time_part(&table, path_format("c%d", wait_colour(i)).text, "waiting for ", past->waits.items[i].name,
                      series_total(&past->waits.items[i].train).sum);
    add_time_part(&table, "other", "", "other work in steps", fmax(past->step_seconds - table.used_seconds, 0));
    add_time_part(&table, "between", "", "between steps: evaluation, last saves, pauses",
                  table.all_seconds - past->step_seconds);
    buffer_print(out, "<div id=time class=card><h3>Where the time went</h3><p>");
    html_text(out, bottleneck_overall(past, &self->plan).text);
    buffer_print(out,
                 ".</p><svg height='22'>%s</svg>\n<table><tr><th><th class=number>in all<th class='number wide'>a step"
                 "<th class=number>share</tr>\n%s</table></div>\n",
                 table.bar.count ? table.bar.items : "", table.rows.count ? table.rows.items : "");
    free(table.bar.items), free(table.rows.items);
}

static void add_speed(buffer *out, const report *self) {
    const history *past = self->past;
    const series *curves = past->curves;
    if (!(past->step_seconds > 0))
        return;
    buffer_print(out, "<h2>Speed and memory</h2>\n");
    add_time_table(out, self);
    buffer_print(out, "<div class=charts>\n");
    report_chart(out, past,
                 &(chart){"throughput", "Throughput", UNIT_COUNT, AXIS_FROM_ZERO,
                          .lines = {{speed_unit(past), &curves[CURVE_THROUGHPUT], .colour = 0, .noisy = true}}});
    report_chart(out, past,
                 &(chart){"memory", "Trainers’ memory", UNIT_BYTES, AXIS_FROM_ZERO,
                          .lines = {{"device", &curves[CURVE_DEVICE_BYTES], .colour = 0},
                                    {"host", &curves[CURVE_HOST_BYTES], .colour = 1}}});
    chart waits = {"waits", "Waiting in a step", UNIT_SECONDS, .style = AXIS_FROM_ZERO};
    for (size_t i = 0, used = 0; i < past->waits.count; i++)
        if (series_total(&past->waits.items[i].train).sum > 0)
            waits.lines[used++] =
                (chart_line){past->waits.items[i].name, &past->waits.items[i].train, .colour = wait_colour(i)};
    report_chart(out, past, &waits);
    buffer_print(out, "</div>\n");
}

static void add_footer(buffer *out, const report *self) {
    const history *past = self->past;
    const char *hash = json_get_text(past->ending, "weights_hash");
    page_open_footer(out);
    if (past->curves[CURVE_LOSS].shift)
        buffer_print(out, " A line is the mean of up to %s steps, and its band their lowest and highest.",
                     figure_count(INT64_C(1) << past->curves[CURVE_LOSS].shift).text);
    if (past->unreadable_lines)
        buffer_print(out, " Lines of metrics.jsonl that are no records: %s.",
                     figure_count(past->unreadable_lines).text);
    if (hash) {
        buffer_print(out, " weights_hash <code>");
        html_text_cut(out, hash, 200);
        buffer_print(out, "</code>");
    }
    page_close(out);
}

static void add_page(buffer *out, const report *self) {
    page_open(out, self->name);
    add_heading(out, self);
    add_summary(out, self->past);
    report_settings(out, "Settings", &self->plan, NULL);
    add_learning(out, self->past);
    report_samples(out, self->past);
    report_classes(out, self->past);
    report_experts(out, self->past);
    add_speed(out, self);
    report_tables(out, self->past);
    report_graph(out, &self->plan, &self->now, self->past);
    if (self->plan.text.count) {
        buffer_print(out, "<details id=manifest class=card><summary>Manifest <small>" RUN_MANIFEST
                          "</small></summary><pre>");
        html_lines(out, self->plan.text.items, self->plan.text.count);
        buffer_print(out, "</pre></details>\n");
    }
    add_footer(out, self);
}

static bool report_one(const char *run, const char *out, error *err) {
    if (!run_folder_require(run, err))
        return false;
    file_path full;
    report self = {path_name(realpath(run, full.text) ? full.text : run), history_new(run), run_status_read(run),
                   run_manifest_read(run)};
    history_update(self.past, INFINITY);
    buffer page = {0};
    add_page(&page, &self);
    const file_path path = out ? path_expand(out) : path_join(run, RUN_REPORT);
    const bool ok = follower_check(&self.past->lines, err) &&
                    (out || !page_is_users_file(path.text) || run_keep_file(run, RUN_REPORT, err)) &&
                    page_write(path.text, &page, err);
    free(page.items);
    history_free(self.past);
    run_status_free(&self.now);
    run_manifest_free(&self.plan);
    return ok;
}

static bool report_several(const text_list *runs, const char *out, error *err) {
    if (!out && page_is_users_file(COMPARISON_PAGE))
        return fail(err, ERR_INPUT, COMPARISON_PAGE " is not a report of gradpipe's; name another file with --out");
    buffer page = {0};
    const bool ok =
        report_compared(&page, runs, err) && page_write(out ? path_expand(out).text : COMPARISON_PAGE, &page, err);
    free(page.items);
    return ok;
}

/* So that a slip of the hand does not put the page in place of a data file. */
static bool check_out(const char *out, error *err) {
    const file_path path = path_expand(out);
    struct stat info;
    const bool has_content = stat(path.text, &info) == 0 && S_ISREG(info.st_mode) && info.st_size > 0;
    return !has_content || text_ends(out, ".html") || text_ends(out, ".htm") || !page_is_users_file(path.text) ||
           fail(err, ERR_INPUT, "--out: %s exists and is no web page; name another file, or remove it", out);
}

int report_main(int argc, char **argv) {
    command_settings settings = {0};
    text_list words =
        options_command(argc, argv, "RUN...", "Writes one HTML page: a run's report, or several runs side by side.",
                        options, &settings);
    error err;
    const bool ok = (!settings.out || check_out(settings.out, &err)) &&
                    (words.count == 1 ? report_one(path_expand(words.items[0]).text, settings.out, &err)
                                      : report_several(&words, settings.out, &err));
    text_list_free(&words);
    return ok ? 0 : error_print("gradpipe report", &err);
}
