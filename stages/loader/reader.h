/* Reads one data file as a stream, decompressing it if need be, and cuts it into pieces that can be turned into tokens
 * apart from each other. */
#pragma once

#include "base/decoder.h"
#include "base/file.h"
#include "text/tokenizer.h"

typedef enum { FILE_TEXT, FILE_JSON_LINES, FILE_SHARD, FILE_TABLE } file_kind;

/* An llm.c token shard: after a header, ids of two or four bytes. */
typedef struct {
    int64_t token_bytes;
    int32_t delimiter;    /* between documents */
    bool delimiter_opens; /* it is a document's first token rather than its last */
} shard_format;

typedef struct {
    file_kind kind;
    shard_format shard;
    buffer bytes;       /* clean text, whole lines of JSON, or whole ids */
    int64_t first_line; /* for a shard, the number of the first token */
    bool first, last;   /* of its file */
} file_piece;

typedef struct {
    const char *path;
    const tokenizer *tokenizer; /* chooses where text is cut */
    struct archive *archive;
    struct gzFile_s *gzip; /* reads in its place, if set */
    file_piece next;       /* what is read but not yet handed out */
    text_decoder decoder;
    int64_t shard_tokens;
    bool exhausted;
} file_reader;

/* The kind that a name implies; its first bytes may still show a file to be a shard. */
file_kind file_kind_of_name(const char *path);

/* Close the reader even if this fails. */
bool reader_open(file_reader *reader, const char *path, const tokenizer *cutter, error *err);
/* The caller owns the piece's bytes. Call it until a piece is the last. */
bool reader_next(file_reader *reader, file_piece *out, error *err);
/* How far into the file on disk it has read. */
int64_t reader_position(const file_reader *reader);
void reader_close(file_reader *reader);
