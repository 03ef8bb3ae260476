#include "tokenize.h"

#include <stdio.h>

#include "base/decoder.h"
#include "formats/model_folder.h"
#include "stages/loader/readers/json_records.h"
#include "stages/loader/records/conversation.h"
#include "stages/loader/records/record.h"
#include "wire/batch.h"

static const char usage[] = "Usage: gradpipe tokenize TOKENIZER [--chat | --classify LENGTH]\n"
                            "\n"
                            "Reads one JSON string from each line of standard input and prints its token ids as a\n"
                            "JSON array. No special tokens are added. TOKENIZER is a tokenizer.json, a vocab.txt,\n"
                            "a folder that holds one, a hub id, or `bytes`.\n"
                            "\n"
                            "  echo '\"Hello, world\"' | gradpipe tokenize bytes\n"
                            "\n"
                            "With --chat each line is a chat, in any form that training takes. Each of its rows\n"
                            "is printed as a line of `input_ids` and `labels`, which are -100 where an id is no\n"
                            "target. With \"add_generation_prompt\": true there are no labels.\n"
                            "\n"
                            "With --classify each line is a string, or a list of two for a pair. It is printed as a\n"
                            "classifier reads it: `input_ids` with the special tokens, cut to at most LENGTH, and\n"
                            "`token_type_ids`.\n";

typedef struct {
    token_encoder *encoder;
    const chat_template *chat; /* NULL for plain text */
    const tokenizer *words;
    size_t row_length; /* of a classifier; otherwise 0 */
} line_encoder;

static void print_ids(const int32_t *ids, size_t count) {
    putchar('[');
    for (size_t i = 0; i < count; i++)
        printf("%s%" PRId32, i ? "," : "", ids[i]);
    putchar(']');
}

static bool answer_text(token_encoder *encoder, const json_t *text, error *err) {
    token_list ids = {0};
    bool ok = token_encode(encoder, json_string_value(text), json_string_length(text), false, &ids);
    if (ok)
        print_ids(ids.items, ids.count);
    free(ids.items);
    return ok || token_encoder_refuse(encoder, err);
}

static text_slice slice_at(const json_t *value) {
    return (text_slice){json_string_value(value), json_string_length(value)};
}

static bool answer_classified(const line_encoder *self, const json_t *value, error *err) {
    const bool is_pair = json_array_size(value) == 2 && json_is_string(json_array_get(value, 1));
    const text_slice first = slice_at(is_pair ? json_array_get(value, 0) : value);
    if (!first.text)
        return fail(err, ERR_INPUT, "expected a JSON string or a list of two");
    const char *side = json_string_value(tokenizer_setting(self->words, "truncation_side"));
    token_row row = {0};
    const bool ok = token_encode_row(self->encoder, first, slice_at(json_array_get(value, 1)),
                                     (token_limit){self->row_length, text_equal(side, "left")}, &row, err);
    if (ok) {
        fputs("{\"input_ids\":", stdout);
        print_ids(row.ids.items, row.ids.count);
        fputs(",\"token_type_ids\":", stdout);
        print_ids(row.types.items, row.types.count);
        putchar('}');
    }
    token_row_free(&row);
    return ok;
}

/* `labels` may be NULL. */
static void print_row(const int32_t *ids, const int32_t *labels, size_t count) {
    fputs("{\"input_ids\":", stdout);
    print_ids(ids, count);
    if (labels) {
        fputs(",\"labels\":", stdout);
        print_ids(labels, count);
    }
    putchar('}');
}

static bool answer_as_in_training(const line_encoder *self, const parse_rules *rules, const json_t *record,
                                  error *err) {
    parsed_piece rows = {0};
    const bool ok = record_add(&(parser){rules, self->encoder, .out = &rows}, record, err);
    for (size_t i = 0; ok && i < rows.records.count; i++) {
        const size_t start = (size_t)rows.records.items[i].start;
        const size_t end = i + 1 < rows.records.count ? (size_t)rows.records.items[i + 1].start : rows.ids.count;
        fputs(i ? "\n" : "", stdout);
        print_row(rows.ids.items + start, rows.labels.items + start, end - start);
    }
    parsed_piece_free(&rows);
    return ok;
}

/* A prompt, or a chat that has nothing to learn, which training would not take. */
static bool answer_without_targets(const line_encoder *self, const conversation *chat, bool prompts, error *err) {
    token_list ids = {0}, labels = {0};
    target_list unused = {0};
    const chat_input input = conversation_input(chat);
    const bool ok = prompts ? chat_encode_prompt(self->chat, self->encoder, input, &ids, err)
                            : chat_encode(self->chat, self->encoder, input, &ids, &unused, err);
    RESERVE(&labels, ids.count + 1);
    while (labels.count < ids.count)
        PUSH(&labels, LABEL_IGNORED);
    if (ok)
        print_row(ids.items, prompts ? NULL : labels.items, ids.count);
    free(ids.items);
    free(labels.items);
    free(unused.items);
    return ok;
}

static bool answer_chat(const line_encoder *self, const json_t *record, error *err) {
    const parse_rules rules = {self->words, self->chat, .vocabulary = tokenizer_size(self->words)};
    const bool prompts = json_get_flag(record, "add_generation_prompt");
    record_fields found;
    if (!fields_detect(&rules.fields, record, &found, err))
        return false;
    if (found.form != FORM_TURNS && found.form != FORM_PAIR)
        return fail(err, ERR_INPUT, "the record is no chat; it has neither `messages` nor a prompt and its response");
    field_account account = {&rules.fields, .ignored = json_object()};
    account_use_group(&account, &found.body);
    account_use_group(&account, &found.response);
    conversation chat;
    const bool ok = conversation_read(record, &found, self->chat, &account, &chat, err) &&
                    (prompts || !conversation_has_target(&chat) ? answer_without_targets(self, &chat, prompts, err)
                                                                : answer_as_in_training(self, &rules, record, err));
    conversation_free(&chat);
    json_decref(account.ignored);
    account_free(&account);
    return ok;
}

static bool answer_value(const line_encoder *self, const char *text, size_t size, error *err) {
    json_error_t problem;
    json_t *value = json_records_load(text, size, &problem);
    if (self->row_length && value) {
        const bool is_answered = answer_classified(self, value, err);
        json_decref(value);
        return is_answered;
    }
    bool ok = (self->chat ? json_is_object(value) : json_is_string(value)) ||
              fail(err, ERR_INPUT, "expected a JSON %s%s%s", self->chat ? "object" : "string", value ? "" : ": ",
                   value ? "" : problem.text);
    ok = ok && (self->chat ? answer_chat(self, value, err) : answer_text(self->encoder, value, err));
    json_decref(value);
    return ok;
}

static bool answer_line(const line_encoder *self, const char *line, size_t size, int64_t number, error *err) {
    size_t start = number == 1 ? text_mark_bytes(line, size) : 0;
    if (parse_is_blank(line + start, size - start))
        return true;
    if (!answer_value(self, line + start, size - start, err))
        return wrap(err, "line %" PRId64, number);
    putchar('\n');
    return (fflush(stdout) == 0 && !ferror(stdout)) || fail_errno(err, ERR_SYSTEM, "writing standard output");
}

static bool answer_lines(const line_encoder *self, error *err) {
    char *line = NULL;
    size_t capacity = 0;
    ssize_t size;
    bool ok = true;
    for (int64_t number = 1; ok && (size = getline(&line, &capacity, stdin)) >= 0; number++)
        ok = answer_line(self, line, (size_t)size, number, err);
    ok = ok && (feof(stdin) || fail_errno(err, ERR_INPUT, "reading standard input"));
    free(line);
    return ok;
}

typedef struct {
    const char *typed;
    bool chats;
    size_t row_length;
} arguments;

static bool read_arguments(int argc, char **argv, arguments *out, error *err) {
    bool ok = true;
    for (int i = 1; ok && i < argc; i++) {
        const bool has_mode = out->chats || out->row_length;
        if (text_equal(argv[i], "--chat") && !has_mode) {
            out->chats = true;
        } else if (text_equal(argv[i], "--classify") && !has_mode) {
            const char *digits = ++i < argc ? argv[i] : "";
            out->row_length = digits[strspn(digits, "0123456789")] ? 0 : strtoull(digits, NULL, 10);
            if (!out->row_length)
                return fail(err, ERR_INPUT, "--classify takes the most tokens of a row, a whole number above 0");
        } else {
            ok = !out->typed && argv[i][0] != '-';
            out->typed = argv[i];
        }
    }
    return (ok && out->typed) ||
           fail(err, ERR_INPUT, "expected one argument, the tokenizer; see gradpipe tokenize --help");
}

static bool tokenize(int argc, char **argv, error *err) {
    arguments given = {0};
    tokenizer *opened;
    file_path source;
    if (!read_arguments(argc, argv, &given, err) || !model_locate_tokenizer(given.typed, &source, err) ||
        !tokenizer_open(source.text, &opened, err))
        return false;
    chat_template *chat = NULL;
    token_encoder *encoder = token_encoder_new(opened);
    bool ok = (!given.chats || chat_open(opened, &chat, err)) &&
              answer_lines(&(line_encoder){encoder, chat, opened, given.row_length}, err);
    token_encoder_free(encoder);
    chat_free(chat);
    tokenizer_free(opened);
    return ok;
}

int tokenize_main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        if (text_equal(argv[i], "--help") || text_equal(argv[i], "-h")) {
            fputs(usage, stdout);
            return 0;
        }
    }
    error err = {0};
    return tokenize(argc, argv, &err) ? 0 : error_print("gradpipe tokenize", &err);
}
