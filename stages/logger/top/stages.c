#include "stages.h"

#include <math.h>

#include "formats/run/status_table.h"
#include "stages/logger/history/axis.h"

enum { PID, MEMORY, PROCESSOR, RESTARTS, QUEUE, FIGURE_COUNT };
enum { STATE_WIDTH = 10, DOING_WIDTH = 12, MOST_NAME_WIDTH = 24 };

static const struct {
    const char *title;
    int width;
} figures[FIGURE_COUNT] = {{"PID", 7}, {"MEMORY", 10}, {"CPU", 5}, {"RESTARTS", 9}, {"QUEUE", 6}};
static const int by_importance[FIGURE_COUNT] = {MEMORY, PROCESSOR, QUEUE, RESTARTS, PID};

typedef struct {
    int name_width;
    bool shown[FIGURE_COUNT];
} layout;

static layout lay_out(const frame *out, const run_status *now) {
    layout self = {.name_width = (int)strlen("STAGE")};
    EACH (entry, &now->entries)
        self.name_width = MAX(self.name_width, MIN(frame_width(out, entry->name), MOST_NAME_WIDTH));
    int room = out->style.columns - 2 - self.name_width - 1 - STATE_WIDTH;
    for (int i = 0; i < FIGURE_COUNT; i++) {
        int which = by_importance[i];
        if (!now->live && which != PID && which != RESTARTS)
            continue;
        room -= figures[which].width;
        self.shown[which] = room >= (i < 3 || !now->live ? 0 : DOING_WIDTH);
    }
    return self;
}

static figure figure_of(const process_status *entry, int which) {
    figure out = {"-"};
    if (which == PID && entry->pid > 0)
        snprintf(out.text, sizeof out.text, "%" PRId64, entry->pid);
    else if (which == PROCESSOR && !isnan(entry->cores))
        snprintf(out.text, sizeof out.text, "%.0f%%", 100 * entry->cores);
    else if (which == MEMORY)
        out = figure_in(entry->resident_bytes, UNIT_BYTES);
    else if (which == RESTARTS || which == QUEUE)
        out = figure_in(which == QUEUE ? entry->queue : entry->restarts, UNIT_COUNT);
    return out;
}

static ink ink_of_state(const process_status *entry) {
    if (entry->frozen || text_equal(entry->state, "restarting"))
        return INK_BAD;
    return text_equal(entry->state, "running")  ? INK_GOOD
           : text_equal(entry->state, "exited") ? INK_FAINT
                                                : INK_WARNING;
}

static void put_entry(frame *out, const layout *table, const process_status *entry, bool slow) {
    int columns = out->style.columns;
    frame_put(out, INK_WARNING, "%s ", slow ? frame_glyph(out, "▸", ">") : " ");
    out->style.columns = MIN(columns, 2 + table->name_width);
    frame_put(out, slow ? INK_WARNING : INK_PLAIN, "%s", entry->name);
    out->style.columns = columns;
    frame_move(out, 2 + table->name_width + 1);
    frame_put(out, ink_of_state(entry), "%s", entry->frozen ? "frozen" : entry->state);
    int column = 2 + table->name_width + 1 + STATE_WIDTH;
    for (int i = 0; i < FIGURE_COUNT; i++) {
        if (!table->shown[i])
            continue;
        figure value = figure_of(entry, i);
        column += figures[i].width;
        frame_move(out, MAX(column - (int)strlen(value.text), out->column + 1));
        ink colour = i == RESTARTS && entry->restarts > 0 ? INK_WARNING : *value.text == '-' ? INK_FAINT : INK_PLAIN;
        frame_put(out, colour, "%s", value.text);
    }
    frame_move(out, MAX(column, out->column) + 2);
    bool has_room = columns - column >= 2 + (int)strlen("DOING");
    if (has_room && entry->waits_for && entry->waited_seconds >= 1 && !entry->frozen)
        frame_put(out, INK_PLAIN, "waiting %s for %s", figure_seconds(entry->waited_seconds).text, entry->waits_for);
    else if (has_room && entry->doing)
        frame_put(out, INK_PLAIN, "%s", entry->doing);
    frame_end_row(out);
}

static void put_titles(frame *out, const layout *table, bool live) {
    frame_put(out, INK_FAINT, "  %-*s STATE", table->name_width, "STAGE");
    frame_move(out, 2 + table->name_width + 1 + STATE_WIDTH);
    for (int i = 0; i < FIGURE_COUNT; i++)
        if (table->shown[i])
            frame_put(out, INK_FAINT, "%*s", figures[i].width, figures[i].title);
    if (live && out->style.columns - out->column >= (int)strlen("  DOING"))
        frame_put(out, INK_FAINT, "  DOING");
    frame_end_row(out);
}

/* Which rows stay when not all fit: processes in trouble first, then one for each stage, then further replicas. */
static int precedence(const process_status *entry, const char *slow) {
    if (text_equal(entry->name, slow) || ink_of_state(entry) == INK_BAD)
        return 0;
    return !strchr(entry->name, '.') || text_ends(entry->name, ".0") ? 1 : 2;
}

static void put_hidden(frame *out, int hidden) {
    if (!hidden)
        return;
    frame_put(out, INK_FAINT, "  and %d more", hidden);
    frame_end_row(out);
}

void top_stages_draw(frame *out, const run_status *now, const char *slow, int most_rows) {
    int count = (int)now->entries.count, room = count < most_rows ? count : most_rows - 2, hidden = count - room;
    if (room < 1)
        return;
    bool *shown = NEW_ARRAY(bool, count);
    for (int level = 0; level <= 2; level++)
        for (int i = 0; i < count && room; i++)
            if (precedence(&now->entries.items[i], slow) == level)
                shown[i] = true, room--;
    layout table = lay_out(out, now);
    put_titles(out, &table, now->live);
    for (int i = 0; i < count; i++)
        if (shown[i])
            put_entry(out, &table, &now->entries.items[i], text_equal(now->entries.items[i].name, slow));
    put_hidden(out, hidden);
    free(shown);
}

int top_tables_height(const run_status *now) {
    int height = 0;
    EACH (entry, &now->entries) {
        const size_t rows = json_array_size(json_object_get(entry->table, "rows"));
        height += rows ? 1 + (int)MIN(rows, (size_t)STATUS_TABLE_MOST_ROWS) : 0;
    }
    return height;
}

void top_tables_draw(frame *out, const run_status *now, int most_rows) {
    const int height = top_tables_height(now), room = height <= most_rows ? height : most_rows - 1;
    int drawn = 0;
    EACH (entry, &now->entries) {
        text_list lines = status_table_lines(entry->table);
        for (size_t i = 0; i < lines.count && drawn < room; i++, drawn++) {
            frame_put(out, i ? INK_PLAIN : INK_FAINT, "  %s", lines.items[i]);
            frame_end_row(out);
        }
        text_list_free(&lines);
    }
    put_hidden(out, drawn ? height - room : 0);
}
