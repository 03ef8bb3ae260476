/* From one record, of any form, to its tokens and labels. parse.c finds the records in a piece of a file. */
#pragma once

#include "parse.h"

typedef struct {
    const parse_rules *rules;
    token_encoder *encoder;
    parsed_piece *out;
    int64_t line;
    bool hopeless; /* the fault is the setup's or the whole file's, so skipping the record would not help */
} parser;

/* Each of these appends to the piece. On failure, what was appended is the caller's to take back. */
bool record_add(parser *p, const json_t *record, error *err);
/* Plain text, which may come in parts: the `first` starts a record and the `last` ends it. */
bool record_add_text(parser *p, const char *text, size_t size, bool first, bool last, error *err);

void record_begin(parser *p, int64_t line);
/* Gives the ids that have no label yet their own. */
void record_label_as_is(parsed_piece *out);
/* The first id from `from` on that the model lacks, or -1. */
int32_t record_foreign_id(const parser *p, const token_list *ids, size_t from);
