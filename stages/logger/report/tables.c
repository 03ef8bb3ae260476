#include "tables.h"

#include "html.h"
#include "stages/logger/history/axis.h"

enum { CELL_BYTES = 1000, SPIKE_RECORDS = 8, OPEN_ROWS = 12 };

typedef enum { SHOW_FIGURE, SHOW_TEXT, SHOW_WORD, SHOW_CODE, SHOW_CHOICE, SHOW_TIME, SHOW_RECORDS } showing;

typedef struct {
    const char *title, *key;
    showing as;
    unit of;
    const char *yes, *no; /* of a choice */
} column;

#define STEP \
    { "step", "step", .of = UNIT_COUNT }
#define TIME \
    { "time", "time", .as = SHOW_TIME }

/* A column that no record has a field for is left out. */
static const struct {
    note_kind kind;
    const char *id, *title;
    column columns[12];
} tables[] = {
    {NOTE_RESTART,
     "restarts",
     "Restarts",
     {STEP,
      TIME,
      {"stage", "stage", .as = SHOW_WORD},
      {"how", "rollback", .as = SHOW_CHOICE, .yes = "rolled back", .no = "in place"},
      {"cause", "cause", .as = SHOW_TEXT}}},
    {NOTE_SWAP,
     "swaps",
     "Swaps",
     {STEP,
      TIME,
      {"stage", "stage", .as = SHOW_WORD},
      {"how", "in_place", .as = SHOW_CHOICE, .yes = "in place", .no = "at a checkpoint"},
      {"command", "command", .as = SHOW_CODE}}},
    {NOTE_SPIKE,
     "spikes",
     "Spikes",
     {STEP,
      {"task", "task", .as = SHOW_WORD},
      {"loss", "loss", .of = UNIT_PLAIN},
      {"before", "previous", .of = UNIT_PLAIN},
      {"update", "skipped", .as = SHOW_CHOICE, .yes = "skipped", .no = "applied"},
      {"records", "records", .as = SHOW_RECORDS}}},
    {NOTE_SKIP, "skips", "Skipped updates", {STEP, TIME, {"reason", "reason", .as = SHOW_TEXT}}},
    {NOTE_WARNING,
     "warnings",
     "Warnings",
     {STEP, TIME, {"stage", "stage", .as = SHOW_WORD}, {"message", "message", .as = SHOW_TEXT}}},
    {NOTE_BAD_RECORD,
     "bad-records",
     "Bad records",
     {{"file", "file", .as = SHOW_CODE}, {"line", "line", .of = UNIT_COUNT}, {"cause", "cause", .as = SHOW_TEXT}}},
    {NOTE_PAUSE, "pauses", "Pauses", {STEP, TIME}},
    {NOTE_EVAL,
     "evaluations",
     "Evaluations",
     {STEP,
      {"split", "split", .as = SHOW_WORD},
      {"loss", "loss", .of = UNIT_PLAIN},
      {"perplexity", "perplexity", .of = UNIT_PLAIN},
      {"accuracy", "accuracy", .of = UNIT_SHARE},
      {"top-5", "top5_accuracy", .of = UNIT_SHARE},
      {"macro F1", "macro_f1", .of = UNIT_SHARE},
      {"micro F1", "micro_f1", .of = UNIT_SHARE},
      {"RMSE", "rmse", .of = UNIT_PLAIN},
      {"Pearson", "pearson", .of = UNIT_PLAIN},
      {"rows", "rows", .of = UNIT_COUNT}}},
    {NOTE_CHECKPOINT,
     "checkpoints",
     "Checkpoints",
     {STEP,
      TIME,
      {"reason", "reason", .as = SHOW_WORD},
      {"size", "bytes", .of = UNIT_BYTES},
      {"took", "seconds", .of = UNIT_SECONDS},
      {"path", "path", .as = SHOW_CODE}}},
    {NOTE_START,
     "starts",
     "Starts",
     {STEP,
      TIME,
      {"of steps", "steps", .of = UNIT_COUNT},
      {"replicas", "replicas", .of = UNIT_COUNT},
      {"precision", "precision", .as = SHOW_WORD},
      {"device", "device", .as = SHOW_TEXT}}},
};

static const char *const classes[] = {
    [SHOW_FIGURE] = "number", [SHOW_TEXT] = "prose",  [SHOW_WORD] = "word",    [SHOW_CODE] = "prose",
    [SHOW_CHOICE] = "word",   [SHOW_TIME] = "moment", [SHOW_RECORDS] = "prose"};

static void add_spike_records(buffer *out, const json_t *records) {
    for (size_t i = 0; i < MIN(json_array_size(records), SPIKE_RECORDS); i++) {
        const json_t *each = json_array_get(records, i);
        const char *file = json_get_text(each, "file");
        buffer_print(out, "<div><code><bdi>");
        html_text_cut(out, file ? file : "?", CELL_BYTES);
        buffer_print(out, "</bdi>");
        if (json_get_integer(each, "line", 0))
            buffer_print(out, ":%" PRId64, json_get_integer(each, "line", 0));
        buffer_print(out, "</code> <small>loss %s</small></div>",
                     figure_in(json_get_figure(each, "loss"), UNIT_PLAIN).text);
    }
}

static void add_cell(buffer *out, const column *self, const json_t *record) {
    const char *text = json_get_text(record, self->key);
    buffer_print(out, "<td class=%s>", classes[self->as]);
    if (self->as == SHOW_FIGURE) {
        buffer_print(out, "%s", figure_in(json_get_figure(record, self->key), self->of).text);
    } else if (self->as == SHOW_TIME) {
        buffer_print(out, "%s", figure_moment(json_get_figure(record, self->key), "%b %d %H:%M:%S").text);
    } else if (self->as == SHOW_CHOICE) {
        buffer_print(out, "%s", json_get_flag(record, self->key) ? self->yes : self->no);
    } else if (self->as == SHOW_RECORDS) {
        add_spike_records(out, json_object_get(record, self->key));
    } else if (text) {
        buffer_print(out, "%s", self->as == SHOW_CODE ? "<code>" : "");
        html_text_cut(out, text, self->as == SHOW_WORD ? 80 : CELL_BYTES);
        buffer_print(out, "%s", self->as == SHOW_CODE ? "</code>" : "");
    }
}

static bool is_used(const column *self, const json_t *records) {
    size_t index;
    const json_t *record;
    json_array_foreach (records, index, record)
        if (json_object_get(record, self->key))
            return true;
    return false;
}

static void add_table(buffer *out, const column *columns, const notes *of) {
    VECTOR(const column *) used = {0};
    buffer_print(out, "<div class=scrolls><table><tr>");
    for (const column *each = columns; each->title; each++) {
        if (is_used(each, of->kept)) {
            PUSH(&used, each);
            buffer_print(out, "<th class=%s>%s", classes[each->as], each->title);
        }
    }
    buffer_print(out, "</tr>\n");
    int64_t hidden = of->marks.count - (int64_t)json_array_size(of->kept);
    size_t index;
    const json_t *record;
    json_array_foreach (of->kept, index, record) {
        if (hidden && index == HISTORY_NOTES)
            buffer_print(out, "<tr><td colspan=%zu><small>%s more in metrics.jsonl</small></tr>\n", used.count,
                         figure_count(hidden).text);
        buffer_print(out, "<tr>");
        EACH (each, &used)
            add_cell(out, *each, record);
        buffer_print(out, "</tr>\n");
    }
    buffer_print(out, "</table></div>");
    free(used.items);
}

void report_tables(buffer *out, const history *past) {
    const char *heading = "<h2>What happened</h2>\n";
    for (size_t i = 0; i < COUNT(tables); i++) {
        const notes *of = &past->notes[tables[i].kind];
        if (!of->marks.count)
            continue;
        bool routine = tables[i].kind >= NOTE_PAUSE;
        buffer_print(out, "%s<details id=%s class=card%s><summary>%s <small>%s</small></summary>", heading,
                     tables[i].id, !routine && of->marks.count <= OPEN_ROWS ? " open" : "", tables[i].title,
                     figure_count(of->marks.count).text);
        add_table(out, tables[i].columns, of);
        buffer_print(out, "</details>\n");
        heading = "";
    }
}
