#include "compared.h"

#include <ctype.h>
#include <math.h>

#include "chart.h"
#include "formats/run/comparison.h"
#include "html.h"
#include "page.h"
#include "samples.h"
#include "settings.h"

/* The table has all runs, and the charts the best ones. */
typedef struct {
    comparison all;
    size_t charted;
    history *pasts[CHART_LINES];
    const char *names[CHART_LINES];
} compared;

static chart_line line_of(const compared *self, size_t run, const series *values) {
    return (chart_line){self->names[run], values, (int)run, .stands_out = run == 0 && self->all.has_best};
}

static void add_about(buffer *out, const compared *self) {
    static const char *const keys[] = {"run.model", "loader.data"};
    const char *separator = "";
    buffer_print(out, "<p class=about>");
    for (size_t i = 0; i < COUNT(keys); i++) {
        const char *value = compared_value(self->all.runs.items, keys[i]);
        EACH (key, &self->all.keys)
            value = text_equal(*key, keys[i]) ? NULL : value;
        if (!value)
            continue;
        buffer_print(out, "%s<bdi>", separator);
        html_text_cut(out, value, 200);
        buffer_print(out, "</bdi>");
        separator = " · ";
    }
    buffer_print(out, "</p>\n");
}

static void add_verdict(buffer *out, const comparison *all) {
    const compared_run *best = all->runs.items;
    const file_path model = all->has_best ? compared_model(best) : (file_path){""};
    const char *caveat = comparison_caveat(all);
    buffer_print(out, "<div id=verdict class='card %s'><b>", all->has_best && !caveat ? "finished" : "warning");
    html_name(out, comparison_verdict(all).text, SIZE_MAX);
    buffer_print(out, ".</b>");
    if (*model.text) {
        buffer_print(out, " That model is in <code>");
        html_name(out, path_format("%.300s%s", best->name, model.text + strlen(best->folder)).text, SIZE_MAX);
        buffer_print(out, "</code>.");
    }
    if (caveat)
        buffer_print(out, "<br/>%c%s.", toupper(*caveat), caveat + 1);
    buffer_print(out, "</div>\n");
}

static const char *class_of(const json_t *column) {
    return json_object_get(column, "key") ? "setting" : json_object_get(column, "unit") ? "number" : "word";
}

static void add_row(buffer *out, const compared *self, const json_t *table, size_t run) {
    const json_t *row = json_array_get(json_object_get(table, "rows"), run), *column;
    const bool is_best = run == 0 && self->all.has_best;
    buffer_print(out, "<tr%s>", is_best ? " class=best" : "");
    size_t index;
    json_array_foreach (json_object_get(table, "columns"), index, column) {
        const char *text = json_get_text(row, json_get_text(column, "name"));
        if (index == 0 && run < self->charted)
            buffer_print(out, "<td class='key %s'>", chart_line_classes(&(chart_line){.colour = (int)run}).text);
        else
            buffer_print(out, "<td class=%s>", class_of(column));
        html_text_cut(out, text ? text : "-", 200);
        if (index == 0 && is_best)
            buffer_print(out, " <span class=badge>best</span>");
    }
    buffer_print(out, "</tr>\n");
}

static void add_results(buffer *out, const compared *self) {
    json_t *table = comparison_table(&self->all), *column;
    size_t index;
    buffer_print(out, "<div id=results class=card><div class=scrolls><table><tr>");
    json_array_foreach (json_object_get(table, "columns"), index, column) {
        const char *key = json_get_text(column, "key");
        buffer_print(out, "<th class=%s title='", class_of(column));
        html_name(out, key ? key : "", 200);
        buffer_print(out, "'>");
        html_name(out, json_get_text(column, "title"), 80);
    }
    buffer_print(out, "</tr>\n");
    for (size_t run = 0; run < self->all.runs.count; run++)
        add_row(out, self, table, run);
    buffer_print(out, "</table></div></div>\n");
    json_decref(table);
}

static const struct {
    const char *id, *title;
    unit of;
    axis_style style;
    int curve; /* a curve_kind, or CURVE_COUNT plus a score_kind */
    enum { PLAIN, DOTTED, NOISY } look;
} charts[] = {
    {"valid-loss", "Validation loss", UNIT_PLAIN, AXIS_FITTED, CURVE_VALID_LOSS, DOTTED},
    {"loss", "Training loss", UNIT_PLAIN, AXIS_FITTED, CURVE_LOSS, NOISY},
    {"accuracy", "Validation accuracy", UNIT_SHARE, AXIS_FITTED, CURVE_VALID_ACCURACY, DOTTED},
    {"macro-f1", "Validation macro F1", UNIT_SHARE, AXIS_FITTED, CURVE_COUNT + SCORE_MACRO_F1, DOTTED},
    {"rmse", "Validation RMSE", UNIT_PLAIN, AXIS_FITTED, CURVE_COUNT + SCORE_RMSE, DOTTED},
    {"rate", "Learning rate", UNIT_PLAIN, AXIS_FROM_ZERO, CURVE_RATE, PLAIN},
    {"grad-norm", "Gradient norm", UNIT_PLAIN, AXIS_FITTED, CURVE_GRAD_NORM, NOISY},
    {"throughput", "Throughput", UNIT_COUNT, AXIS_FROM_ZERO, CURVE_THROUGHPUT, NOISY},
};

/* The validation before the first step lies so far off that it would flatten the differences between runs. The result
 * borrows the buckets. */
static series after_training_began(const series *values) {
    series rest = *values;
    if (rest.buckets.count > 2 && rest.buckets.items->last_step == 0) {
        rest.count -= rest.buckets.items->count;
        rest.buckets.items++, rest.buckets.count--;
    }
    return rest;
}

static void add_charts(buffer *out, const compared *self) {
    page_add_learning_heading(out);
    buffer_print(out, "<div class='charts runs'>\n");
    const size_t start = out->count;
    for (size_t i = 0; i < COUNT(charts); i++) {
        const int curve = charts[i].curve;
        chart each = {charts[i].id, charts[i].title, charts[i].of, charts[i].style, .is_wide = out->count == start};
        series shown[CHART_LINES];
        for (size_t run = 0; run < self->charted; run++) {
            const history *past = self->pasts[run];
            shown[run] = after_training_began(curve < CURVE_COUNT ? &past->curves[curve]
                                                                  : &past->valid_scores[curve - CURVE_COUNT]);
            each.lines[run] = line_of(self, run, &shown[run]);
            each.lines[run].dotted = charts[i].look == DOTTED;
            each.lines[run].noisy = charts[i].look == NOISY;
        }
        report_chart_of_runs(out, &each);
    }
    buffer_print(out, "</div>\n");
    if (self->charted < self->all.runs.count)
        buffer_print(out, "<p><small>The best %zu runs are charted.</small></p>\n", self->charted);
}

static void add_page(buffer *out, const compared *self) {
    const file_path title =
        path_format("%zu run%s compared", self->all.runs.count, self->all.runs.count == 1 ? "" : "s");
    page_open(out, title.text);
    buffer_print(out, "<header><h1>%s</h1></header>\n", title.text);
    add_about(out, self);
    add_verdict(out, &self->all);
    add_results(out, self);
    report_settings(out, "Settings in common", &self->all.runs.items->plan, &self->all.keys);
    add_charts(out, self);
    report_samples_compared(out, self->pasts, self->names, self->charted);
    page_open_footer(out);
    buffer_print(out,
                 " A train loss is the mean of the last %d steps. Validation scores are those of the best step, and a "
                 "test is that of best/ if the run has one.",
                 RESULTS_LAST_STEPS);
    page_close(out);
}

bool report_compared(buffer *out, const text_list *folders, error *err) {
    compared self = {0};
    bool ok = comparison_read(&self.all, folders, err);
    for (; ok && self.charted < MIN(self.all.runs.count, (size_t)CHART_LINES); self.charted++) {
        const compared_run *run = &self.all.runs.items[self.charted];
        history *past = self.pasts[self.charted] = history_new(run->folder);
        self.names[self.charted] = run->name;
        history_update(past, INFINITY);
        ok = follower_check(&past->lines, err);
    }
    if (ok)
        add_page(out, &self);
    for (size_t i = 0; i < self.charted; i++)
        history_free(self.pasts[i]);
    comparison_free(&self.all);
    return ok;
}
