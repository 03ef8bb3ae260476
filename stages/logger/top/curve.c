#include "curve.h"

#include <math.h>

#include "stages/logger/history/axis.h"

enum { GUTTER = 8 };

typedef struct {
    unsigned dots; /* as in Unicode's Braille patterns */
    ink colour;
    bool validated;
} cell;

typedef struct {
    axis steps, losses;
    int columns, rows;
    int across, down; /* dots in a cell */
    cell *cells;
} canvas;

/* Where several fall on one column, the last shows. A kind of NOTE_COUNT is a null loss. */
static const struct {
    note_kind kind;
    ink colour;
    const char *letter, *meaning;
} marks[] = {
    {NOTE_CHECKPOINT, INK_GOOD, "c", "saved"}, {NOTE_SKIP, INK_WARNING, "k", "skip"},
    {NOTE_SPIKE, INK_WARNING, "!", "spike"},   {NOTE_COUNT, INK_BAD, "x", "no loss"},
    {NOTE_SWAP, INK_ACCENT, "S", "swap"},      {NOTE_RESTART, INK_BAD, "R", "restart"},
};

static const series *marks_of(const history *past, size_t index) {
    return marks[index].kind == NOTE_COUNT ? &past->null_losses : &past->notes[marks[index].kind].marks;
}

static int dot_x(const canvas *self, double step) {
    return (int)lround(axis_place(&self->steps, step) * (self->columns * self->across - 1));
}

static int dot_y(const canvas *self, double loss) {
    return (int)lround((1 - axis_place(&self->losses, loss)) * (self->rows * self->down - 1));
}

static cell *cell_at(const canvas *self, int x, int y) {
    return &self->cells[y / self->down * self->columns + x / self->across];
}

static void set_dot(canvas *self, int x, int y, ink colour) {
    static const unsigned bits[2][4] = {{0x01, 0x02, 0x04, 0x40}, {0x08, 0x10, 0x20, 0x80}};
    cell *at = cell_at(self, x, y);
    at->dots |= bits[x % self->across][y % self->down];
    at->colour = at->colour == INK_ACCENT ? INK_ACCENT : colour;
}

static void draw_line(canvas *self, int from_x, int from_y, int x, int y, ink colour) {
    int length = MAX(MAX(abs(x - from_x), abs(y - from_y)), 1);
    for (int i = 0; i <= length; i++)
        set_dot(self, from_x + (int)lround((double)(x - from_x) * i / length),
                from_y + (int)lround((double)(y - from_y) * i / length), colour);
}

/* The line goes through the mean of each column of dots. A highest value well above that gets a faint stroke. */
static void draw_losses(canvas *self, const series *losses) {
    const bucket *all = losses->buckets.items;
    int last_x = -1, last_y = 0;
    for (size_t i = 0; i < losses->buckets.count;) {
        bucket column = all[i++];
        int x = dot_x(self, bucket_middle(&column));
        while (i < losses->buckets.count && dot_x(self, bucket_middle(&all[i])) == x)
            bucket_merge(&column, &all[i++]);
        if (!column.count) {
            last_x = -1;
            continue;
        }
        int y = dot_y(self, bucket_mean(&column)), peak = dot_y(self, column.high);
        if (y - peak > self->rows * self->down / 5)
            draw_line(self, x, peak, x, y, INK_FAINT);
        draw_line(self, last_x < 0 ? x : last_x, last_x < 0 ? y : last_y, x, y, INK_ACCENT);
        last_x = x, last_y = y;
    }
}

/* Frequent validation would cover the curve, so the points keep their distance; the newest always shows. */
static void draw_validation(canvas *self, const series *losses) {
    int last_x = INT32_MAX;
    for (size_t i = losses->buckets.count; i-- > 0;) {
        const bucket *each = &losses->buckets.items[i];
        int x = dot_x(self, bucket_middle(each));
        if (!each->count || last_x - x < 4 * self->across)
            continue;
        cell_at(self, x, dot_y(self, bucket_mean(each)))->validated = true;
        last_x = x;
    }
}

static void put_cell(frame *out, const cell *each) {
    if (each->validated)
        frame_put(out, INK_WARNING, "%s", frame_glyph(out, "●", "o"));
    else if (!each->dots)
        frame_put(out, INK_PLAIN, " ");
    else if (out->style.unicode) /* U+2800 and the dots */
        frame_put(out, each->colour, "\xe2%c%c", (char)(0xa0 | each->dots >> 6), (char)(0x80 | (each->dots & 0x3f)));
    else /* three heights in a cell */
        frame_put(out, each->colour, "%c", " '-'.:.|"[each->dots & 7]);
}

static void put_row(frame *out, const canvas *self, int row) {
    bool labelled = row == 0 || row == self->rows - 1 || (self->rows >= 7 && row == self->rows / 2);
    double loss = axis_value(&self->losses, 1 - (double)row / (self->rows - 1));
    figure label = {""};
    if (labelled)
        snprintf(label.text, sizeof label.text, fabs(loss) >= 0.01 ? "%.3g" : "%.1g", loss);
    frame_put(out, INK_FAINT, "%*.*s%s", GUTTER - 1, GUTTER - 1, strlen(label.text) < GUTTER ? label.text : "huge",
              labelled ? frame_glyph(out, "┤", "+") : frame_glyph(out, "│", "|"));
    for (int column = 0; column < self->columns; column++)
        put_cell(out, &self->cells[row * self->columns + column]);
    frame_end_row(out);
}

static void put_axis(frame *out, const canvas *self, const history *past) {
    size_t *shown = NEW_ARRAY(size_t, self->columns); /* an index into `marks`, from 1 */
    for (size_t i = 0; i < COUNT(marks); i++)
        EACH (each, &marks_of(past, i)->buckets)
            shown[dot_x(self, bucket_middle(each)) / self->across] = i + 1;
    frame_put(out, INK_FAINT, "%*s%s", GUTTER - 1, self->losses.logarithmic ? "log " : "", frame_glyph(out, "└", "+"));
    for (int column = 0; column < self->columns; column++) {
        size_t mark = shown[column];
        frame_put(out, mark ? marks[mark - 1].colour : INK_FAINT, "%s",
                  mark ? marks[mark - 1].letter : frame_glyph(out, "─", "-"));
    }
    frame_end_row(out);
    free(shown);
}

static void put_key(frame *out, int end, ink colour, const char *sign, const char *meaning) {
    if (out->column + (int)strlen(meaning) + 5 > end)
        return;
    frame_put(out, colour, "  %s", sign);
    frame_put(out, INK_FAINT, " %s", meaning);
}

static void put_legend(frame *out, const canvas *self, const history *past) {
    figure last = figure_in(self->steps.high, UNIT_COUNT);
    int end = GUTTER + self->columns - (int)strlen(last.text);
    frame_put(out, INK_FAINT, "%*s%s ", GUTTER, "step ", figure_in(self->steps.low, UNIT_COUNT).text);
    put_key(out, end, INK_ACCENT, frame_glyph(out, "⠒", "-"), "loss");
    if (past->curves[CURVE_VALID_LOSS].count)
        put_key(out, end, INK_WARNING, frame_glyph(out, "●", "o"), "valid");
    for (size_t i = COUNT(marks); i-- > 0;)
        if (marks_of(past, i)->count)
            put_key(out, end, marks[i].colour, marks[i].letter, marks[i].meaning);
    frame_move(out, end);
    frame_put(out, INK_FAINT, "%s", last.text);
    frame_end_row(out);
}

bool top_curve_has_values(const history *past) {
    return past->curves[CURVE_LOSS].count || past->curves[CURVE_VALID_LOSS].count;
}

void top_curve_draw(frame *out, const history *past, int rows) {
    CHECK(rows >= TOP_CURVE_LEAST_ROWS && out->style.columns >= TOP_CURVE_LEAST_COLUMNS);
    bucket range = series_total(&past->curves[CURVE_LOSS]), valid = series_total(&past->curves[CURVE_VALID_LOSS]);
    bucket_merge(&range, &valid);
    canvas self = {.steps = axis_of_steps(past->first_step, past->highest_step),
                   .losses = axis_of_values(&range, AXIS_FITTED, UNIT_PLAIN),
                   .columns = out->style.columns - GUTTER,
                   .rows = rows - 2,
                   .across = out->style.unicode ? 2 : 1,
                   .down = out->style.unicode ? 4 : 3};
    if (range.high > range.low) /* rows are too few to spend on margins */
        self.losses.low = range.low, self.losses.high = range.high;
    self.cells = NEW_ARRAY(cell, self.columns * self.rows);
    draw_losses(&self, &past->curves[CURVE_LOSS]);
    draw_validation(&self, &past->curves[CURVE_VALID_LOSS]);
    for (int row = 0; row < self.rows; row++)
        put_row(out, &self, row);
    put_axis(out, &self, past);
    put_legend(out, &self, past);
    free(self.cells);
}
