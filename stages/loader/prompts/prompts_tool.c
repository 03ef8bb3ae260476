#include "prompts_tool.h"

#include <signal.h>
#include <time.h>

#include "base/file.h"
#include "prompt.h"
#include "stages/loader/file_formats/file_format.h"
#include "stages/loader/readers/parquet.h"
#include "stages/loader/readers/typed_rules.h"

static struct {
    const char *name; /* of the input */
    prompt_rules rules;
    error no_chat;
    buffer unfinished; /* a text file's last line so far */
    int64_t lines;
} self;

/* Takes over `prompt`. If that is NULL, `fault` says why. */
static void send_prompt(json_t *prompt, int64_t line, const error *fault) {
    json_t *message = prompt ? prompt : json_build("{so}", "error", json_text(fault->text));
    json_object_del(message, "answer");
    json_object_set_new(message, "place", json_text(path_format("%s:%" PRId64, self.name, line).text));
    json_print(message);
    json_decref(message);
    fflush(stdout);
}

static bool send_record(const visited_record *found, error *err) {
    json_t *prompt = prompt_of_record(&self.rules, found->record, err);
    if (prompt)
        send_prompt(prompt, found->line, NULL);
    return prompt != NULL;
}

static void send_fault(int64_t line, const error *fault) {
    send_prompt(NULL, line, fault);
}

static void send_line(const char *text, size_t size) {
    error fault;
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
        send_lines(piece);
        return true;
    }
    if (!piece->format->has_fields)
        return fail(err, ERR_INPUT, "%s is one stream of token ids, and has no records to answer", path);
    parsed_piece nothing;
    const bool ok = parse_piece(&self.rules.parsing, NULL, path, piece, &nothing, err);
    parsed_piece_free(&nothing);
    return ok;
}

static bool send_file(const char *path, error *err) {
    if (path_is_folder(path))
        return fail(err, ERR_INPUT, "--input takes one file, and %s is a folder", path);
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
    return ok;
}

/* ---- Standard input ---- */

static bool starts_an_object(const char *line) {
    line += strspn(line, " \t");
    return *line == '{' && line[1 + strspn(line + 1, " \t")] == '"';
}

/* Each line is sent before the next is read, since its writer may wait for the answer. The first line decides whether
 * they are JSON records or texts. */
static bool send_standard_input(error *err) {
    char *line = NULL;
    size_t capacity = 0;
    bool has_records = false;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        const char *text = line + (++self.lines == 1 ? text_mark_bytes(line, (size_t)length) : 0), *end = line + length;
        while (end > text && (end[-1] == '\n' || end[-1] == '\r'))
            end--;
        has_records = self.lines == 1 ? starts_an_object(text) : has_records;
        parser p = {&self.rules.parsing, .line = self.lines};
        const size_t size = (size_t)(end - text);
        if (!has_records)
            send_line(text, size);
        else if (!parse_is_blank(text, size) && !parse_json(&p, text, size, false, err))
            send_fault(self.lines, err);
    }
    free(line);
    return !ferror(stdin) || fail_errno(err, ERR_INPUT, "reading standard input");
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
