#include "tokenize.h"

#include <stdio.h>

#include "formats/model_folder.h"
#include "text/tokenizer.h"

static const char usage[] = "Usage: gradpipe tokenize TOKENIZER\n"
                            "\n"
                            "Reads one JSON string from each line of standard input and prints its token ids as a\n"
                            "JSON array. No special tokens are added. TOKENIZER is a tokenizer.json, a folder that\n"
                            "holds one, a hub id, or `bytes`.\n"
                            "\n"
                            "  echo '\"Hello, world\"' | gradpipe tokenize bytes\n";

static bool print_ids(const token_list *ids, error *err) {
    putchar('[');
    for (size_t i = 0; i < ids->count; i++)
        printf("%s%" PRId32, i ? "," : "", ids->items[i]);
    puts("]");
    return (fflush(stdout) == 0 && !ferror(stdout)) || fail_errno(err, ERR_SYSTEM, "writing standard output");
}

static bool answer_line(token_encoder *encoder, const char *line, size_t size, int64_t number, error *err) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    size_t start = number == 1 && text_starts(line, byte_order_mark) ? strlen(byte_order_mark) : 0;
    if (start + strspn(line + start, " \t\r\n") == size)
        return true;
    json_error_t problem;
    json_t *text = json_loadb(line + start, size - start, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);
    if (!json_is_string(text)) {
        error_set(err, ERR_INPUT, "line %" PRId64 ": expected a JSON string%s%s", number, text ? "" : ": ",
                  text ? "" : problem.text);
        json_decref(text);
        return false;
    }
    token_list ids = {0};
    token_encode(encoder, json_string_value(text), json_string_length(text), false, &ids);
    bool ok = print_ids(&ids, err);
    free(ids.items);
    json_decref(text);
    return ok;
}

static bool answer_lines(token_encoder *encoder, error *err) {
    char *line = NULL;
    size_t capacity = 0;
    ssize_t size;
    bool ok = true;
    for (int64_t number = 1; ok && (size = getline(&line, &capacity, stdin)) >= 0; number++)
        ok = answer_line(encoder, line, (size_t)size, number, err);
    ok = ok && (feof(stdin) || fail_errno(err, ERR_INPUT, "reading standard input"));
    free(line);
    return ok;
}

static bool tokenize(int argc, char **argv, error *err) {
    if (argc != 2 || argv[1][0] == '-')
        return fail(err, ERR_INPUT, "expected one argument, the tokenizer; see gradpipe tokenize --help");
    tokenizer *opened;
    file_path source;
    if (!model_locate_tokenizer(argv[1], &source, err) || !tokenizer_open(source.text, &opened, err))
        return false;
    token_encoder *encoder = token_encoder_new(opened);
    bool ok = answer_lines(encoder, err);
    token_encoder_free(encoder);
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
