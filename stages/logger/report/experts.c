#include "experts.h"

#include <math.h>

#include "chart.h"

/* An even share gets the middle shade, and each doubling two more. Shade 0 is for idle experts. */
enum { SHADES = 10, EVEN_SHADE = 5 };

static int shade_of(double choices, double even) {
    return choices > 0 ? (int)fmin(fmax(EVEN_SHADE + round(2 * log2(choices / even)), 1), SHADES - 1) : 0;
}

/* A map may have thousands of cells, so each shade is one path. */
static void add_cells(buffer *out, const json_t *choices) {
    buffer paths[SHADES] = {0};
    size_t layer, expert;
    const json_t *row, *count;
    json_array_foreach (choices, layer, row) {
        double even = 0;
        json_array_foreach (row, expert, count)
            even += json_number_value(count) / (double)json_array_size(row);
        json_array_foreach (row, expert, count)
            buffer_print(&paths[shade_of(json_number_value(count), even)], "M%zu %zuh1v1h-1z", expert, layer);
    }
    for (int shade = 0; shade < SHADES; shade++) {
        if (paths[shade].count)
            buffer_print(out, "<path class=%s fill-opacity='%.2f' d='%s'/>\n", shade ? "c0" : "c4",
                         shade ? (double)shade / (SHADES - 1) : 1, paths[shade].items);
        free(paths[shade].items);
    }
}

static void add_map(buffer *out, const json_t *record) {
    const json_t *choices = json_object_get(record, "choices");
    const size_t layers = json_array_size(choices), experts = json_array_size(json_array_get(choices, 0));
    if (!experts)
        return;
    buffer_print(out,
                 "<div id=expert-map class=card><h3>Load by layer and expert, at step %s</h3>\n"
                 "<svg viewBox='0 0 %zu %zu' preserveAspectRatio=none height='%zu'>\n",
                 figure_count(json_get_integer(record, "step", 0)).text, experts, layers,
                 MIN(16 * layers, (size_t)480));
    add_cells(out, choices);
    buffer_print(
        out,
        "</svg><small>A row is a layer, with the first at the top, and a column is one of its %zu experts. The "
        "faintest cells have a quarter of an even share or less, and the strongest four times that share or "
        "more. Red cells had no token.</small></div>\n",
        experts);
}

void report_experts(buffer *out, const history *past) {
    const series *curves = past->curves;
    if (!curves[CURVE_BALANCE_LOSS].count && !curves[CURVE_PEAK_LOAD].count)
        return;
    buffer_print(out, "<h2>Experts</h2>\n");
    add_map(out, past->experts);
    buffer_print(out, "<div class=charts>\n");
    report_chart(out, past,
                 &(chart){"peak-load", "Load of a layer’s busiest expert", UNIT_PLAIN, AXIS_FROM_ZERO,
                          .lines = {{"times an even share", &curves[CURVE_PEAK_LOAD], .colour = 0}}});
    report_chart(out, past,
                 &(chart){"idle-experts", "Idle experts", UNIT_SHARE, AXIS_FROM_ZERO,
                          .lines = {{"without a token in the step", &curves[CURVE_IDLE_EXPERTS], .colour = 0}}});
    report_chart(out, past,
                 &(chart){"balance-loss", "Balancing loss", UNIT_PLAIN, AXIS_FITTED,
                          .lines = {{"before its weight", &curves[CURVE_BALANCE_LOSS], .colour = 0}}});
    buffer_print(out, "</div>\n");
}
