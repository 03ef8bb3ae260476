/* JSON: a record a line, or else values that are found by their brackets, as the items of an array are. */
#include "base/decoder.h"
#include "file_format.h"
#include "stages/loader/readers/file_content.h"
#include "stages/loader/readers/json_records.h"

static const file_format values_format;

/* Records that were learned as raw text would teach their braces and commas. */
static bool claims_json(const file_reader *reader) {
    return content_is_json(reader->fields, &reader->next.bytes);
}

static bool open_json(file_reader *reader, error *err) {
    (void)err;
    reader->state = NEW(json_stream);
    if (json_stream_is_needed(reader->next.bytes.items))
        reader->next.format = &values_format;
    return true;
}

static size_t cut_lines(file_reader *reader) {
    const buffer *bytes = &reader->next.bytes;
    if (reader->stream.exhausted)
        return bytes->count;
    const char *newline = memrchr(bytes->items, '\n', bytes->count);
    return newline ? (size_t)(newline + 1 - bytes->items) : 0;
}

static size_t cut_values(file_reader *reader) {
    json_stream *values = reader->state;
    file_piece *next = &reader->next;
    const char *text = next->bytes.items;
    int64_t line = next->first_line;
    json_span span;
    size_t at = 0;
    for (; json_stream_next(values, text + at, next->bytes.count - at, reader->stream.exhausted, &span);
         at += span.end) {
        PUSH(&next->records, (file_record){line + reader_count_lines(text + at, span.start), .number = values->count,
                                           .span = {at + span.start, at + span.end}});
        line += reader_count_lines(text + at, span.end);
    }
    return at + span.start;
}

/* The span of the file's JSON, if that is a single value. */
static bool find_only_value(const file_piece *whole, json_span *span) {
    if (whole->format == &values_format && whole->records.count == 1)
        *span = whole->records.items[0].span;
    if (whole->format == &values_format)
        return whole->records.count == 1;
    const char *text = whole->bytes.items;
    span->start = strspn(text, " \t\r\n");
    span->end = span->start + strcspn(text + span->start, "\n");
    return span->end + strspn(text + span->end, " \t\r\n") == whole->bytes.count;
}

static void unwrap_records(file_reader *reader) {
    file_piece *whole = &reader->next;
    json_span span = {0};
    if (!find_only_value(whole, &span))
        return;
    json_error_t problem;
    json_t *value = json_records_load(whole->bytes.items + span.start, span.end - span.start, &problem), *record;
    json_t *records = json_records_unwrap(reader->fields, value);
    const int64_t line = 1 + reader_count_lines(whole->bytes.items, span.start);
    size_t index;
    if (records) {
        whole->format = &values_format;
        whole->records.count = 0;
    }
    json_array_foreach (records, index, record)
        PUSH(&whole->records, (file_record){line, (int64_t)index + 1, .value = json_incref(record)});
    json_decref(records);
    json_decref(value);
}

/* An array without its end is the last record's fault, since the records before it may hold the cause. */
static bool finish_json(file_reader *reader, error *err) {
    (void)err;
    file_piece *last = &reader->next;
    const json_stream *values = reader->state;
    if (values->in_array)
        PUSH(&last->records, (file_record){last->first_line + reader_count_lines(last->bytes.items, last->bytes.count),
                                           .fault = text_copy("the file is cut short: its array has no closing ]")});
    if (last->first)
        unwrap_records(reader);
    return true;
}

static bool parse_line(parser *p, const char *line, size_t size, error *err) {
    const size_t mark = text_mark_bytes(line, size); /* where files were joined */
    return parse_is_blank(line + mark, size - mark) || parse_json(p, line + mark, size - mark, false, err);
}

static bool parse_lines(parser *p, const file_piece *piece, error *err) {
    const char *end = piece->bytes.items + piece->bytes.count;
    for (const char *line = piece->bytes.items, *newline; line < end; line = newline + 1, p->line++) {
        newline = memchr(line, '\n', (size_t)(end - line));
        newline = newline ? newline : end;
        parsed_piece before = *p->out;
        if (!parse_line(p, line, (size_t)(newline - line), err) && !parse_skip_record(p, &before, err))
            return false;
    }
    return true;
}

static const file_format values_format = {"JSON", .has_fields = true, .cut = cut_values, .finish = finish_json,
                                          .parse = parse_records};

const file_format json_file_format = {
    "JSON",           ".jsonl|.ndjson|.json", .has_fields = true,  .claims_text = claims_json, .open = open_json,
    .cut = cut_lines, .finish = finish_json,  .parse = parse_lines};
