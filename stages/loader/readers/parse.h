/* From a piece of a file to tokens and records. Pieces are independent, so this runs on many threads. */
#pragma once

#include "reader.h"
#include "stages/loader/cache/corpus.h"
#include "stages/loader/records/classes.h"
#include "stages/loader/records/field_survey.h"
#include "text/chat/chat.h"

/* A record for one who wants no tokens. All of it is borrowed. */
typedef struct {
    json_t *record, *cells; /* the second as in file_record */
    text_slice source;      /* its JSON text; NULL if it has none of its own */
    int64_t line;
    short_values *short_values; /* the piece's, for one who accounts for the record's fields */
    bool *hopeless;             /* to set for a fault that skipping the record would not mend */
} visited_record;

typedef bool record_visitor(const visited_record *found, error *err);

typedef struct {
    const tokenizer *tokenizer; /* NULL if there is none */
    const chat_template *chat;  /* NULL if there is none, which `no_chat_cause` explains */
    const char *no_chat_cause;
    field_rules fields;
    file_rules files;
    const class_list *classes; /* empty while they are still to be found in the data */
    int64_t vocabulary;
    bool skips_bad_records;
    int64_t token_types;   /* that a classifier's model has; with 1 or 0, no token is given one */
    record_visitor *visit; /* if not NULL, it gets each record that has fields, and the parsed piece stays empty */
    /* If not NULL, it gets each bad record in its turn, and none stops the reading. */
    void (*visit_fault)(int64_t line, const error *fault);
} parse_rules;

typedef struct {
    token_list ids, labels;        /* a classifier's labels are the marks of text/tokenizer/token_marks.h */
    VECTOR(corpus_record) records; /* those that start here; `start` counts from this piece's first token */
    json_t *bad_records;           /* [{line, cause}] that were skipped, or NULL */
    json_t *split_marks;           /* as records/split_marks.h has them, or NULL */
    json_t *ignored_fields;        /* an object whose keys are their paths, or NULL */
    short_values short_values;     /* of unused fields, to be judged together */
    text_list label_texts;         /* by record, for a classifier */
    int named_fields, traits;      /* those that a record had */
    bool has_whole_records, has_chats;
} parsed_piece;

/* Whether a line holds nothing but white space, and so no record. */
bool parse_is_blank(const char *line, size_t size);

/* Errors name `path` and the line. Free the result even on failure. */
bool parse_piece(const parse_rules *rules, token_encoder *encoder, const char *path, const file_piece *piece,
                 parsed_piece *out, error *err);
void parsed_piece_free(parsed_piece *parsed);
