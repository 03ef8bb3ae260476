#include "chart.h"

#include <math.h>

#include "html.h"

/* Paths are drawn on a square of SIDE, which is stretched over the plot. All else is placed by percentages. */
enum { SIDE = 1000, PALETTE = 8, MOST_DOTS = 60, MOST_RULES = 30, LANE_PIXELS = 16 };

typedef struct {
    axis steps, values;
} plot_area;

static double across(const plot_area *on, double step) {
    return axis_place(&on->steps, step);
}

static double down(const plot_area *on, double value) {
    return 1 - axis_place(&on->values, value);
}

figure chart_line_classes(const chart_line *line) {
    figure out;
    snprintf(out.text, sizeof out.text, "c%d%s%s%s%s", line->colour % PALETTE, line->colour >= PALETTE ? " dashed" : "",
             line->dotted ? " dotted" : "", line->noisy ? " noisy" : "", line->stands_out ? " best" : "");
    return out;
}

static void add_grid(buffer *out, const plot_area *on, unit of, bool has_values) {
    for (int i = 0; has_values && i < on->values.tick_count; i++) {
        double y = 100 * down(on, on->values.ticks[i]);
        buffer_print(out, "<line class=grid x2='100%%' y1='%.2f%%' y2='%.2f%%'/>", y, y);
        buffer_print(out, "<text class=left x='-8' y='%.2f%%' dy='4'>%s</text>", y,
                     figure_brief(on->values.ticks[i], of).text);
    }
    buffer_print(out, "<line class=base x2='100%%' y1='100%%' y2='100%%'/>");
    for (int i = 0; i < on->steps.tick_count; i++)
        buffer_print(out, "<text class=below x='%.2f%%' y='100%%' dy='16'>%s</text>",
                     100 * across(on, on->steps.ticks[i]), figure_brief(on->steps.ticks[i], UNIT_COUNT).text);
}

static void add_point(buffer *out, const plot_area *on, char command, const bucket *at, double value) {
    buffer_print(out, "%c%.1f %.0f", command, SIDE * across(on, bucket_middle(at)), SIDE * down(on, value));
}

/* Each unbroken stretch of buckets is a line through their means, and a band between their extremes. */
static void add_stretch(buffer *line, buffer *band, const plot_area *on, const bucket *first, const bucket *end) {
    for (const bucket *each = first; each < end; each++) {
        add_point(line, on, each == first ? 'M' : 'L', each, bucket_mean(each));
        add_point(band, on, each == first ? 'M' : 'L', each, each->high);
    }
    for (const bucket *each = end; each-- > first;)
        add_point(band, on, 'L', each, each->low);
    buffer_print(line, "h0"); /* so that a lone point shows */
    buffer_print(band, "z");
}

static void add_paths(buffer *lines, buffer *bands, const plot_area *on, const chart_line *source) {
    buffer band = {0};
    const bucket *first = source->values->buckets.items, *last = first + source->values->buckets.count;
    buffer_print(lines, "<path class='line %s' d='", chart_line_classes(source).text);
    for (const bucket *end = first; end < last; first = end) {
        while (end < last && (end->count > 0) == (first->count > 0))
            end++;
        if (first->count)
            add_stretch(lines, &band, on, first, end);
    }
    buffer_print(lines, "'/>");
    if (source->values->shift && band.count)
        buffer_print(bands, "<path class='band %s' d='%s'/>", chart_line_classes(source).text, band.items);
    free(band.items);
}

static void add_dots(buffer *out, const plot_area *on, const chart_line *line) {
    if (line->values->buckets.count > (line->dotted ? MOST_DOTS : 1))
        return;
    EACH (each, &line->values->buckets)
        if (each->count)
            buffer_print(out, "<circle class='%s' cx='%.2f%%' cy='%.2f%%' r='3.5'/>", chart_line_classes(line).text,
                         100 * across(on, bucket_middle(each)), 100 * down(on, bucket_mean(each)));
}

static void add_rules(buffer *out, const plot_area *on, const series *marks, const char *kind) {
    if (marks->buckets.count > MOST_RULES)
        return;
    EACH (each, &marks->buckets) {
        double x = 100 * across(on, bucket_middle(each));
        buffer_print(out, "<line class='rule %s' x1='%.2f%%' x2='%.2f%%' y2='100%%'/>", kind, x, x);
    }
}

/* For the script that shows values under the pointer: "FIRST LAST|MEAN[|LOW|HIGH]" for each bucket. */
static void add_key(buffer *out, const chart_line *line, unit of) {
    buffer_print(out, "<span class='key %s' data-values='", chart_line_classes(line).text);
    EACH (each, &line->values->buckets) {
        buffer_print(out, "%s%" PRId64 " %" PRId64 "|%s", each == line->values->buckets.items ? "" : ";",
                     each->first_step, each->last_step, figure_in(bucket_mean(each), of).text);
        if (each->high > each->low)
            buffer_print(out, "|%s|%s", figure_in(each->low, of).text, figure_in(each->high, of).text);
    }
    buffer_print(out, "'>");
    html_text_cut(out, line->name, 80);
    buffer_print(out, "</span>");
}

/* Markers that would cover each other become one. */
static void add_lane(buffer *out, const plot_area *on, const series *marks, const char *kind, const char *label) {
    if (!marks->count)
        return;
    buffer_print(out, "<svg class='lane %s' height='%d'><text class=left x='-8' y='12'>%s</text>", kind, LANE_PIXELS,
                 label);
    buffer_print(out, "<line class=grid x2='100%%' y1='8' y2='8'/>");
    const bucket *all = marks->buckets.items;
    for (size_t i = 0; i < marks->buckets.count;) {
        bucket group = all[i++];
        while (i < marks->buckets.count &&
               across(on, (double)all[i].last_step) - across(on, (double)group.first_step) < 0.005)
            bucket_merge(&group, &all[i++]);
        buffer_print(out, "<circle cx='%.2f%%' cy='8' r='4'><title>%s", 100 * across(on, bucket_middle(&group)), label);
        if (group.count > 1)
            buffer_print(out, " ×%s", figure_count(group.count).text);
        buffer_print(out, " at step %s", figure_count(group.first_step).text);
        if (group.last_step > group.first_step)
            buffer_print(out, " to %s", figure_count(group.last_step).text);
        buffer_print(out, "</title></circle>");
    }
    buffer_print(out, "</svg>\n");
}

static void add_lanes(buffer *out, const plot_area *on, const history *past) {
    add_lane(out, on, &past->notes[NOTE_RESTART].marks, "restart", "restart");
    add_lane(out, on, &past->notes[NOTE_SWAP].marks, "swap", "swap");
    add_lane(out, on, &past->notes[NOTE_PAUSE].marks, "pause", "pause");
    add_lane(out, on, &past->notes[NOTE_SPIKE].marks, "spike", "spike");
    add_lane(out, on, &past->null_losses, "null", "no loss");
    add_lane(out, on, &past->notes[NOTE_SKIP].marks, "skip", "skip");
    add_lane(out, on, &past->notes[NOTE_WARNING].marks, "warning", "warning");
    add_lane(out, on, &past->notes[NOTE_CHECKPOINT].marks, "checkpoint", "saved");
}

/* `past` may be NULL. */
static void add_plot(buffer *out, const history *past, const chart *self, const plot_area *on, bool has_values) {
    buffer lines = {0};
    buffer_print(out, "<div class=plot data-first='%.0f' data-last='%.0f' data-low='%.9g' data-high='%.9g'%s>",
                 on->steps.low, on->steps.high, on->values.low, on->values.high,
                 on->values.logarithmic ? " data-log" : "");
    buffer_print(out, "<svg role=img aria-label='%s by step'>", self->title);
    add_grid(out, on, self->of, has_values);
    if (past) {
        add_rules(out, on, &past->notes[NOTE_RESTART].marks, "restart");
        add_rules(out, on, &past->notes[NOTE_SWAP].marks, "swap");
    }
    buffer_print(out, "\n<svg viewBox='0 0 %d %d' preserveAspectRatio=none>", SIDE, SIDE);
    for (const chart_line *line = self->lines; line->values; line++)
        if (line->values->count)
            add_paths(&lines, out, on, line);
    buffer_print(out, "%s</svg>\n", lines.count ? lines.items : "");
    for (const chart_line *line = self->lines; line->values; line++)
        add_dots(out, on, line);
    buffer_print(out, "</svg></div>\n");
    free(lines.items);
}

static bucket range_of(const chart *self) {
    bucket range = {.first_step = INT64_MAX};
    for (const chart_line *line = self->lines; line->values; line++) {
        bucket own = series_total(line->values);
        bucket_merge(&range, &own);
    }
    return range;
}

static void add_figure(buffer *out, const history *past, const chart *self, axis steps, bucket range) {
    plot_area on = {steps, axis_of_values(&range, self->style, self->of)};
    buffer_print(out, "<figure id=%s class='card%s'><figcaption><h3>%s%s</h3>", self->id,
                 self->leading || self->is_wide ? " leading" : "", self->title,
                 on.values.logarithmic ? " <small>log scale</small>" : "");
    for (const chart_line *line = self->lines; line->values; line++)
        if (line->values->count)
            add_key(out, line, self->of);
    buffer_print(out, "</figcaption>\n");
    add_plot(out, past, self, &on, range.count > 0);
    if (past && self->leading)
        add_lanes(out, &on, past);
    buffer_print(out, "</figure>\n");
}

void report_chart(buffer *out, const history *past, const chart *self) {
    const bucket range = range_of(self);
    if (range.count || (self->leading && past->null_losses.count))
        add_figure(out, past, self, axis_of_steps(past->first_step, past->highest_step), range);
}

void report_chart_of_runs(buffer *out, const chart *self) {
    const bucket range = range_of(self);
    if (range.count)
        add_figure(out, NULL, self, axis_of_steps(range.first_step > 1 ? range.first_step : 0, range.last_step), range);
}
