/* From a piece of a file to tokens and records. Pieces are independent, so this runs on many threads. */
#pragma once

#include "corpus.h"
#include "reader.h"

typedef struct {
    const tokenizer *tokenizer; /* NULL if there is none */
    const char *text_field;
    int64_t vocabulary;
    bool skips_bad_records;
} parse_rules;

typedef struct {
    token_list ids, labels;
    VECTOR(corpus_record) records; /* those that start here; `start` counts from this piece's first token */
    json_t *bad_records;           /* [{line, cause}] that were skipped, or NULL */
    bool has_id_records;
} parsed_piece;

/* Errors name `path` and the line. Free the result even on failure. */
bool parse_piece(const parse_rules *rules, token_encoder *encoder, const char *path, const file_piece *piece,
                 parsed_piece *out, error *err);
void parsed_piece_free(parsed_piece *parsed);
