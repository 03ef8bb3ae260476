#include "reader.h"

#include "base/words.h"
#include "file_content.h"
#include "stages/loader/file_formats/file_format.h"
#include "stages/loader/records/key_spelling.h"

enum { PIECE_LIMIT_BYTES = 512 << 20 };

#define FORMAT_ADDRESS(name) &name##_file_format,
static const file_format *const formats[] = {FILE_FORMATS(FORMAT_ADDRESS)};

/* Whether the name, without any ending for compression, has one of the endings in "a|b". */
static bool has_ending(const char *path, const char *endings) {
    file_path name =
        path_format("%.*s", stream_is_named_compressed(path) ? (int)(strrchr(path, '.') - path) : PATH_MAX, path);
    return text_ends_in_word(name.text, endings);
}

static const file_format *format_of_name(const char *path) {
    for (size_t i = 0; i < COUNT(formats); i++)
        if (formats[i]->endings && has_ending(path, formats[i]->endings))
            return formats[i];
    return &text_file_format;
}

const char *reader_format_name(const char *path) {
    return format_of_name(path)->name;
}

bool reader_is_named_as_text(const char *path) {
    return format_of_name(path) == &text_file_format;
}

int64_t reader_count_lines(const char *text, size_t size) {
    int64_t lines = 0;
    for (const char *at = text, *end = text + size; (at = memchr(at, '\n', (size_t)(end - at))); at++)
        lines++;
    return lines;
}

static bool take_in(file_reader *reader, const char *raw, size_t size, error *err) {
    if (!reader->next.format->is_binary)
        return text_decode(&reader->decoder, raw, size, reader->stream.exhausted, &reader->next.bytes, err) ||
               wrap(err, "%s:%" PRId64, reader->path,
                    reader->next.first_line + reader_count_lines(reader->next.bytes.items, reader->next.bytes.count));
    buffer_append(&reader->next.bytes, raw, size);
    return true;
}

static bool refuse_binary(const file_reader *reader, const char *raw, size_t size, int64_t line, error *err) {
    const char *path = reader->path;
    if (size >= 4 && ((raw[0] && !raw[1] && raw[2] && !raw[3]) || (!raw[0] && raw[1] && !raw[2] && raw[3])))
        return fail(err, ERR_INPUT,
                    "%s is a binary file, or UTF-16 without a byte-order mark; save it as UTF-8, or set %s=%s", path,
                    key_spelling(reader->fields, "encoding").text, raw[0] ? "UTF-16LE" : "UTF-16BE");
    return fail(err, ERR_INPUT,
                "%s is a binary file, not text, JSON, CSV, Parquet or an llm.c token shard: line %" PRId64
                " has a NUL byte",
                path, line);
}

static bool read_until(file_reader *reader, size_t wanted, error *err) {
    char raw[STREAM_READ_BYTES];
    size_t size;
    while (!reader->stream.exhausted && reader->next.bytes.count < wanted)
        if (!stream_read(&reader->stream, raw, &size, err) || !take_in(reader, raw, size, err))
            return false;
    return true;
}

static const file_format *format_of_bytes(const char *raw, size_t size) {
    for (size_t i = 0; i < COUNT(formats); i++)
        if (formats[i]->claims_bytes && formats[i]->claims_bytes(raw, size))
            return formats[i];
    return &text_file_format;
}

static const file_format *format_of_text(const file_reader *reader) {
    for (size_t i = 0; i < COUNT(formats); i++)
        if (formats[i]->claims_text && formats[i]->claims_text(reader))
            return formats[i];
    return &text_file_format;
}

/* Reads the file's start, and settles its format: by its first bytes, or else its name, or else its text. */
static bool read_head(file_reader *reader, error *err) {
    char raw[STREAM_READ_BYTES];
    size_t size;
    file_piece *next = &reader->next;
    const char *read_as = reader->files->read_as;
    if (!stream_read(&reader->stream, raw, &size, err))
        return false;
    const file_format *claimed = format_of_bytes(raw, size);
    const bool is_claimed = claimed != &text_file_format;
    next->format = is_claimed ? claimed : format_of_name(read_as ? read_as : reader->path);
    if ((!is_claimed && !content_check_format(reader->path, raw, size, err)) || !take_in(reader, raw, size, err))
        return false;
    const buffer *head = &next->bytes;
    if (!next->format->is_binary && memchr(head->items, '\0', head->count))
        return refuse_binary(reader, raw, size, 1 + reader_count_lines(head->items, strlen(head->items)), err);
    if (next->format == &text_file_format && !read_as)
        next->format = format_of_text(reader);
    return true;
}

bool reader_open(file_reader *reader, const char *path, const tokenizer *cutter, const field_rules *fields,
                 const file_rules *files, error *err) {
    *reader = (file_reader){path,
                            cutter,
                            fields,
                            files,
                            .decoder = {.encoding = files->encoding},
                            .next = {.first_line = 1, .first = true}};
    return stream_open(&reader->stream, path, err) && read_head(reader, err) &&
           (!reader->next.format->open || reader->next.format->open(reader, err));
}

static int64_t lines_in(const file_piece *piece) {
    return piece->token_bytes ? (int64_t)piece->bytes.count / piece->token_bytes
                              : reader_count_lines(piece->bytes.items, piece->bytes.count);
}

bool reader_next(file_reader *reader, file_piece *out, error *err) {
    file_piece *next = &reader->next;
    const file_format *format = next->format;
    if (format->read)
        return format->read(reader, out, err);
    size_t cut = 0;
    for (size_t wanted = PIECE_BYTES; !cut && !next->last; wanted *= 2) { /* doubling keeps the search linear */
        if (wanted > PIECE_LIMIT_BYTES)
            return fail(err, ERR_INPUT,
                        "%s:%" PRId64 ": a record, or text with no place to cut it, runs on for over %s", reader->path,
                        next->first_line, figure_bytes(PIECE_LIMIT_BYTES).text);
        if (!read_until(reader, wanted, err))
            return false;
        cut = format->cut(reader);
        next->last = reader->stream.exhausted;
    }
    if (next->last && format->finish && !format->finish(reader, err))
        return false;
    if (next->last && cut < next->bytes.count)
        return fail(err, ERR_INPUT, "%s:%" PRId64 ": the file ends in the middle of a record", reader->path,
                    next->first_line + reader_count_lines(next->bytes.items, cut));
    *out = *next;
    *next = (file_piece){out->format, out->layout, .token_bytes = out->token_bytes};
    buffer_append(&next->bytes, out->bytes.items + cut, out->bytes.count - cut);
    out->weight_bytes = out->bytes.count = cut;
    next->first_line = out->first_line + lines_in(out);
    return true;
}

int64_t reader_position(const file_reader *reader) {
    return reader->next.format->read ? 0 : stream_position(&reader->stream);
}

void reader_close(file_reader *reader) {
    stream_close(&reader->stream);
    if (reader->state)
        (reader->next.format->close ? reader->next.format->close : free)(reader->state);
    text_decoder_free(&reader->decoder);
    file_piece_free(&reader->next);
}

void file_piece_free(file_piece *piece) {
    EACH (record, &piece->records) {
        json_decref(record->value);
        json_decref(record->cells);
        free(record->fault);
    }
    free(piece->records.items);
    free(piece->bytes.items);
}
