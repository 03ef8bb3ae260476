#include "reader.h"

#include "base/words.h"
#include "file_content.h"
#include "json_records.h"

enum { PIECE_BYTES = 256 << 10, PIECE_LIMIT_BYTES = 512 << 20, SHARD_HEADER_BYTES = 1024 };

static const struct {
    int32_t magic, version;
    shard_format format;
} shard_formats[] = {{20240520, 1, {2, 50256, false}} /* GPT-2 */, {20240801, 7, {4, 128000, true}} /* Llama 3 */};

/* Whether the name, without any ending for compression, has one of the endings in "a|b". */
static bool has_ending(const char *path, const char *endings) {
    file_path name =
        path_format("%.*s", stream_is_named_compressed(path) ? (int)(strrchr(path, '.') - path) : PATH_MAX, path);
    return text_ends_in_word(name.text, endings);
}

file_kind file_kind_of_name(const char *path) {
    static const char *const endings[] = {[FILE_JSON_LINES] = ".jsonl|.ndjson|.json",
                                          [FILE_SHARD] = ".bin",
                                          [FILE_CSV] = ".csv",
                                          [FILE_TSV] = ".tsv",
                                          [FILE_PARQUET] = ".parquet|.pq"};
    for (file_kind kind = 0; kind < COUNT(endings); kind++)
        if (endings[kind] && has_ending(path, endings[kind]))
            return kind;
    return FILE_TEXT;
}

static bool is_table(file_kind kind) {
    return kind == FILE_CSV || kind == FILE_TSV;
}

static int64_t count_lines(const char *text, size_t size) {
    int64_t lines = 0;
    for (const char *at = text, *end = text + size; (at = memchr(at, '\n', (size_t)(end - at))); at++)
        lines++;
    return lines;
}

static bool take_in(file_reader *reader, const char *raw, size_t size, error *err) {
    if (reader->next.kind != FILE_SHARD)
        return text_decode(&reader->decoder, raw, size, reader->stream.exhausted, &reader->next.bytes, err) ||
               wrap(err, "%s:%" PRId64, reader->path,
                    reader->next.first_line + count_lines(reader->next.bytes.items, reader->next.bytes.count));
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

static bool refuse_binary(const char *path, const char *raw, size_t size, int64_t line, error *err) {
    if (size >= 4 && memcmp(raw, "PAR1", 4) == 0)
        return fail(err, ERR_INPUT, "%s is a Parquet file that was compressed again; decompress it", path);
    if (size >= 4 && ((raw[0] && !raw[1] && raw[2] && !raw[3]) || (!raw[0] && raw[1] && !raw[2] && raw[3])))
        return fail(
            err, ERR_INPUT,
            "%s is a binary file, or UTF-16 without a byte-order mark; save it as UTF-8, or set loader.encoding=%s",
            path, raw[0] ? "UTF-16LE" : "UTF-16BE");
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

static table_source table_source_of(const file_reader *reader) {
    return (table_source){reader->path, reader->fields, reader->files, &reader->next.bytes};
}

/* Records that were learned as raw text would teach their braces and commas. */
static file_kind kind_of_text(const file_reader *reader) {
    const table_source as_table = table_source_of(reader);
    return content_is_json(reader->fields, &reader->next.bytes) ? FILE_JSON_LINES
           : table_layout_is_plain_to_see(&as_table)            ? FILE_CSV
                                                                : FILE_TEXT;
}

static bool read_head(file_reader *reader, error *err) {
    char raw[STREAM_READ_BYTES];
    size_t size;
    if (!stream_read(&reader->stream, raw, &size, err))
        return false;
    if (read_shard_header(reader, raw, size))
        return size >= SHARD_HEADER_BYTES ? take_in(reader, raw + SHARD_HEADER_BYTES, size - SHARD_HEADER_BYTES, err)
                                          : fail(err, ERR_INPUT, "%s is truncated inside its header", reader->path);
    if (!content_check_format(reader->path, raw, size, err))
        return false;
    if (!reader->stream.is_compressed &&
        (reader->next.kind == FILE_PARQUET || (size > 4 && memcmp(raw, "PAR1", 4) == 0 && memchr(raw, 0, size))))
        return parquet_open(reader->path, &reader->parquet, err);
    if (reader->next.kind == FILE_SHARD)
        return fail(err, ERR_INPUT, "%s is a binary file, but not an llm.c token shard: it lacks their header",
                    reader->path);
    if (!take_in(reader, raw, size, err))
        return false;
    const buffer *head = &reader->next.bytes;
    if (memchr(head->items, '\0', head->count))
        return refuse_binary(reader->path, raw, size, 1 + count_lines(head->items, strlen(head->items)), err);
    if (reader->next.kind == FILE_TEXT)
        reader->next.kind = kind_of_text(reader);
    if (reader->next.kind == FILE_JSON_LINES && json_stream_is_needed(head->items))
        reader->next.kind = FILE_JSON_STREAM;
    return true;
}

bool reader_open(file_reader *reader, const char *path, const tokenizer *cutter, const field_rules *fields,
                 const file_rules *files, error *err) {
    const file_kind named = file_kind_of_name(path);
    *reader = (file_reader){path,
                            cutter,
                            fields,
                            files,
                            .decoder = {.encoding = files->encoding},
                            .next = {named, .first_line = 1, .first = true}};
    if (!stream_open(&reader->stream, path, err) || !read_head(reader, err))
        return false;
    if (reader->parquet)
        return true;
    if (named == FILE_PARQUET)
        return fail(err, ERR_INPUT, "%s is not a Parquet file", path);
    const table_source source = table_source_of(reader);
    return !is_table(reader->next.kind) || table_open(&reader->table, &source, named == FILE_TSV ? '\t' : ',', err);
}

static int64_t lines_in(const file_piece *piece) {
    return piece->kind == FILE_SHARD ? (int64_t)piece->bytes.count / piece->shard.token_bytes
                                     : count_lines(piece->bytes.items, piece->bytes.count);
}

/* This and take_rows add the whole records among what has been read to the next piece, and return where they end. */
static size_t take_values(file_reader *reader) {
    file_piece *next = &reader->next;
    const char *text = next->bytes.items;
    int64_t line = next->first_line;
    json_span span;
    size_t at = 0;
    for (; json_stream_next(&reader->values, text + at, next->bytes.count - at, reader->stream.exhausted, &span);
         at += span.end) {
        PUSH(&next->records, (file_record){line + count_lines(text + at, span.start), .number = reader->values.count,
                                           .span = {at + span.start, at + span.end}});
        line += count_lines(text + at, span.end);
    }
    return at + span.start;
}

static size_t take_rows(file_reader *reader) {
    file_piece *next = &reader->next;
    const char *text = next->bytes.items;
    size_t at = 0, used;
    for (int64_t line = next->first_line; at < next->bytes.count; line += count_lines(text + at, used), at += used) {
        file_record record = {.line = line};
        used = table_next(&reader->table, text + at, next->bytes.count - at, reader->stream.exhausted, &record.value,
                          &record.fault);
        if (!used)
            break;
        record.is_misencoded = record.fault && text_valid_utf8(text + at, used) < used;
        if (record.value || record.fault)
            PUSH(&next->records, record);
    }
    return at;
}

/* How much of what has been read can stand alone; 0 if nothing. */
static size_t find_cut(file_reader *reader) {
    const buffer *bytes = &reader->next.bytes;
    if (reader->next.kind == FILE_JSON_STREAM)
        return take_values(reader);
    if (is_table(reader->next.kind))
        return take_rows(reader);
    if (reader->stream.exhausted)
        return bytes->count;
    if (reader->next.kind == FILE_SHARD)
        return bytes->count - bytes->count % (size_t)reader->next.shard.token_bytes;
    if (reader->next.kind == FILE_TEXT)
        return reader->tokenizer ? tokenizer_cut(reader->tokenizer, bytes->items, bytes->count) : bytes->count;
    const char *newline = memrchr(bytes->items, '\n', bytes->count);
    return newline ? (size_t)(newline + 1 - bytes->items) : 0;
}

static bool check_shard_length(const file_reader *reader, const file_piece *last, error *err) {
    int64_t tokens = last->first_line - 1 + lines_in(last);
    if (tokens == reader->shard_tokens && (int64_t)last->bytes.count % last->shard.token_bytes == 0)
        return true;
    return fail(err, ERR_INPUT, "%s is %s: its header counts %s tokens, and it holds %s", reader->path,
                tokens < reader->shard_tokens ? "truncated" : "too long", figure_count(reader->shard_tokens).text,
                figure_count(tokens).text);
}

static bool next_of_parquet(file_reader *reader, file_piece *out, error *err) {
    *out = (file_piece){.kind = FILE_PARQUET};
    while (!out->last && out->weight_bytes < PIECE_BYTES) {
        json_t *row;
        if (!parquet_next(reader->parquet, &row, &out->weight_bytes, err)) {
            file_piece_free(out);
            return false;
        }
        if (row)
            PUSH(&out->records, (file_record){reader->next.first_line++, .value = row});
        out->last = !row;
    }
    return true;
}

/* The error comes after the records before it, which may hold its cause. */
static void check_array_end(file_reader *reader) {
    file_piece *last = &reader->next;
    if (reader->values.in_array)
        PUSH(&last->records, (file_record){last->first_line + lines_in(last),
                                           .fault = text_copy("the file is cut short: its array has no closing ]")});
}

/* The span of the file's JSON, if that is a single value. */
static bool find_only_value(const file_piece *whole, json_span *span) {
    if (whole->kind == FILE_JSON_STREAM && whole->records.count == 1)
        *span = whole->records.items[0].span;
    if (whole->kind != FILE_JSON_LINES)
        return whole->kind == FILE_JSON_STREAM && whole->records.count == 1;
    const char *text = whole->bytes.items;
    span->start = strspn(text, " \t\r\n");
    span->end = span->start + strcspn(text + span->start, "\n");
    return span->end + strspn(text + span->end, " \t\r\n") == whole->bytes.count;
}

static void unwrap_records(file_reader *reader) {
    file_piece *whole = &reader->next;
    json_span span;
    if (!find_only_value(whole, &span))
        return;
    json_error_t problem;
    json_t *value = json_records_load(whole->bytes.items + span.start, span.end - span.start, &problem), *record;
    json_t *records = json_records_unwrap(reader->fields, value);
    const int64_t line = 1 + count_lines(whole->bytes.items, span.start);
    size_t index;
    if (records) {
        whole->kind = FILE_JSON_STREAM;
        whole->records.count = 0;
    }
    json_array_foreach (records, index, record)
        PUSH(&whole->records, (file_record){line, (int64_t)index + 1, .value = json_incref(record)});
    json_decref(records);
    json_decref(value);
}

bool reader_next(file_reader *reader, file_piece *out, error *err) {
    if (reader->parquet)
        return next_of_parquet(reader, out, err);
    file_piece *next = &reader->next;
    size_t cut = 0;
    for (size_t wanted = PIECE_BYTES; !cut && !next->last; wanted *= 2) { /* doubling keeps the search linear */
        if (wanted > PIECE_LIMIT_BYTES)
            return fail(err, ERR_INPUT,
                        "%s:%" PRId64 ": a record, or text with no place to cut it, runs on for over %s", reader->path,
                        next->first_line, figure_bytes(PIECE_LIMIT_BYTES).text);
        if (!read_until(reader, wanted, err))
            return false;
        cut = find_cut(reader);
        next->last = reader->stream.exhausted;
    }
    if (next->last && next->kind == FILE_SHARD && !check_shard_length(reader, next, err))
        return false;
    if (next->last)
        check_array_end(reader);
    if (next->first && next->last)
        unwrap_records(reader);
    *out = *next;
    *next = (file_piece){out->kind, .shard = out->shard};
    buffer_append(&next->bytes, out->bytes.items + cut, out->bytes.count - cut);
    out->weight_bytes = out->bytes.count = cut;
    next->first_line = out->first_line + lines_in(out);
    return true;
}

int64_t reader_position(const file_reader *reader) {
    return reader->parquet ? 0 : stream_position(&reader->stream);
}

void reader_close(file_reader *reader) {
    stream_close(&reader->stream);
    parquet_close(reader->parquet);
    table_close(&reader->table);
    text_decoder_free(&reader->decoder);
    file_piece_free(&reader->next);
}

void file_piece_free(file_piece *piece) {
    EACH (record, &piece->records) {
        json_decref(record->value);
        free(record->fault);
    }
    free(piece->records.items);
    free(piece->bytes.items);
}
