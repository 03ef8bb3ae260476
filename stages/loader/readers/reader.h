/* Reads one data file as a stream, and cuts it into pieces that can be turned into tokens apart from each other. */
#pragma once

#include "base/decoder.h"
#include "file_rules.h"
#include "json_stream.h"
#include "stages/loader/records/fields.h"
#include "stream.h"
#include "text/tokenizer/tokenizer.h"

enum { PIECE_BYTES = 256 << 10 }; /* about what a piece should weigh */

typedef struct file_format file_format;

/* A record that the reader had to find, since a line is not one. It has a `span`, a `value` or a `fault`. */
typedef struct {
    int64_t line;   /* where it starts; for Parquet, the number of the row */
    int64_t number; /* in JSON, where many may share a line; else 0 */
    json_span span; /* of JSON text among the piece's bytes */
    json_t *value;
    char *fault;
    bool is_misencoded; /* the fault is a byte that is no UTF-8 */
    json_t *cells;      /* beside a table's `value`, if the file_rules keep them */
} file_record;

typedef struct {
    const file_format *format;
    const void *layout;          /* which variant of its format it has, if there are several; it is never freed */
    int64_t token_bytes;         /* of a file of token ids, which counts those as others count lines; else 0 */
    buffer bytes;                /* clean text, whole records, or whole ids */
    VECTOR(file_record) records; /* of a JSON stream, a table or Parquet */
    size_t weight_bytes;         /* a measure of the work and the memory that it takes */
    int64_t first_line;          /* or the number of the first token */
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
    void *state;     /* the format's own */
} file_reader;

/* Both go by the file's name alone; its first bytes may still show it to be of another format. */
const char *reader_format_name(const char *path);
bool reader_is_named_as_text(const char *path);

int64_t reader_count_lines(const char *text, size_t size);

/* `fields` tell a table's header from the rows above it. Close the reader even if this fails. */
bool reader_open(file_reader *reader, const char *path, const tokenizer *cutter, const field_rules *fields,
                 const file_rules *files, error *err);
/* The caller owns the piece. Call it until a piece is the last. */
bool reader_next(file_reader *reader, file_piece *out, error *err);
/* How far into the file on disk it has read; 0 if that is not known. */
int64_t reader_position(const file_reader *reader);
void reader_close(file_reader *reader);
