#include "graph.h"

#include <math.h>

#include "base/file.h"
#include "html.h"

enum {
    BOX_WIDTH = 144,
    BOX_HEIGHT = 46,
    GAP_ACROSS = 18,
    GAP_DOWN = 32,
    MARGIN = 18,
    NAME_BYTES = 16,
    NOTE_BYTES = 21
};

typedef struct {
    const char *name, *command;
    int processes;
    bool hears_all; /* by `* -> name` */
    int row;
    double x, y; /* the middle of its top */
} node;

typedef struct {
    VECTOR(node) nodes;
    int rows, inner_rows; /* those who hear all lie in a last row, outside the others' frame */
    double width;
} graph;

static node *find(const graph *self, const char *name) {
    EACH (each, &self->nodes)
        if (text_equal(each->name, name))
            return each;
    return NULL;
}

static void add_nodes(graph *self, const run_manifest *plan, const run_status *now) {
    const char *name;
    json_t *keys;
    json_object_foreach (plan->sections, name, keys) {
        if (text_equal(name, "run"))
            continue;
        node added = {name, .command = json_get_text(keys, "command")};
        EACH (entry, &now->entries) {
            if (!process_is_of(entry->name, name))
                continue;
            added.processes++;
            added.command = entry->command ? entry->command : added.command; /* it may have been swapped */
        }
        EACH (edge, &plan->edges)
            added.hears_all |= text_equal(edge->from, "*") && text_equal(edge->to, name);
        PUSH(&self->nodes, added);
    }
}

/* Each stage lies below those that feed it; the trainer above its partners, whichever way their edge is written. */
static void assign_rows(graph *self, const run_manifest *plan) {
    for (size_t pass = 0; pass < self->nodes.count; pass++) {
        EACH (edge, &plan->edges) {
            bool turned = edge->both_ways && text_equal(edge->to, "trainer");
            node *from = find(self, turned ? edge->to : edge->from), *to = find(self, turned ? edge->from : edge->to);
            if (from && to && !from->hears_all && from->row + 1 < (int)self->nodes.count)
                to->row = MAX(to->row, from->row + 1);
        }
    }
    EACH (each, &self->nodes)
        if (!each->hears_all)
            self->rows = self->inner_rows = MAX(self->inner_rows, each->row + 1);
    EACH (each, &self->nodes) {
        if (each->hears_all) {
            each->row = self->inner_rows;
            self->rows = self->inner_rows + 1;
        }
    }
}

static double top_of_row(const graph *self, int row) {
    return MARGIN + row * (BOX_HEIGHT + GAP_DOWN) + (row >= self->inner_rows ? MARGIN : 0);
}

static void place_nodes(graph *self) {
    int *counts = NEW_ARRAY(int, self->rows), *placed = NEW_ARRAY(int, self->rows), most = 2;
    EACH (each, &self->nodes) {
        counts[each->row]++;
        most = MAX(most, counts[each->row]);
    }
    self->width = 2 * MARGIN + most * (BOX_WIDTH + GAP_ACROSS) - GAP_ACROSS;
    EACH (each, &self->nodes) {
        each->x = self->width / 2 + (placed[each->row]++ - (counts[each->row] - 1) / 2.0) * (BOX_WIDTH + GAP_ACROSS);
        each->y = top_of_row(self, each->row);
    }
    free(counts), free(placed);
}

static void open_edge(buffer *out, const run_manifest_edge *edge) {
    buffer_print(out, "<path class='edge%s' marker-end='url(#arrow)'%s d='", *edge->from == '*' ? " all" : "",
                 edge->both_ways ? " marker-start='url(#arrow)'" : "");
}

static void close_edge(buffer *out, const run_manifest_edge *edge) {
    buffer_print(out, "'><title>");
    html_text(out, path_format("%s %s %s", edge->from, edge->both_ways ? "<->" : "->", edge->to).text);
    buffer_print(out, "</title></path>\n");
}

/* An edge between rows that are not neighbours goes round the side, where it crosses the fewest boxes. */
static void add_edge(buffer *out, const graph *self, const run_manifest_edge *edge) {
    const node *from = find(self, edge->from), *to = find(self, edge->to);
    if (!to || (!from && !text_equal(edge->from, "*")))
        return;
    if (from && edge->both_ways && from->row > to->row) {
        const node *upper = to;
        to = from, from = upper;
    }
    open_edge(out, edge);
    if (!from) {
        buffer_print(out, "M%.0f %.0fv%d", to->x, to->y - GAP_DOWN - 1, GAP_DOWN);
    } else if (to->row == from->row + 1) {
        double x = from->x + fmax(fmin((to->x - from->x) / 2, BOX_WIDTH / 2.5), -BOX_WIDTH / 2.5);
        buffer_print(out, "M%.0f %.0fL%.0f %.0f", x, from->y + BOX_HEIGHT + 1, to->x, to->y - 1);
    } else {
        double side = to->x < self->width / 2 ? -1 : 1, reach = side * (BOX_WIDTH / 2.0 + 1);
        buffer_print(out, "M%.0f %.0fH%.0fV%.0fH%.0f", from->x + reach, from->y + BOX_HEIGHT / 2.0,
                     self->width / 2 + side * (self->width / 2 - 6), to->y + BOX_HEIGHT / 2.0, to->x + reach);
    }
    close_edge(out, edge);
    if (!from)
        buffer_print(out, "<text x='%.0f' y='%.0f'>records</text>", to->x + 7, to->y - GAP_DOWN / 2.0 + 2);
}

static void add_box(buffer *out, const node *each) {
    buffer_print(out, "<g class='node%s' transform='translate(%.0f %.0f)'><title>", each->command ? " custom" : "",
                 each->x, each->y);
    html_text(out, each->name);
    buffer_print(out, "</title><rect x='%d' width='%d' height='%d' rx='8'/><text class=name y='20'>", -BOX_WIDTH / 2,
                 BOX_WIDTH, BOX_HEIGHT);
    html_text_cut(out, each->name, NAME_BYTES - (each->processes > 1 ? 3 : 0));
    if (each->processes > 1)
        buffer_print(out, " ×%d", each->processes);
    buffer_print(out, "</text><text y='36'>");
    html_text_cut(out, each->command ? each->command : "built in", NOTE_BYTES);
    buffer_print(out, "</text></g>\n");
}

static void add_drawing(buffer *out, const graph *self, const run_manifest *plan) {
    double height = top_of_row(self, self->rows - 1) + BOX_HEIGHT + 2;
    buffer_print(out, "<svg id=graph viewBox='0 0 %.0f %.0f' width='%.0f' role=img aria-label='The pipeline'>",
                 self->width, height, self->width);
    buffer_print(out, "<marker id=arrow viewBox='0 0 8 8' refX='7' refY='4' markerWidth='6' markerHeight='6' "
                      "orient='auto-start-reverse'><path d='M0 0L8 4L0 8z'/></marker>\n");
    if (self->inner_rows && self->rows > self->inner_rows)
        buffer_print(out, "<rect class=all x='1' y='1' width='%.0f' height='%.0f' rx='12'/>", self->width - 2,
                     top_of_row(self, self->inner_rows) - GAP_DOWN - 2);
    EACH (edge, &plan->edges)
        add_edge(out, self, edge);
    EACH (each, &self->nodes)
        add_box(out, each);
    buffer_print(out, "</svg>\n");
}

static int64_t restarts_of(const history *past, const char *stage) {
    int64_t all = 0;
    const char *process;
    json_t *count;
    json_object_foreach (past->restarts, process, count)
        all += process_is_of(process, stage) ? json_integer_value(count) : 0;
    return all;
}

static void add_table(buffer *out, const graph *self, const history *past) {
    buffer_print(out, "<table id=stages><tr><th>stage<th>program<th class=number>restarts</tr>\n");
    EACH (each, &self->nodes) {
        buffer_print(out, "<tr><td class=word>");
        html_text(out, each->name);
        buffer_print(out, "<td><code>%s", each->command ? "" : "gradpipe-");
        html_text_cut(out, each->command ? each->command : each->name, 2000);
        buffer_print(out, "</code><td class=number>%" PRId64 "</tr>\n", restarts_of(past, each->name));
    }
    buffer_print(out, "</table>\n");
}

void report_graph(buffer *out, const run_manifest *plan, const run_status *now, const history *past) {
    graph self = {0};
    add_nodes(&self, plan, now);
    if (!self.nodes.count)
        return;
    assign_rows(&self, plan);
    place_nodes(&self);
    buffer_print(out, "<h2>Pipeline</h2>\n<div class='card pipeline'>");
    add_drawing(out, &self, plan);
    add_table(out, &self, past);
    buffer_print(out, "</div>\n");
    free(self.nodes.items);
}
