#include "source_steps.h"

#include "base/hash.h"
#include "wire/events.h"

enum { MOST_WARNINGS = 8 };

static json_t *make_cursor(int64_t epoch, source_place place) {
    return json_build("{sI sI sI sI ss}", "epoch", epoch, "records", place.records, "tokens", place.tokens,
                      "bad_records", place.bad_records, "hash", hash_hex(place.hash).text);
}

/* The cursor if this source made it. Otherwise NULL, which means the start. */
static const json_t *own_cursor(const source_steps *self, const json_t *cursor) {
    bool ours = json_get_text(cursor, "hash") && json_get_integer(cursor, "epoch", 0) >= 1 &&
                json_get_integer(cursor, "records", -1) >= 0 && json_get_integer(cursor, "tokens", -1) >= 0;
    return ours && !json_equal(cursor, self->foreign_cursor) ? cursor : NULL;
}

static source_place place_of(const json_t *cursor) {
    if (!cursor)
        return (source_place){0};
    return (source_place){json_get_integer(cursor, "records", 0), json_get_integer(cursor, "tokens", 0),
                          strtoull(json_get_text(cursor, "hash"), NULL, 16),
                          json_get_integer(cursor, "bad_records", 0)};
}

static void drop_rows(source_row_list *rows) {
    EACH (row, rows)
        source_row_free(row);
    rows->count = 0;
}

static void enter_epoch(source_steps *self, int64_t epoch, source_place place) {
    drop_rows(&self->ahead);
    source_rows_seek(&self->rows, place);
    self->epoch = epoch;
    self->epoch_is_fresh = place.records == 0;
}

bool source_has_passed(const source_steps *self, int64_t step) {
    return step <= MAX(self->base_step, self->last_step - SOURCE_KEPT_STEPS);
}

const source_step *source_step_at(const source_steps *self, int64_t step) {
    return step <= self->last_step && !source_has_passed(self, step) ? &self->kept[step % SOURCE_KEPT_STEPS] : NULL;
}

static bool cursors_equal(const json_t *a, const json_t *b) {
    return a == b || json_equal(a, b);
}

void source_seek(source_steps *self, int64_t step, const json_t *cursor) {
    cursor = own_cursor(self, cursor);
    const source_step *made = source_step_at(self, step);
    if (made
            ? cursors_equal(made->cursor, cursor)
            : step == self->base_step && !source_has_passed(self, step + 1) && cursors_equal(self->base_cursor, cursor))
        return;
    /* A run of the command from which no step has been made serves for any epoch. */
    const bool is_unused = self->last_step == self->base_step && !place_of(self->base_cursor).records;
    if (is_unused && !place_of(cursor).records)
        self->epoch = json_get_integer(cursor, "epoch", 1);
    else
        enter_epoch(self, json_get_integer(cursor, "epoch", 1), place_of(cursor));
    self->base_step = self->last_step = step;
    json_decref(self->base_cursor);
    self->base_cursor = json_deep_copy(cursor);
}

/* A bad record carries its step, so that a resume drops those that it will find again. Returns whether it
 * said anything. */
static bool report_notes(source_steps *self, const json_t *notes, int64_t step) {
    size_t index;
    const json_t *each;
    bool spoke = false;
    json_array_foreach (notes, index, each) {
        const char *cause = json_get_text(each, "cause");
        int64_t line = json_get_integer(each, "line", 0);
        bool is_bad = json_get_flag(each, "bad");
        spoke |= is_bad;
        if (is_bad)
            event_send(self->stage, "bad_record",
                       json_build("{ss sI ss sI}", "file", SOURCE_NAME, "line", line, "cause", cause, "step", step));
        if (json_object_get(self->warned, is_bad ? "" : cause) || json_object_size(self->warned) == MOST_WARNINGS)
            continue;
        json_object_set_new(self->warned, is_bad ? "" : cause, json_true());
        event_warn(self->stage, SOURCE_NAME ":%" PRId64 ": %s%s; others like it may follow", line,
                   is_bad ? "skipped a bad record: " : "", cause);
        spoke = true;
    }
    return spoke;
}

/* Steps are made again after a seek or a restart, and are reported the first time. */
static void report_step(source_steps *self, const source_step *made) {
    if (made->epoch > 1 || self->last_step <= self->reported_step)
        return;
    json_t *notes = json_array();
    EACH (row, &made->rows)
        json_array_extend(notes, row->notes);
    for (size_t i = 0; made->ends_epoch && i < self->ahead.count; i++)
        json_array_extend(notes, self->ahead.items[i].notes);
    if (made->ends_epoch) {
        json_array_extend(notes, self->rows.open.notes);
        json_array_extend(notes, self->rows.notes);
    }
    self->reported_step = self->last_step;
    if (report_notes(self, notes, self->last_step)) {
        events_flush(self->stage, 1);
        stage_keep(self->stage, "reported_step", json_integer(self->reported_step));
    }
    json_decref(notes);
}

static void make_step(source_steps *self, bool ends_epoch) {
    source_step *made = &self->kept[++self->last_step % SOURCE_KEPT_STEPS];
    size_t count = MIN(self->ahead.count, (size_t)self->batch);
    drop_rows(&made->rows);
    for (size_t i = 0; i < count; i++)
        PUSH(&made->rows, self->ahead.items[i]);
    made->epoch = self->epoch;
    made->ends_epoch = ends_epoch;
    json_decref(made->cursor);
    made->cursor = ends_epoch ? make_cursor(self->epoch + 1, (source_place){0})
                              : make_cursor(self->epoch, self->ahead.items[count - 1].after);
    self->ahead.count -= count;
    memmove(self->ahead.items, self->ahead.items + count, self->ahead.count * sizeof *self->ahead.items);
    self->epoch_is_fresh = false;
    report_step(self, made);
}

static source_state refuse_emptiness(const source_steps *self, error *err) {
    const json_t *first = json_array_get(self->rows.notes, 0);
    if (self->ahead.count)
        error_set(err, ERR_INPUT, "loader.drop_last leaves nothing: it gave %zu rows and a batch has %" PRId64,
                  self->ahead.count, self->batch);
    else if (first)
        error_set(err, ERR_INPUT, "the command printed no usable record; " SOURCE_NAME ":%" PRId64 ": %s",
                  json_get_integer(first, "line", 0), json_get_text(first, "cause"));
    else
        error_set(err, ERR_INPUT, "the command printed no usable record in epoch %" PRId64 "%s", self->epoch,
                  self->epoch > 1 ? "; it must print them all each time that it is run" : "");
    return SOURCE_FAILED;
}

static source_state blamed(source_state state, error *err) {
    if (state == SOURCE_FAILED && !err->key[0])
        error_set_key(err, "source");
    return state;
}

source_state source_advance(source_steps *self, error *err) {
    const size_t least = self->drop_last ? (size_t)self->batch : 1;
    source_state state = SOURCE_READY;
    source_row row;
    while (self->ahead.count < (size_t)self->batch + least &&
           (state = source_rows_next(&self->rows, &row, err)) == SOURCE_READY)
        PUSH(&self->ahead, row);
    if (state != SOURCE_READY && state != SOURCE_ENDED)
        return blamed(state, err);
    bool has_step = self->ahead.count >= least;
    if (!has_step && self->epoch_is_fresh)
        return blamed(refuse_emptiness(self, err), err);
    if (state == SOURCE_ENDED && !self->rows.has_targets) {
        error_set(err, ERR_INPUT, "the command printed no record with a target");
        return blamed(SOURCE_FAILED, err);
    }
    if (has_step)
        make_step(self, state == SOURCE_ENDED);
    if (state == SOURCE_ENDED)
        enter_epoch(self, self->epoch + 1, (source_place){0});
    return has_step ? SOURCE_READY : SOURCE_BUSY;
}

void source_wait(source_steps *self, source_state state, const port *watched) {
    const source_rows *rows = &self->rows;
    if (rows->read.records < rows->wanted.records)
        stage_progress(self->stage, 0, "skipping what loader.source printed before, %" PRId64 "%% of %s records",
                       100 * rows->read.records / rows->wanted.records, figure_count(rows->wanted.records).text);
    else
        stage_progress(self->stage, 0, "waiting for line %" PRId64 " of loader.source", rows->line + 1);
    if (state == SOURCE_LATER)
        command_wait(&self->rows.command, self->stage, watched);
}

static source_state await_record(source_steps *self, error *err) {
    source_state state;
    while ((state = source_rows_peek(&self->rows, err)) == SOURCE_LATER || state == SOURCE_BUSY)
        source_wait(self, state, NULL);
    return blamed(state, err);
}

bool source_open(source_steps *self, error *err) {
    self->warned = json_object();
    self->reported_step = json_get_integer(self->stage->kept, "reported_step", 0);
    enter_epoch(self, 1, (source_place){0});
    source_state state = await_record(self, err);
    return (state == SOURCE_ENDED ? blamed(refuse_emptiness(self, err), err) : state) == SOURCE_READY;
}

bool source_resume(source_steps *self, const json_t *start, error *err) {
    const json_t *cursor = json_object_get(start, "cursor");
    int64_t step = json_get_integer(start, "step", 0);
    source_seek(self, step, cursor);
    bool ok = await_record(self, err) != SOURCE_FAILED;
    if (!ok && !(self->rows.differs && json_get_flag(start, "branch")))
        return false;
    if (ok && (own_cursor(self, cursor) || !json_is_object(cursor)))
        return true;
    event_warn(self->stage, "the rows differ from those of the checkpoint, so they start from their beginning");
    self->foreign_cursor = cursor;
    source_seek(self, step, NULL);
    return true;
}

bool source_await_step(source_steps *self, const source_step **out, error *err) {
    source_state state;
    while ((state = source_advance(self, err)) == SOURCE_LATER || state == SOURCE_BUSY)
        source_wait(self, state, NULL);
    *out = source_step_at(self, self->last_step);
    return state == SOURCE_READY;
}
