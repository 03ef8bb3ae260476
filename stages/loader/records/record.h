/* From one record, of any form, to its tokens and labels. readers/parse.c finds the records in a piece of a file. */
#pragma once

#include "stages/loader/readers/parse.h"
#include "unused_fields.h"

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

/* ---- Between record.c and record_chat.c ---- */

bool record_add_chat(parser *p, const json_t *record, const record_fields *fields, field_account *account, error *err);

bool record_fail_setup(parser *p, error *err, const char *cause);
bool record_need_tokenizer(parser *p, error *err);
bool record_check_vocabulary(parser *p, size_t from, error *err);
/* Of the last record, once it has its labels. False if it has no target. */
bool record_find_first_target(const parser *p);
/* As account_settle. A field that would be lost is a fault of the settings, so no record is skipped for it. */
bool record_settle(parser *p, field_account *account, const json_t *record, const record_fields *fields,
                   text_slice said, const json_t *messages, error *err);
