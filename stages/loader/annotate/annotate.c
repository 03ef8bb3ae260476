/* The file is read twice. The first pass finds its columns and any fault, before the model is loaded and before
 * anything is written. */
#include "annotate.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/words.h"
#include "output_file.h"
#include "record_writer.h"
#include "requests.h"
#include "stages/loader/file_formats/file_format.h"
#include "stages/loader/readers/parquet.h"
#include "stages/loader/readers/table.h"
#include "stages/loader/readers/typed_rules.h"
#include "wire/annotation.h"

enum { MOST_COLUMNS = 1 << 16 };

typedef struct {
    json_t *record; /* as it is to be written */
    char *source;   /* or NULL */
    int64_t line;
} waiting_record;

static struct {
    const json_t *options; /* the trainer's first message */
    const char *input, *out;
    parse_rules rules;
    record_writer writer;
    output_file output;
    char separator; /* the input's; 0 if it is no table */
    request_maker maker;
    int64_t surveyed, empty;
    VECTOR(waiting_record) waiting;
    json_t *requests;
    bool trainer_is_gone;
} self;

/* ---- Settings ---- */

static bool read_options(error *err) {
    field_rules *fields = &self.rules.fields;
    self.maker = (request_maker){fields, .texts = head_texts_of_name(json_get_text(self.options, HEAD_TEXTS_KEY))};
    if (!typed_rules_read(self.options, fields, &self.rules.files, err))
        return false;
    fields->classifies = fields->needs_no_label = true;
    fields->finds_no_pair = self.maker.texts == TEXTS_SINGLE;
    self.rules.files.keeps_cells = true;
    return true;
}

static bool check_names(error *err) {
    struct stat info;
    if (text_equal(self.input, "-") || (stat(self.input, &info) == 0 && !S_ISREG(info.st_mode)))
        return fail(err, ERR_INPUT,
                    "--input takes one regular file, and %s is none; without --input, each line of "
                    "standard input is a text",
                    self.input);
    if (!self.out)
        return true;
    if (stream_is_named_compressed(self.out) || text_ends_in_word(self.out, ".parquet|.pq|.xlsx|.xls|.ods|.zip"))
        return fail(err, ERR_INPUT, "--out %s: predict writes plain .csv, .tsv, .jsonl and .json", self.out);
    return !json_get_flag(self.options, "json") || !text_ends_in_word(self.out, ".csv|.tsv") ||
           fail(err, ERR_INPUT, "--json asks for JSON lines, and --out %s for a table; keep one of them", self.out);
}

static bool input_has_mark(void) {
    char head[3] = {0};
    const int descriptor = open(self.input, O_RDONLY | O_CLOEXEC);
    descriptor_read_at(descriptor, head, sizeof head, 0);
    close(descriptor);
    return text_mark_bytes(head, sizeof head) || !memcmp(head, "\xff\xfe", 2) || !memcmp(head, "\xfe\xff", 2);
}

/* By the output's name, or else as the input is. A .csv keeps its semicolons, which its owner's spreadsheet expects. */
static written_form choose_form(void) {
    const char *name = self.out ? self.out : "";
    written_form form = {self.separator, text_ends(name, ".json"), json_get_flag(self.options, "verbatim"),
                         .has_mark = self.out && (self.rules.files.encoding || input_has_mark())};
    if (json_get_flag(self.options, "json") || text_ends_in_word(name, ".jsonl|.ndjson|.json"))
        form.separator = '\0';
    else if (text_ends(name, ".tsv"))
        form.separator = '\t';
    else if (text_ends(name, ".csv") && self.separator != ';')
        form.separator = ',';
    return form;
}

/* ---- Reading ---- */

static void note_header(const file_reader *reader) {
    if (reader->next.format != &csv_file_format && reader->next.format != &tsv_file_format)
        return;
    const table *rows = reader->state;
    self.separator = rows->dialect.separator;
    for (size_t i = 0; i < rows->names.count; i++)
        json_object_set_new(self.writer.columns, table_column_key(rows, i).text, json_string(rows->names.items[i]));
}

/* `after_piece` may be NULL. */
static bool read_file(record_visitor *visit, bool (*after_piece)(error *err), error *err) {
    file_reader reader;
    self.rules.visit = visit;
    bool ok = reader_open(&reader, self.input, NULL, &self.rules.fields, &self.rules.files, err);
    if (ok && !reader.next.format->has_fields)
        ok = fail(err, ERR_INPUT,
                  "%s is no table and no JSON; to classify each of its lines, give it on standard input", self.input);
    if (ok)
        note_header(&reader);
    for (file_piece piece = {0}; ok && !piece.last;) {
        if (!(ok = reader_next(&reader, &piece, err)))
            break;
        parsed_piece nothing;
        ok = parse_piece(&self.rules, NULL, self.input, &piece, &nothing, err) && (!after_piece || after_piece(err));
        parsed_piece_free(&nothing);
        file_piece_free(&piece);
    }
    reader_close(&reader);
    return ok;
}

static bool survey_record(const visited_record *found, error *err) {
    json_t *request, *value;
    if (!request_make(&self.maker, found->record, &request, err))
        return false;
    self.surveyed++;
    self.empty += json_is_null(request);
    json_decref(request);
    const char *name;
    json_object_foreach (found->cells ? found->cells : found->record, name, value)
        if (!json_object_get(self.writer.columns, name))
            json_object_set_new(self.writer.columns, name, json_string(name));
    return json_object_size(self.writer.columns) <= MOST_COLUMNS ||
           fail(err, ERR_INPUT, "the records have over %d different fields", MOST_COLUMNS);
}

/* ---- Asking and writing ---- */

static bool queue_record(const visited_record *found, error *err) {
    json_t *request;
    if (!request_make(&self.maker, found->record, &request, err))
        return false;
    json_array_append_new(self.requests, request);
    PUSH(&self.waiting,
         (waiting_record){json_incref(found->cells ? found->cells : found->record),
                          found->source.text ? text_trimmed(found->source.text, found->source.size) : NULL,
                          found->line});
    return true;
}

static bool write_out(error *err) {
    const bool ok = output_file_write(&self.output, &self.writer.text, err);
    self.writer.text.count = 0;
    return ok;
}

static bool answer_some(size_t first, size_t count, error *err) {
    json_t *requests = json_array();
    for (size_t i = first; i < first + count; i++)
        json_array_append(requests, json_array_get(self.requests, i));
    json_t *answers = annotation_send(stdin, requests) ? annotation_receive(stdin) : NULL;
    self.trainer_is_gone = !answers;
    const waiting_record *records = self.waiting.items + first;
    const bool ok = json_is_array(answers) || fail(err, ERR_INPUT, "%s:%" PRId64 ": %s", self.input,
                                                   records[json_get_integer(answers, "index", 0)].line,
                                                   answers ? json_get_text(answers, "cause") : "");
    for (size_t i = 0; ok && i < count; i++)
        record_writer_add(&self.writer, records[i].record, records[i].source, json_array_get(answers, i));
    json_decref(answers);
    return ok && write_out(err);
}

static bool answer_waiting(error *err) {
    bool ok = true;
    for (size_t first = 0; ok && first < self.waiting.count; first += MOST_REQUESTS)
        ok = answer_some(first, MIN(self.waiting.count - first, MOST_REQUESTS), err);
    EACH (each, &self.waiting) {
        json_decref(each->record);
        free(each->source);
    }
    self.waiting.count = 0;
    json_array_clear(self.requests);
    return ok;
}

static void tell_outcome(void) {
    const record_writer *writer = &self.writer;
    buffer names = {0};
    EACH (name, &writer->added)
        buffer_print(&names, "%s%s", names.count ? ", " : "", *name);
    text_print_line(stderr, "gradpipe predict: added %s to %s record%s%s%s%s%s", names.items,
                    figure_count(writer->records).text, writer->records == 1 ? "" : "s",
                    self.maker.fields ? ", from " : "", self.maker.fields ? self.maker.fields : "",
                    self.out ? ", in " : "", self.out ? self.out : "");
    free(names.items);
    if (self.empty)
        text_print_line(stderr, "gradpipe predict: records with an empty text, whose new columns are empty too: %s",
                        figure_count(self.empty).text);
    if (writer->formulas)
        text_print_line(stderr,
                        "gradpipe predict: cells that got a ' in front, so that no spreadsheet takes them for "
                        "formulas: %s; --verbatim leaves them as they are",
                        figure_count(writer->formulas).text);
}

static bool annotate(error *err) {
    if (!read_options(err) || !check_names(err) || !output_file_open(&self.output, self.out, self.input, err) ||
        !read_file(survey_record, NULL, err))
        return false;
    self.writer.form = choose_form();
    if (self.writer.form.is_verbatim && !self.writer.form.separator)
        return fail(err, ERR_INPUT, "--verbatim is for tables; JSON is always written as it is");
    record_writer_begin(&self.writer, json_object_get(self.options, "added"));
    if (!read_file(queue_record, answer_waiting, err))
        return false;
    if (self.writer.records != self.surveyed)
        return fail(err, ERR_INPUT, "%s changed while it was read", self.input);
    record_writer_end(&self.writer);
    return write_out(err) && output_file_commit(&self.output, err);
}

int annotate_main(int argc, char **argv) {
    error err;
    self.options = argc == 3 && !isatty(STDIN_FILENO) ? annotation_receive(stdin) : NULL;
    if (!json_array_size(json_object_get(self.options, "added"))) {
        error_set(&err, ERR_INPUT, "annotate is a part of `gradpipe predict --input`");
        return error_print("gradpipe-loader", &err);
    }
    self.input = argv[1];
    self.out = text_equal(argv[2], "-") ? NULL : argv[2];
    self.writer.columns = json_object();
    self.requests = json_array();
    const bool ok = annotate(&err);
    output_file_close(&self.output);
    parquet_end_helper();
    if (ok)
        tell_outcome();
    record_writer_free(&self.writer);
    request_maker_free(&self.maker);
    if (ok || self.trainer_is_gone)
        return ok ? 0 : ERR_SYSTEM;
    return error_print("gradpipe predict", &err);
}
