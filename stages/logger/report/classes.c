#include "classes.h"

#include <math.h>

#include "chart.h"
#include "formats/run/scores_text.h"
#include "html.h"

/* Up to FEW classes are listed in order, with the matrix as a table of counts. */
enum { FEW = 12, MOST_DRAWN = 128, NAME_BYTES = 200, PATH_BYTES = 1000 };

static void add_name(buffer *out, const json_t *entry, const char *key) {
    buffer_print(out, "<bdi>");
    html_name(out, json_get_text(entry, key) ? json_get_text(entry, key) : "?", NAME_BYTES);
    buffer_print(out, "</bdi>");
}

static void add_figure(buffer *out, const json_t *entry, const char *key, unit of) {
    buffer_print(out, "<td class=number>%s", figure_in(json_get_figure(entry, key), of).text);
}

static void open_part(buffer *out, const char *name, const char *title, const char *note) {
    buffer_print(out, "<section class=%s><h3>%s <small>%s</small></h3><div class=pane>", name, title, note);
}

static void close_table(buffer *out) {
    buffer_print(out, "</table></div></section>\n");
}

static void add_class_table(buffer *out, const json_t *record) {
    json_t *entries = scores_sorted_classes(record, FEW), *entry;
    const bool is_regression = json_object_get(record, "rmse");
    const int64_t shown = (int64_t)json_array_size(entries), classes = json_get_integer(record, "classes", 0);
    if (shown) {
        const file_path note = path_format("%s of %s%s", figure_count(shown).text, figure_count(classes).text,
                                           is_regression ? "" : ", the lowest F1 first");
        open_part(out, "per-class", "By class", classes > FEW ? note.text : "");
        buffer_print(out, "<table><tr><th>class%s</tr>\n",
                     is_regression ? "<th class=number>RMSE<th class=number>Pearson"
                                   : "<th class=number>precision<th class=number>recall<th class=number>F1"
                                     "<th class=number>support");
    }
    size_t index;
    json_array_foreach (entries, index, entry) {
        buffer_print(out, "<tr><td>");
        add_name(out, entry, "class");
        if (is_regression) {
            add_figure(out, entry, "rmse", UNIT_PLAIN);
            add_figure(out, entry, "pearson", UNIT_PLAIN);
        } else {
            add_figure(out, entry, "precision", UNIT_SHARE);
            add_figure(out, entry, "recall", UNIT_SHARE);
            add_figure(out, entry, "f1", UNIT_SHARE);
            add_figure(out, entry, "support", UNIT_COUNT);
        }
        buffer_print(out, "</tr>\n");
    }
    if (shown)
        close_table(out);
    json_decref(entries);
}

static const json_t *class_at(const json_t *record, size_t id) {
    return json_array_get(json_object_get(record, "per_class"), id);
}

static double count_at(const json_t *record, size_t label, size_t predicted) {
    return json_number_value(json_array_get(json_array_get(json_object_get(record, "confusion"), label), predicted));
}

/* From 0 to 1, by the cell's share of its row. The root lets a few mistakes show beside many hits. */
static double strength_at(const json_t *record, size_t label, size_t predicted) {
    return sqrt(
        fmin(fmax(count_at(record, label, predicted) / json_get_figure(class_at(record, label), "support"), 0), 1));
}

static void add_matrix_table(buffer *out, const json_t *record, size_t size) {
    buffer_print(out, "<table><tr><th>");
    for (size_t predicted = 0; predicted < size; predicted++)
        buffer_print(out, "<th class=number>%zu", predicted);
    for (size_t label = 0; label < size; label++) {
        buffer_print(out, "</tr>\n<tr><td><small>%zu</small> ", label);
        add_name(out, class_at(record, label), "class");
        for (size_t predicted = 0; predicted < size; predicted++)
            buffer_print(out, "<td class='number %s' style='--share:%.0f%%'>%s", label == predicted ? "c0" : "c4",
                         50 * strength_at(record, label, predicted),
                         figure_in(count_at(record, label, predicted), UNIT_COUNT).text);
    }
    buffer_print(out, "</tr>");
    close_table(out);
}

static void add_matrix_map(buffer *out, const json_t *record, size_t size) {
    buffer_print(out, "<svg viewBox='0 0 %zu %zu'>\n", size, size);
    for (size_t label = 0; label < size; label++) {
        for (size_t predicted = 0; predicted < size; predicted++) {
            if (!(count_at(record, label, predicted) > 0))
                continue;
            const char *from = json_get_text(class_at(record, label), "class"),
                       *to = json_get_text(class_at(record, predicted), "class");
            buffer_print(out, "<rect class=%s x=%zu y=%zu width=1 height=1 opacity=%.2f><title>%s: ",
                         label == predicted ? "c0" : "c4", predicted, label,
                         0.1 + 0.9 * strength_at(record, label, predicted),
                         figure_in(count_at(record, label, predicted), UNIT_COUNT).text);
            html_name(out, from ? from : "?", 80);
            buffer_print(out, " taken for ");
            html_name(out, to ? to : "?", 80);
            buffer_print(out, "</title></rect>\n");
        }
    }
    buffer_print(out, "</svg></div></section>\n");
}

static void add_matrix(buffer *out, const json_t *record) {
    const size_t size = scores_matrix_size(record);
    if (!size || size > MOST_DRAWN)
        return;
    open_part(out, "matrix", "Confusion",
              size <= FEW ? "a row for each label, a column for each prediction"
                          : "a row for each label; point at a cell for its classes");
    (size <= FEW ? add_matrix_table : add_matrix_map)(out, record, size);
}

static void add_pairs(buffer *out, const json_t *record) {
    const json_t *pairs = json_object_get(record, "most_confused"), *pair;
    if (!json_array_size(pairs) || json_get_integer(record, "classes", 0) <= FEW)
        return;
    open_part(out, "confused", "Most confused", "");
    buffer_print(out, "<table><tr><th>label<th>taken for<th class=number>records</tr>\n");
    size_t index;
    json_array_foreach (pairs, index, pair) {
        buffer_print(out, "<tr><td>");
        add_name(out, pair, "label");
        buffer_print(out, "<td>");
        add_name(out, pair, "predicted");
        add_figure(out, pair, "count", UNIT_COUNT);
        buffer_print(out, "</tr>\n");
    }
    close_table(out);
}

static void add_mistakes(buffer *out, const json_t *record) {
    const json_t *mistakes = json_object_get(record, "mistakes"), *mistake;
    if (!json_array_size(mistakes))
        return;
    open_part(out, "mistakes", "Worst mistakes", "");
    buffer_print(out, "<table><tr><th>record<th>mistake<th class=number>loss</tr>\n");
    size_t index;
    json_array_foreach (mistakes, index, mistake) {
        buffer_print(out, "<tr><td><code><bdi>");
        html_text_cut(out, json_get_text(mistake, "file") ? json_get_text(mistake, "file") : "?", PATH_BYTES);
        buffer_print(out, "</bdi>");
        if (json_get_integer(mistake, "line", 0))
            buffer_print(out, ":%" PRId64, json_get_integer(mistake, "line", 0));
        buffer words = {0};
        scores_text_add_mistake(&words, mistake, NAME_BYTES);
        buffer_print(out, "</code><td>");
        html_name(out, words.items, SIZE_MAX);
        free(words.items);
        add_figure(out, mistake, "loss", UNIT_PLAIN);
        buffer_print(out, "</tr>\n");
    }
    close_table(out);
}

static void add_evaluation(buffer *out, const json_t *record, scored_split split, bool is_open) {
    static const char *const ids[] = {"valid", "test", "best-test"};
    static const char *const titles[] = {"Validation", "Test", "Test of the best step"};
    const int64_t step = json_get_integer(record, "best_step", json_get_integer(record, "step", 0));
    buffer_print(out,
                 "<details id=%s-scores class=card%s><summary>%s <small>step %s, %s records</small></summary>\n"
                 "<div class=scores>\n",
                 ids[split], is_open ? " open" : "", titles[split], figure_count(step).text,
                 figure_count(json_get_integer(record, "rows", 0)).text);
    add_class_table(out, record);
    add_matrix(out, record);
    add_pairs(out, record);
    add_mistakes(out, record);
    buffer_print(out, "</div></details>\n");
}

static void add_charts(buffer *out, const history *past) {
    static const struct {
        const char *id, *title;
        unit of;
        axis_style style;
    } charts[SCORE_COUNT] = {[SCORE_MACRO_F1] = {"macro-f1", "Macro F1", UNIT_SHARE, AXIS_FROM_ZERO},
                             [SCORE_MICRO_F1] = {"micro-f1", "Micro F1", UNIT_SHARE, AXIS_FROM_ZERO},
                             [SCORE_RMSE] = {"rmse", "RMSE", UNIT_PLAIN, AXIS_FROM_ZERO},
                             [SCORE_PEARSON] = {"pearson", "Pearson’s correlation", UNIT_PLAIN, AXIS_FITTED}};
    buffer_print(out, "<div id=score-charts class=charts>\n");
    for (score_kind kind = 0; kind < SCORE_COUNT; kind++)
        report_chart(out, past,
                     &(chart){charts[kind].id, charts[kind].title, charts[kind].of, charts[kind].style,
                              .lines = {{"validation", &past->valid_scores[kind], 1, .dotted = true},
                                        {"test", &past->test_scores[kind], 2, .dotted = true}}});
    buffer_print(out, "</div>\n");
}

void report_classes(buffer *out, const history *past) {
    json_t *const *scored = past->scored;
    if (!scored[SCORED_VALID] && !scored[SCORED_TEST])
        return;
    buffer_print(out, "<h2>Scores</h2>\n");
    add_charts(out, past);
    for (scored_split split = 0; split < SCORED_COUNT; split++)
        if (scored[split])
            add_evaluation(out, scored[split], split, split == (scored[SCORED_TEST] ? SCORED_TEST : SCORED_VALID));
}
