/* Reads one data file as a stream, and cuts it into pieces that can be turned into tokens apart from each other. */
#pragma once

#include "base/decoder.h"
#include "json_stream.h"
#include "parquet.h"
#include "stream.h"
#include "table.h"
#include "text/tokenizer/tokenizer.h"

typedef enum { FILE_TEXT, FILE_JSON_LINES, FILE_SHARD, FILE_CSV, FILE_TSV, FILE_PARQUET, FILE_JSON_STREAM } file_kind;

/* An llm.c token shard: after a header, ids of two or four bytes. */
typedef struct {
    int64_t token_bytes;
    int32_t delimiter;    /* between documents */
    bool delimiter_opens; /* it is a document's first token rather than its last */
} shard_format;

/* A record that the reader had to find, since a line is not one. It has a `span`, a `value` or a `fault`. */
typedef struct {
    int64_t line;   /* where it starts; for Parquet, the number of the row */
    int64_t number; /* in JSON, where many may share a line; else 0 */
    json_span span; /* of JSON text among the piece's bytes */
    json_t *value;
    char *fault;
    bool is_misencoded; /* the fault is a byte that is no UTF-8 */
} file_record;

typedef struct {
    file_kind kind;
    shard_format shard;
    buffer bytes;                /* clean text, whole records, or whole ids */
    VECTOR(file_record) records; /* of a JSON stream, a table or Parquet */
    size_t weight_bytes;         /* a measure of the work and the memory that it takes */
    int64_t first_line;          /* for a shard, the number of the first token */
    bool first, last;            /* of its file */
} file_piece;

void file_piece_free(file_piece *piece);

typedef struct {
    const char *path;
    const tokenizer *tokenizer; /* chooses where text is cut */
    const field_rules *fields;
    const file_rules *files;
    byte_stream stream;
    text_decoder decoder;
    file_piece next; /* what is read but not yet handed out */
    int64_t shard_tokens;
    json_stream values;
    table table;
    parquet_reader *parquet;
} file_reader;

/* The kind that a name implies; its first bytes may still show a file to be of another. */
file_kind file_kind_of_name(const char *path);

/* `fields` tell a table's header from the rows above it. Close the reader even if this fails. */
bool reader_open(file_reader *reader, const char *path, const tokenizer *cutter, const field_rules *fields,
                 const file_rules *files, error *err);
/* The caller owns the piece. Call it until a piece is the last. */
bool reader_next(file_reader *reader, file_piece *out, error *err);
/* How far into the file on disk it has read; 0 if that is not known. */
int64_t reader_position(const file_reader *reader);
void reader_close(file_reader *reader);
