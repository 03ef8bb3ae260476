#include "source_rows.h"

#include "base/hash.h"
#include "stages/loader/cache/ingested.h"
#include "stages/loader/file_formats/file_format.h"
#include "stages/loader/records/split_marks.h"
#include "text/tokenizer/token_marks.h"

enum { MOST_UNUSABLE_IN_A_ROW = 100000, LINES_AT_A_TIME = 1024 };

void source_row_free(source_row *row) {
    free(row->ids.items);
    free(row->labels.items);
    free(row->parts.items);
    free(row->label_values);
    json_decref(row->notes);
    *row = (source_row){0};
}

void source_row_append(const source_row *row, int32_t task, batch_builder *batch) {
    memcpy(batch->input_ids + batch->token_count, row->ids.items, row->ids.count * sizeof *row->ids.items);
    memcpy(batch->labels + batch->token_count, row->labels.items, row->ids.count * sizeof *row->labels.items);
    if (row->label_values)
        memcpy(batch->label_values + batch->record_count * batch->class_count, row->label_values,
               (size_t)batch->class_count * sizeof *row->label_values);
    EACH (part, &row->parts)
        batch_builder_end_record(batch, part->length, (record_origin){row->class_id, task, .line = part->line});
    batch_builder_end_row(batch);
}

static void drop_record(source_rows *self) {
    parsed_piece_free(&self->record);
    self->record = (parsed_piece){0};
    self->used = 0;
}

void source_rows_seek(source_rows *self, source_place place) {
    if (place.records <= self->read.records) {
        command_rewind(&self->command);
        self->line = 0;
        self->read = (source_place){0};
    }
    drop_record(self);
    field_survey_free(&self->survey); /* a second epoch would make every value a repeated one */
    source_row_free(&self->open);
    json_decref(self->notes);
    self->notes = NULL;
    self->wanted = place;
    self->unusable_in_a_row = 0;
    self->differs = false;
    self->has_targets = place.records > 0;
}

static void note(source_rows *self, const char *cause, bool is_bad) {
    if (!self->notes)
        self->notes = json_array();
    if (json_array_size(self->notes) < 2 * (size_t)NOTED_BAD_RECORDS)
        json_array_append_new(self->notes,
                              json_build("{sI so sb}", "line", self->line, "cause", json_text(cause), "bad", is_bad));
}

/* The record of the line that the next token belongs to. */
typedef struct {
    size_t start, end;
    int64_t first_target;
} open_record;

static open_record next_record(const source_rows *self) {
    const parsed_piece *line = &self->record;
    size_t index = line->records.count - 1, end = line->ids.count;
    while ((size_t)line->records.items[index].start > self->used)
        end = (size_t)line->records.items[index--].start;
    const corpus_record *record = &line->records.items[index];
    return (open_record){(size_t)record->start, end, self->rules.classifies ? 0 : record->first_target};
}

/* `*kept` is how many of the record's unused tokens go into rows. */
static bool fit_record(source_rows *self, open_record record, size_t *kept, error *err) {
    static const char *const fates[] = {
        [RECORD_TRUNCATED] = "a record longer than loader.seq_len was truncated",
        [RECORD_LEFT_BARE] = "a record longer than loader.seq_len was dropped, since truncation left it no target",
        [RECORD_SKIPPED] = "a record longer than loader.seq_len was skipped",
    };
    row_rules rules = self->rules;
    rules.keeps_prompts |= self->record.has_chats;
    *kept = record.end - self->used;
    const record_fate fate =
        self->used > record.start ? RECORD_FITS : row_rules_judge(&rules, (int64_t)*kept, record.first_target);
    if (fate == RECORD_FITS)
        return true;
    if (fate == RECORD_REFUSED)
        return fail_key(err, "too_long",
                        SOURCE_NAME ":%" PRId64 ": the record is longer than loader.seq_len, %" PRId64
                                    " tokens, and has %zu. Raise loader.seq_len, or set loader.too_long=skip to leave "
                                    "such records out, or loader.too_long=truncate to learn them without their ends",
                        self->line, rules.seq_len, *kept);
    note(self, fates[fate], false);
    int32_t *ids = self->record.ids.items + record.start, *labels = self->record.labels.items + record.start;
    if (rules.classifies)
        token_marks_cut(ids, labels, (int64_t)(record.end - record.start), rules.seq_len, self->cut);
    *kept = fate == RECORD_TRUNCATED ? (size_t)rules.seq_len : 0;
    return true;
}

static bool parse_line(source_rows *self, buffer line, error *err) {
    drop_record(self);
    if (!self->encoder && self->parsing.tokenizer)
        self->encoder = token_encoder_new(self->parsing.tokenizer);
    const file_piece piece = {&json_file_format, .bytes = line, .first_line = self->line};
    if (!parse_piece(&self->parsing, self->encoder, SOURCE_NAME, &piece, &self->record, err))
        return false;
    if (self->parsing.fields.problem == HEAD_MULTI_LABEL && self->record.label_texts.count &&
        label_shows_ids(self->record.label_texts.items[0], self->parsing.classes))
        return fail(err, ERR_INPUT,
                    SOURCE_NAME ":%" PRId64 ": the label %s lists ids, and with two classes a stream's [0, 1] is read "
                                "as a flag for each; print flags on every line",
                    self->line, label_shown(self->record.label_texts.items[0]).text);
    const json_t *bad = json_array_get(self->record.bad_records, 0);
    if (bad && self->read.bad_records++ < NOTED_BAD_RECORDS)
        note(self, json_get_text(bad, "cause"), true);
    const char *mark;
    json_t *number;
    if (!self->split_marks)
        self->split_marks = json_object();
    json_object_foreach (self->record.split_marks, mark, number)
        json_object_set_new(self->split_marks, mark, json_build("{ss sO}", "file", SOURCE_NAME, "line", number));
    if (!self->ignored_fields)
        self->ignored_fields = json_object();
    if (json_object_size(self->ignored_fields) < MOST_IGNORED_FIELDS)
        json_object_update(self->ignored_fields, self->record.ignored_fields);
    return split_marks_check(self->split_marks, err) &&
           field_survey_add(&self->survey, &self->record.short_values, SOURCE_NAME, err);
}

static source_state refuse_difference(source_rows *self, error *err) {
    self->differs = true;
    error_set(err, ERR_INPUT,
              "cannot resume the run, since the command does not repeat itself: %s %s records that it printed before; "
              "to resume, make it print the same lines each time",
              self->read.records < self->wanted.records ? "it ended before the" : "these are not the first",
              figure_count(self->wanted.records).text);
    return SOURCE_FAILED;
}

static source_state take_line(source_rows *self, buffer line, error *err) {
    self->line++;
    if (parse_is_blank(line.items, line.count))
        return SOURCE_READY;
    self->read.records++;
    self->read.hash = hash_bytes(self->read.hash, line.items, line.count);
    if (self->read.records < self->wanted.records)
        return SOURCE_READY;
    if (self->read.records > self->wanted.records)
        return parse_line(self, line, err) ? SOURCE_READY : SOURCE_FAILED;
    if (self->read.hash != self->wanted.hash)
        return refuse_difference(self, err);
    self->read.bad_records = self->wanted.bad_records;
    if (self->wanted.tokens && !parse_line(self, line, err))
        return SOURCE_FAILED;
    self->used = (size_t)self->wanted.tokens;
    return SOURCE_READY;
}

source_state source_rows_peek(source_rows *self, error *err) {
    for (int count = 0; self->used >= self->record.ids.count; count++) {
        buffer line;
        source_state state = count < LINES_AT_A_TIME ? command_next_line(&self->command, &line, err) : SOURCE_BUSY;
        if (state == SOURCE_ENDED && self->read.records < self->wanted.records)
            return refuse_difference(self, err);
        if (state == SOURCE_ENDED && !self->wanted.records && !field_survey_finish(&self->survey, err))
            return SOURCE_FAILED;
        int64_t before = MAX(self->read.records, self->wanted.records);
        if (state != SOURCE_READY || (state = take_line(self, line, err)) != SOURCE_READY)
            return state;
        if (self->read.records > before && ++self->unusable_in_a_row > MOST_UNUSABLE_IN_A_ROW) {
            error_set(err, ERR_INPUT, "none of the %s records up to line %" PRId64 " is usable and has a target",
                      figure_count(MOST_UNUSABLE_IN_A_ROW).text, self->line);
            return SOURCE_FAILED;
        }
    }
    return SOURCE_READY;
}

static void label_row(const source_rows *self, source_row *row) {
    const label_meaning meaning = {self->parsing.fields.problem, .classes = self->parsing.classes};
    const char *label = self->record.label_texts.items[0];
    row->class_id = 0;
    if (head_problem_has_values(meaning.problem)) {
        row->label_values = NEW_ARRAY(float, meaning.classes->names.count);
        CHECK(label_values(&meaning, label, row->label_values, &(error){0}));
    } else {
        CHECK(label_class(meaning.classes, label, &row->class_id, &(error){0}));
    }
}

/* Moves as many of the `kept` tokens into the open row as that has room for. */
static void extend_row(source_rows *self, open_record next, size_t kept) {
    source_row *row = &self->open;
    const parsed_piece *record = &self->record;
    size_t count = MIN(kept, (size_t)self->rules.seq_len - row->ids.count);
    for (size_t i = self->used; i < self->used + count; i++) {
        PUSH(&row->ids, record->ids.items[i]);
        PUSH(&row->labels, record->labels.items[i]);
    }
    PUSH(&row->parts, (row_part){(int64_t)count, self->line});
    row->class_id = -1;
    if (self->rules.classifies)
        label_row(self, row);
    const bool has_target = next.first_target < (int64_t)(self->used + kept - next.start);
    self->used = count == kept ? next.end : self->used + count;
    if (has_target) {
        self->has_targets = true;
        self->unusable_in_a_row = 0;
    }
    row->after = self->read;
    row->after.tokens = self->used < record->ids.count ? (int64_t)self->used : 0;
    if (!row->notes)
        row->notes = self->notes;
    else if (self->notes && json_array_extend(row->notes, self->notes) == 0)
        json_decref(self->notes);
    self->notes = NULL;
}

bool source_rows_hold_out(const source_rows *self, const parsed_piece *line) {
    return record_set_has(&self->held_out, line->ids.items, line->ids.count);
}

source_state source_rows_next(source_rows *self, source_row *row, error *err) {
    const size_t room = (size_t)self->rules.seq_len;
    source_row *open = &self->open;
    while (open->ids.count < (self->rules.pack ? room : 1)) {
        source_state state = source_rows_peek(self, err);
        if (state == SOURCE_ENDED && open->ids.count > (self->cuts_text ? 1 : 0)) /* one token has nothing to predict */
            break;
        if (state != SOURCE_READY)
            return state;
        if (!self->used && source_rows_hold_out(self, &self->record)) {
            note(self, "a record that is also held out is not trained on", false);
            self->used = self->record.ids.count;
            if (self->read.records % LINES_AT_A_TIME == 0)
                return SOURCE_BUSY;
            continue;
        }
        const open_record next = next_record(self);
        size_t kept;
        if (!fit_record(self, next, &kept, err))
            return SOURCE_FAILED;
        bool stays_whole = !self->cuts_text || self->record.has_whole_records;
        if (stays_whole && open->ids.count && open->ids.count + kept > room)
            break;
        if (kept) {
            extend_row(self, next, kept);
            continue;
        }
        self->used = next.end;
        if (self->read.records % LINES_AT_A_TIME == 0)
            return SOURCE_BUSY;
    }
    *row = *open;
    *open = (source_row){0};
    return SOURCE_READY;
}
