#include "listing.h"

/* After this many rows of other things, a reader has lost the columns. */
enum { LONG_INTERRUPTION_ROWS = 8 };

void listing_put_step(listing *self, frame *out, const view *known, const step_line *line, bool live) {
    const bool is_out_of_sight = out->style.rows > 4 && self->rows_since_header >= out->style.rows - 2;
    if (step_table_take(&self->steps, line, known, out->style.columns) || is_out_of_sight ||
        self->rows_since_step >= LONG_INTERRUPTION_ROWS) {
        step_table_put_header(&self->steps, out);
        self->rows_since_header = 0;
    }
    step_table_put_row(&self->steps, out, live);
    self->rows_since_header = MIN(self->rows_since_header + !live, INT16_MAX);
    self->rows_since_step = 0;
}

/* A sample's lines are broken to stand under the record's text. Other lines stand there only if `all_fit`. */
static void put_further_line(frame *out, const char *line, int indent, bool all_fit) {
    const bool is_prompt = text_starts(line, VIEW_PROMPT_MARGIN);
    const int own = is_prompt || text_starts(line, VIEW_ANSWER_MARGIN) ? (int)strlen(VIEW_PROMPT_MARGIN) : 0;
    /* A sample's margin stands on every row, so that nothing which a model writes can pass for a record. */
    char *margin = own ? text_format("%*s%.*s", MAX(indent - 2, 0), "", own, line) : text_copy("    ");
    if (own && frame_width(out, margin) < out->style.columns)
        frame_put(out, INK_FAINT, "%s", margin);
    if (!own && all_fit)
        frame_move(out, indent - 2);
    frame_put_hanging(out, is_prompt ? INK_BOLD : INK_PLAIN, line + own, margin);
    free(margin);
}

static size_t longest_line(const char *text) {
    size_t longest = 0;
    for (; text && *text; text += strspn(text, "\n")) {
        const size_t size = strcspn(text, "\n");
        longest = MAX(longest, size);
        text += size;
    }
    return longest;
}

/* The first line goes on from the frame's column, and the others start near `indent`. */
static void put_text(frame *out, ink colour, char *text, int indent) {
    char *margin = text_format("%*s", out->column ? out->column : 2, "");
    frame_put_hanging(out, colour, strsep(&text, "\n"), margin);
    const bool all_fit = longest_line(text) + (size_t)indent <= (size_t)out->style.columns;
    for (const char *line; (line = strsep(&text, "\n"));)
        put_further_line(out, line, indent, all_fit);
    free(margin);
}

static char *evaluation_text(const view *known, const json_t *record) {
    const char *split = json_get_text(record, "split");
    char *scores = view_scores_text(known, record),
         *name = json_object_get(record, "best_step")
                     ? text_format("test of step %" PRId64 ", the best", json_get_integer(record, "best_step", 0))
                     : text_printable(split ? split : "?", strlen(split ? split : "?"), false);
    char *text = text_format("%s%s", text_equal(name, "valid") ? "validation" : name, scores);
    free(scores), free(name);
    return text;
}

void listing_put_record(listing *self, frame *out, const view *known, const json_t *record) {
    view fitted = *known;
    fitted.columns = out->style.columns;
    const size_t before = out->rows.count;
    const int64_t step = whole_number(json_get_figure(record, "step"));
    char *text = view_text(&fitted, record), *start = text_format("step %" PRId64 "  ", step);
    size_t skipped = 0;
    int indent = 0;
    if (step_table_has_rows(&self->steps) && text_starts(text, start) && out->style.columns >= 40) {
        step_table_put_step(&self->steps, out, step, known);
        indent = out->column + STEP_TABLE_GAP;
        if (text_equal(json_get_text(record, "event"), "eval")) {
            step_table_put_loss(&self->steps, out, view_ink(record), json_get_figure(record, "loss"));
            free(text);
            text = evaluation_text(&fitted, record);
        } else {
            skipped = strlen(start);
        }
        frame_move(out, out->column + STEP_TABLE_GAP);
    }
    put_text(out, view_ink(record), text + skipped, indent);
    free(text), free(start);
    const int added = (int)(out->rows.count - before);
    self->rows_since_header = MIN(self->rows_since_header + added, INT16_MAX);
    self->rows_since_step = MIN(self->rows_since_step + added, INT16_MAX);
}
