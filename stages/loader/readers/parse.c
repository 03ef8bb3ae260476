#include "parse.h"

#include "base/words.h"
#include "json_records.h"
#include "stages/loader/file_formats/file_format.h"
#include "stages/loader/records/key_spelling.h"

/* Unless the user has said that the file is UTF-8, it is more likely in another encoding, and skipping would drop just
 * the records that have an accent. */
void parse_note_misencoding(parser *p) {
    p->hopeless = !p->rules->files.encoding;
}

static bool take_record(parser *p, visited_record found, error *err) {
    found.line = p->line;
    found.short_values = &p->out->short_values;
    found.hopeless = &p->hopeless;
    return p->rules->visit ? p->rules->visit(&found, err) : record_add(p, found.record, err);
}

bool parse_json(parser *p, const char *text, size_t size, bool spans_lines, error *err) {
    json_error_t problem;
    json_t *record = json_records_load(text, size, &problem);
    if (record) {
        bool ok = take_record(p, (visited_record){record, .source = {text, size}}, err);
        json_decref(record);
        return ok;
    }
    enum json_error_code code = json_error_code(&problem);
    p->line += MAX(problem.line - 1, 0);
    if (code == json_error_invalid_utf8) {
        parse_note_misencoding(p);
        return p->hopeless ? fail(err, ERR_INPUT, "invalid JSON: %s; " ENCODING_ADVICE, problem.text,
                                  key_spelling(&p->rules->fields, "encoding").text)
                           : fail(err, ERR_INPUT, "invalid JSON: %s", problem.text);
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

bool parse_skip_record(parser *p, const parsed_piece *before, const error *err) {
    parsed_piece *out = p->out;
    if (p->rules->visit_fault) {
        p->rules->visit_fault(p->line, err);
        return true;
    }
    if (p->hopeless || !p->rules->skips_bad_records)
        return false;
    out->ids.count = out->labels.count = before->ids.count;
    out->records.count = before->records.count;
    if (!out->bad_records)
        out->bad_records = json_array();
    json_array_append_new(out->bad_records, json_build("{sI so}", "line", p->line, "cause", json_text(err->text)));
    return true;
}

static bool parse_record(parser *p, const file_piece *piece, const file_record *record, error *err) {
    p->line = record->line;
    if (record->is_misencoded)
        parse_note_misencoding(p);
    if (record->fault)
        return fail(err, ERR_INPUT, "%s", record->fault);
    if (record->value)
        return take_record(p, (visited_record){record->value, .cells = record->cells}, err) ||
               (record->number && wrap(err, "record %" PRId64, record->number));
    return parse_json(p, piece->bytes.items + record->span.start, record->span.end - record->span.start, true, err) ||
           wrap(err, "record %" PRId64, record->number);
}

bool parse_records(parser *p, const file_piece *piece, error *err) {
    EACH (record, &piece->records) {
        parsed_piece before = *p->out;
        if (!parse_record(p, piece, record, err) && !parse_skip_record(p, &before, err))
            return false;
    }
    return true;
}

static bool refuse_unlabelled(const char *path, error *err) {
#define FORMAT_ADDRESS(name) &name##_file_format,
    static const file_format *const formats[] = {FILE_FORMATS(FORMAT_ADDRESS)};
    buffer endings = {0};
    for (size_t i = 0; i < COUNT(formats); i++)
        EACH_WORD (ending, size, formats[i]->has_fields && formats[i]->endings ? formats[i]->endings : "")
            buffer_print(&endings, "%s%.*s", endings.count ? ", " : "", (int)size, ending);
    error_set(err, ERR_INPUT, "%s has no labels; run.task=classify reads files with one of the endings %s", path,
              endings.items);
    free(endings.items);
    return false;
}

bool parse_piece(const parse_rules *rules, token_encoder *encoder, const char *path, const file_piece *piece,
                 parsed_piece *out, error *err) {
    *out = (parsed_piece){0};
    parser p = {rules, encoder, out, .line = piece->first_line};
    if (rules->fields.classifies && !piece->format->has_fields)
        return refuse_unlabelled(path, err);
    return piece->format->parse(&p, piece, err) ||
           wrap(err, "%s:%s%" PRId64, path, piece->token_bytes ? " token " : "", p.line);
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
