/* Plain text: a file is one document, which is cut into pieces where that changes no token. */
#include "file_format.h"

#include "stages/loader/records/key_spelling.h"

static size_t cut_text(file_reader *reader) {
    const buffer *bytes = &reader->next.bytes;
    return reader->tokenizer && !reader->stream.exhausted ? tokenizer_cut(reader->tokenizer, bytes->items, bytes->count)
                                                          : bytes->count;
}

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

static bool add_text(parser *p, const file_piece *piece, error *err) {
    const char *text = piece->bytes.items;
    size_t size = piece->bytes.count, valid = text_valid_utf8(text, size);
    if (valid < size && p->rules->tokenizer) { /* without one, a piece may end inside a character */
        for (size_t i = 0; i < valid; i++)
            p->line += text[i] == '\n';
        parse_note_misencoding(p);
        return fail(err, ERR_INPUT, "the byte 0x%02x is not valid UTF-8; " ENCODING_ADVICE, (unsigned char)text[valid],
                    key_spelling(&p->rules->fields, "encoding").text);
    }
    if ((piece->first && piece->last && !size) || record_add_text(p, text, size, piece->first, piece->last, err))
        return true;
    find_failing_line(p, text, size);
    return false;
}

static bool parse_text(parser *p, const file_piece *piece, error *err) {
    const bool is_whole = piece->first && piece->last; /* a text that came in pieces cannot be taken back */
    return add_text(p, piece, err) || (is_whole && parse_skip_record(p, &(parsed_piece){0}, err));
}

const file_format text_file_format = {"text", .cut = cut_text, .parse = parse_text};
