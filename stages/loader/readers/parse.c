#include "parse.h"

#include "base/decoder.h"
#include "json_records.h"
#include "stages/loader/records/record.h"

/* After record_add_text failed on many lines at once: moves to the first that fails by itself. */
static void find_failing_line(parser *p, const char *text, size_t size) {
    token_list ids = {0};
    for (int64_t line = p->line; p->encoder && size; line++, ids.count = 0) {
        const char *newline = memchr(text, '\n', size);
        size_t length = newline ? (size_t)(newline + 1 - text) : size;
        if (!token_encode(p->encoder, text, length, true, &ids) || record_foreign_id(p, &ids, 0) >= 0) {
            p->line = line;
            break;
        }
        text += length, size -= length;
    }
    free(ids.items);
}

/* Unless the user has said that the file is UTF-8, it is more likely in another encoding, and skipping would drop just
 * the records that have an accent. */
static void note_misencoding(parser *p) {
    p->hopeless = !p->rules->files.encoding;
}

static bool parse_text(parser *p, const file_piece *piece, error *err) {
    const char *text = piece->bytes.items;
    size_t size = piece->bytes.count, valid = text_valid_utf8(text, size);
    if (valid < size && p->rules->tokenizer) { /* without one, a piece may end inside a character */
        for (size_t i = 0; i < valid; i++)
            p->line += text[i] == '\n';
        note_misencoding(p);
        return fail(err, ERR_INPUT, "the byte 0x%02x is not valid UTF-8; " ENCODING_ADVICE, (unsigned char)text[valid]);
    }
    if ((piece->first && piece->last && !size) || record_add_text(p, text, size, piece->first, piece->last, err))
        return true;
    find_failing_line(p, text, size);
    return false;
}

/* `spans_lines` says that the record's end was found by its brackets, which invalid JSON makes doubtful. */
static bool parse_json(parser *p, const char *text, size_t size, bool spans_lines, error *err) {
    json_error_t problem;
    json_t *record = json_records_load(text, size, &problem);
    if (record) {
        bool ok = record_add(p, record, err);
        json_decref(record);
        return ok;
    }
    enum json_error_code code = json_error_code(&problem);
    p->line += MAX(problem.line - 1, 0);
    if (code == json_error_invalid_utf8) {
        note_misencoding(p);
        return fail(err, ERR_INPUT, "invalid JSON: %s%s", problem.text, p->hopeless ? "; " ENCODING_ADVICE : "");
    }
    if (code == json_error_numeric_overflow)
        return fail(err, ERR_INPUT, HUGE_ARGUMENT_CAUSE);
    p->hopeless = spans_lines && code != json_error_duplicate_key && !text_starts(problem.text, "invalid Unicode");
    if (json_is_python_literal(text, size))
        return fail(err, ERR_INPUT, "the record " PYTHON_LITERAL_ADVICE);
    return fail(err, ERR_INPUT, "%s: %s",
                code == json_error_premature_end_of_input ? "the record is cut short" : "invalid JSON", problem.text);
}

bool parse_is_blank(const char *line, size_t size) {
    while (size && (*line == ' ' || *line == '\t' || *line == '\r' || *line == '\n'))
        line++, size--;
    return size == 0;
}

static bool parse_line(parser *p, const char *line, size_t size, error *err) {
    const size_t mark = text_mark_bytes(line, size); /* where files were joined */
    return parse_is_blank(line + mark, size - mark) || parse_json(p, line + mark, size - mark, false, err);
}

/* Takes back what a bad record added after `before`, if the rules allow it. */
static bool skip_record(parser *p, const parsed_piece *before, const error *err) {
    parsed_piece *out = p->out;
    if (p->hopeless || !p->rules->skips_bad_records)
        return false;
    out->ids.count = out->labels.count = before->ids.count;
    out->records.count = before->records.count;
    if (!out->bad_records)
        out->bad_records = json_array();
    json_array_append_new(out->bad_records, json_build("{sI so}", "line", p->line, "cause", json_text(err->text)));
    return true;
}

static bool parse_lines(parser *p, const file_piece *piece, error *err) {
    const char *end = piece->bytes.items + piece->bytes.count;
    for (const char *line = piece->bytes.items, *newline; line < end; line = newline + 1, p->line++) {
        newline = memchr(line, '\n', (size_t)(end - line));
        newline = newline ? newline : end;
        parsed_piece before = *p->out;
        if (!parse_line(p, line, (size_t)(newline - line), err) && !skip_record(p, &before, err))
            return false;
    }
    return true;
}

static bool parse_record(parser *p, const file_piece *piece, const file_record *record, error *err) {
    p->line = record->line;
    if (record->is_misencoded)
        note_misencoding(p);
    if (record->fault)
        return fail(err, ERR_INPUT, "%s", record->fault);
    if (record->value)
        return record_add(p, record->value, err) || (record->number && wrap(err, "record %" PRId64, record->number));
    return parse_json(p, piece->bytes.items + record->span.start, record->span.end - record->span.start, true, err) ||
           wrap(err, "record %" PRId64, record->number);
}

static bool parse_records(parser *p, const file_piece *piece, error *err) {
    EACH (record, &piece->records) {
        parsed_piece before = *p->out;
        if (!parse_record(p, piece, record, err) && !skip_record(p, &before, err))
            return false;
    }
    return true;
}

static bool parse_shard(parser *p, const file_piece *piece, error *err) {
    const shard_format *format = &piece->shard;
    if (piece->first)
        record_begin(p, 0);
    for (size_t at = 0; at < piece->bytes.count; at += (size_t)format->token_bytes, p->line++) {
        uint32_t id = 0;
        memcpy(&id, piece->bytes.items + at, (size_t)format->token_bytes);
        if (id >= p->rules->vocabulary)
            return fail(err, ERR_INPUT, "the token id %" PRIu32 " is outside the model's vocabulary of %" PRId64, id,
                        p->rules->vocabulary);
        bool delimits = (int32_t)id == format->delimiter;
        if (delimits && format->delimiter_opens)
            record_begin(p, 0);
        PUSH(&p->out->ids, (int32_t)id);
        if (delimits && !format->delimiter_opens)
            record_begin(p, 0);
    }
    record_label_as_is(p->out);
    return true;
}

bool parse_piece(const parse_rules *rules, token_encoder *encoder, const char *path, const file_piece *piece,
                 parsed_piece *out, error *err) {
    *out = (parsed_piece){0};
    parser p = {rules, encoder, out, .line = piece->first_line};
    if (rules->fields.classifies && (piece->kind == FILE_TEXT || piece->kind == FILE_SHARD))
        return fail(err, ERR_INPUT,
                    "%s has no labels; run.task=classify reads files named .jsonl, .json, .csv, .tsv or .parquet",
                    path);
    if (piece->kind == FILE_SHARD)
        return parse_shard(&p, piece, err) || wrap(err, "%s: token %" PRId64, path, p.line);
    bool is_whole = piece->first && piece->last; /* a text that came in pieces cannot be taken back */
    bool ok = piece->kind == FILE_TEXT
                  ? parse_text(&p, piece, err) || (is_whole && skip_record(&p, &(parsed_piece){0}, err))
              : piece->kind == FILE_JSON_LINES ? parse_lines(&p, piece, err)
                                               : parse_records(&p, piece, err);
    return ok || wrap(err, "%s:%" PRId64, path, p.line);
}

void parsed_piece_free(parsed_piece *parsed) {
    free(parsed->ids.items);
    free(parsed->labels.items);
    free(parsed->records.items);
    text_list_free(&parsed->label_texts);
    json_decref(parsed->bad_records);
    json_decref(parsed->split_marks);
    json_decref(parsed->ignored_fields);
    short_values_free(&parsed->short_values);
}
