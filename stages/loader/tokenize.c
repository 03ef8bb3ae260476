#include "tokenize.h"

#include <stdio.h>

#include "formats/model_folder.h"
#include "parse.h"
#include "text/chat.h"
#include "wire/batch.h"

static const char usage[] = "Usage: gradpipe tokenize TOKENIZER [--chat]\n"
                            "\n"
                            "Reads one JSON string from each line of standard input and prints its token ids as a\n"
                            "JSON array. No special tokens are added. TOKENIZER is a tokenizer.json, a folder that\n"
                            "holds one, a hub id, or `bytes`.\n"
                            "\n"
                            "  echo '\"Hello, world\"' | gradpipe tokenize bytes\n"
                            "\n"
                            "With --chat each line is an object with `messages` and perhaps `tools`. It goes through\n"
                            "the chat template and is printed as `input_ids` and `labels`, which are -100 where an\n"
                            "id is no target. With \"add_generation_prompt\": true there are no labels.\n";

typedef struct {
    token_encoder *encoder;
    const chat_template *chat; /* NULL for plain text */
} line_encoder;

/* With `targets`, as labels. */
static void print_ids(const token_list *ids, const target_list *targets) {
    putchar('[');
    for (size_t i = 0; i < ids->count; i++)
        printf("%s%" PRId32, i ? "," : "", !targets || targets->items[i] ? ids->items[i] : LABEL_IGNORED);
    putchar(']');
}

static bool answer_text(token_encoder *encoder, const json_t *text, error *err) {
    token_list ids = {0};
    bool ok = token_encode(encoder, json_string_value(text), json_string_length(text), false, &ids);
    if (ok)
        print_ids(&ids, NULL);
    free(ids.items);
    return ok || token_encoder_refuse(encoder, err);
}

static bool answer_chat(const line_encoder *self, const json_t *record, error *err) {
    const json_t *messages = json_object_get(record, "messages"), *tools = json_object_get(record, "tools");
    bool prompts = json_get_flag(record, "add_generation_prompt");
    token_list ids = {0};
    target_list targets = {0};
    bool ok =
        prompts ? chat_encode_prompt(self->chat, self->encoder, messages, tools, CHAT_TRAINING_UNIX_SECONDS, &ids, err)
                : chat_encode(self->chat, self->encoder, messages, tools, &ids, &targets, err);
    if (ok) {
        fputs("{\"input_ids\":", stdout);
        print_ids(&ids, NULL);
        if (!prompts) {
            fputs(",\"labels\":", stdout);
            print_ids(&ids, &targets);
        }
        putchar('}');
    }
    free(ids.items);
    free(targets.items);
    return ok;
}

static bool answer_value(const line_encoder *self, const char *text, size_t size, error *err) {
    json_error_t problem;
    json_t *value = json_loadb(text, size, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);
    bool ok = (self->chat ? json_is_object(value) : json_is_string(value)) ||
              fail(err, ERR_INPUT, "expected a JSON %s%s%s", self->chat ? "object" : "string", value ? "" : ": ",
                   value ? "" : problem.text);
    ok = ok && (self->chat ? answer_chat(self, value, err) : answer_text(self->encoder, value, err));
    json_decref(value);
    return ok;
}

static bool answer_line(const line_encoder *self, const char *line, size_t size, int64_t number, error *err) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    size_t start = number == 1 && text_starts(line, byte_order_mark) ? strlen(byte_order_mark) : 0;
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

static bool tokenize(int argc, char **argv, error *err) {
    bool chat_is_first = argc == 3 && text_equal(argv[1], "--chat");
    bool chats = chat_is_first || (argc == 3 && text_equal(argv[2], "--chat"));
    if (argc != 2 + chats || argv[1 + chat_is_first][0] == '-')
        return fail(err, ERR_INPUT, "expected one argument, the tokenizer; see gradpipe tokenize --help");
    tokenizer *opened;
    file_path source;
    if (!model_locate_tokenizer(argv[1 + chat_is_first], &source, err) || !tokenizer_open(source.text, &opened, err))
        return false;
    chat_template *chat = NULL;
    token_encoder *encoder = token_encoder_new(opened);
    bool ok = (!chats || chat_open(opened, &chat, err)) && answer_lines(&(line_encoder){encoder, chat}, err);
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
