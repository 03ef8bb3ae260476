#include "prompts_tool.h"

#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/file.h"
#include "prompt.h"
#include "stages/loader/file_formats/file_format.h"
#include "stages/loader/readers/parquet.h"
#include "stages/loader/readers/table_layout.h"
#include "stages/loader/readers/typed_rules.h"

static struct {
    const char *name; /* of the input */
    prompt_rules rules;
    error no_chat;
    buffer unfinished; /* a text file's last line so far */
    int64_t lines;
    int64_t blank_lines; /* the latest, which are no records unless another line follows */
    field_survey survey;
    bool is_surveying; /* a first reading, which sends nothing */
} self;

/* Takes over `prompt`. If that is NULL, `fault` says why. */
static void send_prompt(json_t *prompt, int64_t line, const error *fault) {
    json_t *message = prompt ? prompt : json_build("{so}", "error", json_text(fault->text));
    json_object_del(message, "answer");
    json_object_set_new(message, "place", json_text(path_format("%s:%" PRId64, self.name, line).text));
    json_object_set_new(message, "line", json_integer(line));
    if (!self.is_surveying)
        json_print(message);
    json_decref(message);
    fflush(stdout);
}

static bool send_record(const visited_record *found, error *err) {
    json_t *prompt = prompt_of_record(&self.rules, found, err);
    if (prompt)
        send_prompt(prompt, found->line, NULL);
    return prompt != NULL;
}

static void send_fault(int64_t line, const error *fault) {
    send_prompt(NULL, line, fault);
}

static void send_line(const char *text, size_t size) {
    error fault;
    if (parse_is_blank(text, size)) {
        self.blank_lines++;
        return;
    }
    for (; self.blank_lines; self.blank_lines--)
        send_prompt(prompt_of_line(&self.rules, (text_slice){"", 0}, &fault), self.lines - self.blank_lines, &fault);
    send_prompt(prompt_of_line(&self.rules, (text_slice){text, size}, &fault), self.lines, &fault);
}

/* ---- A file ---- */

static void send_lines(const file_piece *piece) {
    buffer *held = &self.unfinished;
    buffer_append(held, piece->bytes.items, piece->bytes.count);
    size_t start = 0;
    while (start < held->count) {
        const char *newline = memchr(held->items + start, '\n', held->count - start);
        if (!newline && !piece->last)
            break;
        const size_t size = newline ? (size_t)(newline - held->items) - start : held->count - start;
        self.lines++;
        send_line(held->items + start, size);
        start += size + (newline != NULL);
    }
    buffer_drop_front(held, start);
}

static bool send_piece(const char *path, const file_piece *piece, error *err) {
    if (piece->format == &text_file_format) {
        if (!self.is_surveying)
            send_lines(piece);
        return true;
    }
    if (!piece->format->has_fields)
        return fail(err, ERR_INPUT, "%s is one stream of token ids, and has no records to answer", path);
    parsed_piece parsed;
    const bool ok = parse_piece(&self.rules.parsing, NULL, path, piece, &parsed, err) &&
                    field_survey_add(&self.survey, &parsed.short_values, self.name, err);
    parsed_piece_free(&parsed);
    return ok;
}

static bool read_file(const char *path, error *err) {
    file_reader reader;
    bool ok = reader_open(&reader, path, NULL, &self.rules.parsing.fields, &self.rules.parsing.files, err);
    for (file_piece piece = {0}; ok && !piece.last;) {
        if (!(ok = reader_next(&reader, &piece, err)))
            break;
        ok = send_piece(path, &piece, err);
        file_piece_free(&piece);
    }
    reader_close(&reader);
    parquet_end_helper();
    ok = ok && field_survey_finish(&self.survey, err);
    field_survey_free(&self.survey);
    return ok;
}

/* Some fields show only across the records that they are no tags. A file is refused for that before any answer. */
static bool send_file(const char *path, error *err) {
    if (path_is_folder(path))
        return fail(err, ERR_INPUT, "--input takes one file, and %s is a folder", path);
    struct stat info;
    self.is_surveying = stat(path, &info) == 0 && S_ISREG(info.st_mode);
    if (self.is_surveying && !read_file(path, err))
        return false;
    self.is_surveying = false;
    return read_file(path, err);
}

/* ---- Standard input ---- */

typedef enum { INPUT_UNKNOWN, INPUT_LINES, INPUT_JSON_LINES, INPUT_JSON, INPUT_TABLE } input_kind;

/* By the first line that is not blank. */
static input_kind kind_of(const char *text, size_t size) {
    if (self.rules.parsing.files.read_as)
        return INPUT_LINES;
    char *line = text_trimmed(text, size);
    const int next = *line ? line[1 + strspn(line + 1, " \t")] : 0;
    const table_source source = {self.name, &self.rules.parsing.fields, &self.rules.parsing.files,
                                 &(buffer){line, .count = strlen(line)}};
    const bool opens_object = *line == '{' && (!next || next == '"' || next == '\''),
               opens_list = *line == '[' && (!next || next == '"' || next == '{' || text_equal(line, "[]"));
    const input_kind kind = opens_object && text_ends(line, "}")       ? INPUT_JSON_LINES
                            : opens_object || opens_list               ? INPUT_JSON
                            : table_layout_starts_with_header(&source) ? INPUT_TABLE
                                                                       : INPUT_LINES;
    free(line);
    return kind;
}

/* Puts a file in the place of standard input, with the line that was read and all that follows. */
static bool gather_input(const char *line, size_t size, error *err) {
    const int copy = memfd_create("input", MFD_CLOEXEC);
    bool ok = copy >= 0;
    for (int64_t i = 1; ok && i < self.lines; i++)
        ok = descriptor_write(copy, "\n", 1);
    ok = ok && descriptor_write(copy, line, size);
    char raw[STREAM_READ_BYTES];
    while (ok && (size = fread(raw, 1, sizeof raw, stdin)))
        ok = descriptor_write(copy, raw, size);
    ok = (ok && !ferror(stdin) && dup2(copy, STDIN_FILENO) >= 0) ||
         fail_errno(err, ERR_SYSTEM, "reading standard input");
    if (copy >= 0)
        close(copy);
    return ok;
}

static bool send_as_file(input_kind kind, const char *line, size_t size, error *err) {
    self.rules.parsing.files.read_as = kind == INPUT_TABLE ? "table.csv" : "records.json";
    if (!gather_input(line, size, err))
        return false;
    if (send_file("/dev/stdin", err))
        return true;
    const error plain = *err;
    return fail(err, plain.kind, "%s; if each line is a prompt, pass --lines", plain.text);
}

static bool send_json_line(const char *text, size_t size, error *err) {
    parsed_piece parsed = {0};
    parser p = {&self.rules.parsing, .out = &parsed, .line = self.lines};
    if (!parse_is_blank(text, size) && !parse_json(&p, text, size, false, err))
        send_fault(self.lines, err);
    const bool ok = field_survey_add(&self.survey, &parsed.short_values, self.name, err);
    parsed_piece_free(&parsed);
    return ok;
}

/* A text or a JSON line is sent before the next is read, since its writer may wait for the answer. */
static bool send_standard_input(error *err) {
    char *line = NULL;
    size_t capacity = 0;
    input_kind kind = INPUT_UNKNOWN;
    bool ok = true;
    for (ssize_t length; ok && kind < INPUT_JSON && (length = getline(&line, &capacity, stdin)) > 0;) {
        const char *text = line + (++self.lines == 1 ? text_mark_bytes(line, (size_t)length) : 0), *end = line + length;
        while (end > text && (end[-1] == '\n' || end[-1] == '\r'))
            end--;
        const size_t size = (size_t)(end - text);
        if (kind == INPUT_UNKNOWN && !parse_is_blank(text, size))
            kind = kind_of(text, size);
        if (kind >= INPUT_JSON)
            ok = send_as_file(kind, line, (size_t)length, err);
        else if (kind == INPUT_JSON_LINES)
            ok = send_json_line(text, size, err);
        else
            send_line(text, size);
    }
    free(line);
    return ok && (!ferror(stdin) || fail_errno(err, ERR_INPUT, "reading standard input")) &&
           field_survey_finish(&self.survey, err);
}

/* ---- The command ---- */

static bool read_options(const json_t *options, error *err) {
    prompt_rules *rules = &self.rules;
    tokenizer *words;
    chat_template *chat = NULL;
    if (!typed_rules_read(options, &rules->parsing.fields, &rules->parsing.files, err) ||
        !tokenizer_open_adapted(json_get_text(options, "tokenizer"), json_get_text(options, "adapter_folder"), &words,
                                err))
        return false;
    chat_open(words, &chat, &self.no_chat); /* a failure matters only to chats */
    rules->parsing.tokenizer = words;
    rules->parsing.chat = chat;
    rules->parsing.no_chat_cause = self.no_chat.text;
    rules->parsing.fields.needs_no_response = true;
    rules->parsing.files.keeps_empty_rows = true;
    rules->parsing.files.read_as = json_get_flag(options, "has_lines") ? "lines.txt" : NULL;
    rules->parsing.visit = send_record;
    rules->parsing.visit_fault = send_fault;
    rules->encoder = token_encoder_new(words);
    rules->is_raw = json_get_flag(options, "is_raw");
    rules->system = json_get_text(options, "system");
    rules->variables = json_object_get(options, "variables");
    rules->unix_seconds = time(NULL);
    return true;
}

int prompts_main(int argc, char **argv) {
    error err;
    static json_t *options;
    options = argc == 3 ? json_loads(argv[2], 0, NULL) : NULL;
    if (!json_get_text(options, "tokenizer")) {
        error_set(&err, ERR_INPUT, "prompts is a part of `gradpipe generate --input`");
        return error_print("gradpipe-loader", &err);
    }
    signal(SIGPIPE, SIG_DFL);
    const bool is_piped = text_equal(argv[1], "-");
    self.name = is_piped ? "standard input" : argv[1];
    const bool ok = read_options(options, &err) && (is_piped ? send_standard_input(&err) : send_file(argv[1], &err));
    return ok ? 0 : error_print("gradpipe generate", &err);
}
