#include "reader.h"

#include <archive.h>
#include <zlib.h>

enum { READ_BYTES = 1 << 16, PIECE_BYTES = 256 << 10, PIECE_LIMIT_BYTES = 512 << 20, SHARD_HEADER_BYTES = 1024 };

static const struct {
    int32_t magic, version;
    shard_format format;
} shard_formats[] = {{20240520, 1, {2, 50256, false}} /* GPT-2 */, {20240801, 7, {4, 128000, true}} /* Llama 3 */};

static bool is_named_compressed(const char *path) {
    static const char *const endings[] = {".gz", ".zst", ".zstd", ".lz4", ".xz", ".bz2"};
    for (size_t i = 0; i < COUNT(endings); i++)
        if (text_ends(path, endings[i]))
            return true;
    return false;
}

/* Whether the name, without any ending for compression, has one of the endings in "a|b". */
static bool has_ending(const char *path, const char *endings) {
    file_path name = path_format("%.*s", is_named_compressed(path) ? (int)(strrchr(path, '.') - path) : PATH_MAX, path);
    text_list wanted = text_split(endings, '|');
    bool found = false;
    EACH (ending, &wanted)
        found |= text_ends(name.text, *ending);
    text_list_free(&wanted);
    return found;
}

file_kind file_kind_of_name(const char *path) {
    if (has_ending(path, ".jsonl|.ndjson|.json"))
        return FILE_JSON_LINES;
    if (has_ending(path, ".csv|.tsv|.parquet"))
        return FILE_TABLE;
    return has_ending(path, ".bin") ? FILE_SHARD : FILE_TEXT;
}

static bool archive_failed(const file_reader *reader, error *err) {
    const char *cause = archive_error_string(reader->archive);
    return fail(err, ERR_INPUT, "%s is truncated or damaged: %s", reader->path,
                cause ? cause : "it cannot be decompressed");
}

/* libarchive does not check gzip's CRC, and would pass a damaged file's text on. */
static bool read_gzip(file_reader *reader, char raw[READ_BYTES], size_t *size, error *err) {
    int got = gzread(reader->gzip, raw, READ_BYTES), status;
    const char *cause = gzerror(reader->gzip, &status);
    if (got < 0 || status != Z_OK) /* zlib puts "PATH: " before the cause */
        return fail(err, ERR_INPUT, "%s is truncated or damaged%s", reader->path,
                    text_starts(cause, reader->path) ? cause + strlen(reader->path) : "");
    *size = (size_t)got;
    reader->exhausted = got < READ_BYTES;
    return true;
}

/* Fills `raw` unless the file ends first. */
static bool read_raw(file_reader *reader, char raw[READ_BYTES], size_t *size, error *err) {
    if (reader->gzip)
        return read_gzip(reader, raw, size, err);
    for (*size = 0; *size < READ_BYTES && !reader->exhausted;) {
        la_ssize_t got = archive_read_data(reader->archive, raw + *size, READ_BYTES - *size);
        if (got < 0)
            return archive_failed(reader, err);
        *size += (size_t)got;
        reader->exhausted = got == 0;
    }
    return true;
}

static bool take_in(file_reader *reader, const char *raw, size_t size, error *err) {
    if (reader->next.kind != FILE_SHARD)
        return text_decode(&reader->decoder, raw, size, reader->exhausted, &reader->next.bytes, err) ||
               wrap(err, "%s", reader->path);
    buffer_append(&reader->next.bytes, raw, size);
    return true;
}

static bool read_shard_header(file_reader *reader, const char *raw, size_t size) {
    int32_t header[3] = {0};
    memcpy(header, raw, MIN(size, sizeof header));
    for (size_t i = 0; i < COUNT(shard_formats); i++) {
        if (header[0] == shard_formats[i].magic && header[1] == shard_formats[i].version) {
            reader->next.kind = FILE_SHARD;
            reader->next.shard = shard_formats[i].format;
            reader->shard_tokens = (uint32_t)header[2];
            return true;
        }
    }
    return false;
}

/* Other JSON would be refused line by line, or skipped, for a cause that misleads. */
static bool check_json_layout(const char *path, const char *text, error *err) {
    int line = 1;
    for (; *text == ' ' || *text == '\t' || *text == '\n'; text++)
        line += *text == '\n';
    if (*text == '[')
        return fail(
            err, ERR_INPUT,
            "%s:%d: the file is a JSON array, which is not supported; write one record a line, as `jq -c '.[]'` does",
            path, line);
    if (text_starts(text, "{\n"))
        return fail(err, ERR_INPUT, "%s:%d: the record spans several lines; write one record a line, as `jq -c .` does",
                    path, line);
    return true;
}

static bool read_head(file_reader *reader, error *err) {
    char raw[READ_BYTES];
    size_t size;
    if (!read_raw(reader, raw, &size, err))
        return false;
    if (read_shard_header(reader, raw, size))
        return size >= SHARD_HEADER_BYTES ? take_in(reader, raw + SHARD_HEADER_BYTES, size - SHARD_HEADER_BYTES, err)
                                          : fail(err, ERR_INPUT, "%s is truncated inside its header", reader->path);
    if (reader->next.kind == FILE_SHARD)
        return fail(err, ERR_INPUT, "%s is a binary file, but not an llm.c token shard: it lacks their header",
                    reader->path);
    if (!take_in(reader, raw, size, err))
        return false;
    const buffer *head = &reader->next.bytes;
    if (memchr(head->items, '\0', head->count))
        return fail(err, ERR_INPUT, "%s is a binary file, not text, JSON lines or an llm.c token shard", reader->path);
    return reader->next.kind != FILE_JSON_LINES || check_json_layout(reader->path, head->items, err);
}

bool reader_open(file_reader *reader, const char *path, const tokenizer *cutter, error *err) {
    *reader = (file_reader){path, cutter, archive_read_new(),
                            .next = {file_kind_of_name(path), .first_line = 1, .first = true}};
    if (reader->next.kind == FILE_TABLE)
        return fail(err, ERR_INPUT, "%s: tables are not supported; save the records as JSON lines", path);
    archive_read_support_filter_gzip(reader->archive);
    archive_read_support_filter_zstd(reader->archive);
    archive_read_support_filter_lz4(reader->archive);
    archive_read_support_filter_xz(reader->archive);
    archive_read_support_filter_bzip2(reader->archive);
    archive_read_support_format_raw(reader->archive);
    archive_read_support_format_empty(reader->archive);
    struct archive_entry *entry;
    int status = archive_read_open_filename(reader->archive, path, READ_BYTES);
    if (status == ARCHIVE_OK)
        status = archive_read_next_header(reader->archive, &entry);
    reader->exhausted = status == ARCHIVE_EOF;
    if (status != ARCHIVE_OK && !reader->exhausted)
        return archive_failed(reader, err);
    /* What is left of a download that broke off early would pass for a short text. */
    if (is_named_compressed(path) && archive_filter_code(reader->archive, 0) == ARCHIVE_FILTER_NONE)
        return fail(err, ERR_INPUT, "%s is truncated, or is not compressed as its name says", path);
    if (archive_filter_code(reader->archive, 0) == ARCHIVE_FILTER_GZIP && archive_filter_count(reader->archive) == 2) {
        reader->gzip = gzopen(path, "rbe");
        if (!reader->gzip)
            return fail_errno(err, ERR_INPUT, "%s", path);
        gzbuffer(reader->gzip, READ_BYTES);
    }
    return read_head(reader, err);
}

/* How much of what has been read can stand alone; 0 if nothing. */
static size_t find_cut(const file_reader *reader) {
    const buffer *bytes = &reader->next.bytes;
    if (reader->next.kind == FILE_SHARD)
        return bytes->count - bytes->count % (size_t)reader->next.shard.token_bytes;
    if (reader->next.kind == FILE_TEXT)
        return reader->tokenizer ? tokenizer_cut(reader->tokenizer, bytes->items, bytes->count) : bytes->count;
    const char *newline = memrchr(bytes->items, '\n', bytes->count);
    return newline ? (size_t)(newline + 1 - bytes->items) : 0;
}

static int64_t lines_in(const file_piece *piece) {
    if (piece->kind == FILE_SHARD)
        return (int64_t)piece->bytes.count / piece->shard.token_bytes;
    int64_t lines = 0;
    const char *end = piece->bytes.items + piece->bytes.count;
    for (const char *at = piece->bytes.items; (at = memchr(at, '\n', (size_t)(end - at))); at++)
        lines++;
    return lines;
}

static bool check_shard_length(const file_reader *reader, const file_piece *last, error *err) {
    int64_t tokens = last->first_line - 1 + lines_in(last);
    if (tokens == reader->shard_tokens && (int64_t)last->bytes.count % last->shard.token_bytes == 0)
        return true;
    return fail(err, ERR_INPUT, "%s is %s: its header counts %s tokens, and it holds %s", reader->path,
                tokens < reader->shard_tokens ? "truncated" : "too long", figure_count(reader->shard_tokens).text,
                figure_count(tokens).text);
}

static bool read_until(file_reader *reader, size_t wanted, error *err) {
    char raw[READ_BYTES];
    size_t size;
    while (!reader->exhausted && reader->next.bytes.count < wanted)
        if (!read_raw(reader, raw, &size, err) || !take_in(reader, raw, size, err))
            return false;
    return true;
}

bool reader_next(file_reader *reader, file_piece *out, error *err) {
    file_piece *next = &reader->next;
    size_t cut = 0;
    for (size_t wanted = PIECE_BYTES; !cut; wanted *= 2) { /* doubling keeps the search linear */
        if (wanted > PIECE_LIMIT_BYTES)
            return fail(err, ERR_INPUT,
                        "%s:%" PRId64 ": a record, or text with no place to cut it, runs on for over %s", reader->path,
                        next->first_line, figure_bytes(PIECE_LIMIT_BYTES).text);
        if (!read_until(reader, wanted, err))
            return false;
        if (reader->exhausted)
            break;
        cut = find_cut(reader);
    }
    next->last = reader->exhausted;
    if (next->last && next->kind == FILE_SHARD && !check_shard_length(reader, next, err))
        return false;
    *out = *next;
    next->bytes = (buffer){0};
    if (!out->last) {
        buffer_append(&next->bytes, out->bytes.items + cut, out->bytes.count - cut);
        out->bytes.count = cut;
        next->first_line += lines_in(out);
        next->first = false;
    }
    return true;
}

int64_t reader_position(const file_reader *reader) {
    return reader->gzip ? gzoffset(reader->gzip) : archive_filter_bytes(reader->archive, -1);
}

void reader_close(file_reader *reader) {
    if (reader->gzip)
        gzclose(reader->gzip);
    archive_read_free(reader->archive);
    text_decoder_free(&reader->decoder);
    free(reader->next.bytes.items);
}
