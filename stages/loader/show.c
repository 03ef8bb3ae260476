/* `gradpipe data`: the first epoch's rows, as the trainer gets them. */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "loader.h"

static void print_list(const char *name, const int32_t *values, int64_t count) {
    printf("\"%s\":[", name);
    for (int64_t i = 0; i < count; i++)
        printf(i ? ",%d" : "%d", values[i]);
    putchar(']');
}

static void append_value(buffer *out, float value) {
    char text[32];
    for (int digits = 6; digits <= 9; digits++) { /* the fewest that give the same float */
        snprintf(text, sizeof text, "%.*g", digits, (double)value);
        if (strtof(text, NULL) == value)
            break;
    }
    buffer_print(out, "%s", text);
}

static void print_values(const batch_builder *row) {
    buffer text = {0};
    for (int64_t id = 0; id < row->class_count; id++) {
        buffer_print(&text, "%s", id ? "," : "");
        append_value(&text, row->label_values[id]);
    }
    printf("\"label_values\":[%s]", text.items);
    free(text.items);
}

static void print_task(const char *name) {
    json_t *text = json_text(name);
    printf(",\"task\":");
    json_dumpf(text, stdout, JSON_ENCODE_ANY);
    json_decref(text);
}

static void print_json(const loader *self, batch_builder *row) {
    putchar('{');
    print_list("input_ids", row->input_ids, row->token_count);
    putchar(',');
    if (row->token_types) {
        print_list("token_types", row->token_types, row->token_count);
        putchar(',');
    }
    if (row->label_values)
        print_values(row);
    else if (self->classes.names.count)
        printf("\"label\":%d", row->classes[0]);
    else
        print_list("labels", row->labels, row->token_count);
    if (self->tasks.count)
        print_task(self->tasks.items[row->tasks[0]]);
    if (self->packs) {
        for (int64_t i = 0; i < row->record_count; i++)
            row->records[i] = row->records[i + 1] - row->records[i];
        putchar(',');
        print_list("lengths", row->records, row->record_count);
    }
    puts("}");
}

/* The text of tokens [from, to) of a record, or their ids. */
static char *piece_text(const loader *self, const int32_t *ids, int64_t from, int64_t to) {
    buffer before = {0}, text = {0};
    buffer_append(&text, "", 0);
    if (self->tokenizer) { /* from the record's start, since a token's text may depend on that */
        tokenizer_decode(self->tokenizer, ids, (size_t)from, &before);
        tokenizer_decode(self->tokenizer, ids, (size_t)to, &text);
    }
    for (int64_t i = from; !self->tokenizer && i < to; i++)
        buffer_print(&text, i > from ? " %d" : "%d", ids[i]);
    char *shown = text_printable(text.items + before.count, text.count - before.count, true);
    free(before.items);
    free(text.items);
    return shown;
}

static void print_record(const loader *self, const int32_t *ids, const int32_t *labels, int64_t length) {
    bool colour = isatty(STDOUT_FILENO) && !getenv("NO_COLOR");
    for (int64_t from = 0, to = 0; from < length; from = to) {
        bool target = labels[from] != LABEL_IGNORED;
        while (to < length && (labels[to] != LABEL_IGNORED) == target)
            to++;
        char *text = piece_text(self, ids, from, to);
        printf(!target ? "%s" : colour ? "\033[32m%s\033[0m" : "[[%s]]", text);
        free(text);
    }
    putchar('\n');
}

static void describe_origin(const loader *self, const batch_builder *row, int64_t record, buffer *out) {
    if (self->files.count && row->lines[record])
        buffer_print(out, ", from %s:%d", self->files.items[row->files[record]], row->lines[record]);
}

static void describe_values(const loader *self, const batch_builder *row, buffer *out) {
    const bool are_numbers = self->settings.problem == HEAD_REGRESSION;
    const char *lead = are_numbers ? "" : "labels ";
    const size_t before = out->count;
    for (int64_t id = 0; id < row->class_count; id++) {
        if (!are_numbers && row->label_values[id] == 0)
            continue;
        buffer_print(out, "%s%s%s", lead, self->classes.names.items[id], are_numbers ? " = " : "");
        if (are_numbers)
            append_value(out, row->label_values[id]);
        lead = are_numbers ? ", " : " + ";
    }
    buffer_print(out, "%s", out->count == before ? "no label" : "");
}

static void describe_types(const batch_builder *row, buffer *out) {
    int64_t count = 0;
    for (int64_t i = 0; row->token_types && i < row->token_count; i++)
        count += row->token_types[i] != 0;
    if (count)
        buffer_print(out, "%" PRId64 " of the second type, ", count);
}

static void describe_row(const loader *self, const batch_builder *row, buffer *out) {
    int64_t targets = 0;
    for (int64_t i = 0; i < row->token_count; i++)
        targets += row->labels[i] != LABEL_IGNORED;
    describe_types(row, out);
    if (row->label_values)
        describe_values(self, row, out);
    else if (self->classes.names.count)
        buffer_print(out, "label %s (class %d)", self->classes.names.items[row->classes[0]], row->classes[0]);
    else
        buffer_print(out, "%" PRId64 " targets", targets);
    if (self->tasks.count)
        buffer_print(out, ", task %s", self->tasks.items[row->tasks[0]]);
}

static void print_readable(const loader *self, const batch_builder *row, int64_t number) {
    buffer title = {0};
    for (int64_t i = 0; i < row->record_count; i++, title.count = 0) {
        if (i) {
            buffer_print(&title, "--- next record");
        } else {
            buffer_print(&title, "=== row %" PRId64 ": %" PRId64 " tokens, ", number, row->token_count);
            describe_row(self, row, &title);
        }
        describe_origin(self, row, i, &title);
        text_print_line(stdout, "%s", title.items);
        print_record(self, row->input_ids + row->records[i], row->labels + row->records[i],
                     row->records[i + 1] - row->records[i]);
    }
    free(title.items);
}

static void print_row(const loader *self, batch_builder *row, int64_t index) {
    if (json_get_flag(self->stage->arguments, "json"))
        print_json(self, row);
    else
        print_readable(self, row, index + 1);
}

/* A stream may be endless, so "the whole epoch" ends with the run's last step. */
static bool show_source(const loader *self, void *memory, error *err) {
    bool as_json = json_get_flag(self->stage->arguments, "json");
    int64_t wanted = json_get_integer(self->stage->arguments, "rows", as_json ? INT64_MAX : 5), index = 0;
    int64_t steps = json_object_get(self->stage->arguments, "rows") ? INT64_MAX : self->settings.steps;
    for (bool more = true; more && steps-- > 0 && index < wanted && fflush(stdout) == 0 && !ferror(stdout);) {
        const source_step *made;
        if (!source_await_step(self->source, &made, err))
            return false;
        for (size_t i = 0; i < made->rows.count && index < wanted; i++) {
            batch_builder row = loader_batch_builder(self, memory, 1);
            source_row_append(&made->rows.items[i], self->source_task, &row);
            print_row(self, &row, index++);
        }
        more = !made->ends_epoch;
    }
    return true;
}

static bool show_files(const loader *self, void *memory, error *err) {
    const row_order *order = &self->order;
    bool as_json = json_get_flag(self->stage->arguments, "json"), ok = true;
    int64_t in_epoch = order->drop_last ? order->rows / order->batch * order->batch : order->rows;
    int64_t wanted = json_get_integer(self->stage->arguments, "rows",
                                      !as_json                  ? 5
                                      : loader_is_endless(self) ? order->batch
                                                                : in_epoch);
    for (int64_t index = 0; ok && index < MIN(wanted, in_epoch) && !ferror(stdout); index++) {
        batch_builder row = loader_batch_builder(self, memory, 1);
        ok = split_rows_append(&self->splits[SPLIT_TRAIN], order_row(order, (order_place){1, 0}, index), &row, err);
        if (ok && self->framing.size)
            ok = loader_show_image(self, index, row.classes[0], err);
        else if (ok)
            print_row(self, &row, index);
    }
    return ok;
}

bool loader_show(const loader *self, error *err) {
    void *memory = allocate(1, (size_t)loader_batch_bytes(self, 1));
    bool ok = self->source ? show_source(self, memory, err) : show_files(self, memory, err);
    free(memory);
    bool written = (fflush(stdout) == 0 && !ferror(stdout)) || errno == EPIPE; /* as under `| head` */
    return ok && (written || fail_errno(err, ERR_SYSTEM, "writing standard output"));
}
