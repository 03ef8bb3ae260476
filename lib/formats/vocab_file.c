#include "formats/vocab_file.h"

#include "formats/model_file.h"

/* A line takes about a hundred bytes of memory. The largest published file has 5 MiB and half a million lines. */
enum { MOST_BYTES = 64 << 20, MOST_LINES = 1 << 22 };

file_path vocab_file_or_tokenizer(const char *folder) {
    const file_path whole = path_join(folder, "tokenizer.json"), plain = path_join(folder, VOCAB_FILE);
    return !path_is_taken(whole.text) && path_exists(plain.text) ? plain : whole;
}

bool vocab_file_is(const char *path) {
    return text_equal(path_name(path), VOCAB_FILE);
}

/* The size of the character of Unicode's white space that ends the line, or 0. */
static size_t last_space_size(const char *line, size_t size) {
    static const char *const spaces[] = {
        "\t",     "\v",     "\f",     "\r",     " ",      "\xc2\x85", "\u00a0", "\u1680",
        "\u2000", "\u2001", "\u2002", "\u2003", "\u2004", "\u2005",   "\u2006", "\u2007",
        "\u2008", "\u2009", "\u200a", "\u2028", "\u2029", "\u202f",   "\u205f", "\u3000",
    };
    for (size_t i = 0; i < COUNT(spaces); i++) {
        const size_t width = strlen(spaces[i]);
        if (width <= size && memcmp(line + size - width, spaces[i], width) == 0)
            return width;
    }
    return 0;
}

/* As in `tokenizers`, a token loses the white space at its end, and a repeated one has the id of its last line. */
static bool read_lines(const char *path, const buffer *text, json_t *vocab, error *err) {
    json_int_t id = 0;
    for (size_t start = 0, end; start < text->count; start = end + 1, id++) {
        const char *line = text->items + start, *newline = memchr(line, '\n', text->count - start);
        end = newline ? (size_t)(newline - text->items) : text->count;
        size_t size = end - start;
        for (size_t space; (space = last_space_size(line, size));)
            size -= space;
        if (id == MOST_LINES)
            return fail(err, ERR_INPUT, "%s has more than %d lines", path, MOST_LINES);
        if (memchr(line, '\0', size) || json_object_setn_new(vocab, line, size, json_integer(id)))
            return fail(err, ERR_INPUT, "%s:%lld: a token must be UTF-8, without a NUL", path, id + 1);
    }
    return true;
}

bool vocab_file_read(const char *path, json_t **out, error *err) {
    buffer text = {0};
    json_t *vocab = json_object();
    const bool ok = model_file_check(path_folder(path).text, path_name(path), err) &&
                    file_check_size(path, MOST_BYTES, err) && file_read(path, &text, err) &&
                    read_lines(path, &text, vocab, err);
    *out = ok ? json_build("{ss s{ss ss ss si sO}}", "version", "1.0", "model", "type", "WordPiece", "unk_token",
                           "[UNK]", "continuing_subword_prefix", "##", "max_input_chars_per_word", 100, "vocab", vocab)
              : NULL;
    json_decref(vocab);
    free(text.items);
    return ok;
}
