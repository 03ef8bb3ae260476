/* A format of data files: how a file is known to be of it, how it is cut into pieces, and how a piece becomes tokens.
 * Each format is a file in this folder, and a line in the list below. */
#pragma once

#include "stages/loader/readers/reader.h"
#include "stages/loader/records/record.h"

/* The first format that claims a file gets it. Plain text takes whatever is left. */
#define FILE_FORMATS(F) \
    F(shard)            \
    F(parquet)          \
    F(json)             \
    F(csv)              \
    F(tsv)              \
    F(text)

/* Every function is optional, except `parse` and one of `cut` and `read`. */
struct file_format {
    const char *name;
    const char *endings; /* "a|b", before any ending for compression */
    bool is_binary;      /* otherwise the reader decodes the file to UTF-8, with LF for its line ends */
    bool has_fields;     /* its records are JSON objects, and so may have a label */

    /* Whether a file that starts with these bytes is of this format, whatever its name. */
    bool (*claims_bytes)(const char *raw, size_t size);
    /* The same for a text whose name says nothing. Its start is in `reader->next.bytes`. */
    bool (*claims_text)(const file_reader *reader);

    /* The file's start is in `reader->next.bytes`. What the format must remember goes in `reader->state`. */
    bool (*open)(file_reader *reader, error *err);
    /* How many of `reader->next.bytes` hold whole records; 0 asks for more. It may list those in `next.records`,
     * which then owns their `value` or `fault`. Once `reader->stream.exhausted` is set, it must use all the bytes. */
    size_t (*cut)(file_reader *reader);
    /* Sees the last piece, in `reader->next`, before that is handed out. */
    bool (*finish)(file_reader *reader, error *err);
    /* In place of `cut`, where a library reads the file: fills in a whole piece. */
    bool (*read)(file_reader *reader, file_piece *out, error *err);
    /* Frees `reader->state`, which is not NULL, even after `open` has failed. Without it, that is one `free`. */
    void (*close)(void *state);

    /* Runs on many threads, perhaps after `close`. parse_records serves any format that lists a piece's records. */
    bool (*parse)(parser *p, const file_piece *piece, error *err);
};

#define DECLARE_FORMAT(name) extern const file_format name##_file_format;
FILE_FORMATS(DECLARE_FORMAT)
#undef DECLARE_FORMAT

/* ---- For the formats, from readers/parse.c ---- */

bool parse_records(parser *p, const file_piece *piece, error *err);
/* `spans_lines` says that the record's end was found by its brackets, which invalid JSON makes doubtful. */
bool parse_json(parser *p, const char *text, size_t size, bool spans_lines, error *err);
/* Takes back what a bad record added after `before`. False if the rules say that it stops the run. */
bool parse_skip_record(parser *p, const parsed_piece *before, const error *err);
/* For a byte that is no UTF-8. */
void parse_note_misencoding(parser *p);
