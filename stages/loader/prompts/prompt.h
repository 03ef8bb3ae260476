/* From a record, or a line of text, to what the model is to continue and the answer that the record has for it. */
#pragma once

#include "stages/loader/readers/parse.h"

typedef struct {
    parse_rules parsing; /* its fields have `needs_no_response` */
    token_encoder *encoder;
    bool is_raw;             /* a lone prompt does not go through the chat template */
    const char *system;      /* for chats without a system turn of their own; or NULL */
    const json_t *variables; /* for the template, where the record sets no others; or NULL */
    int64_t unix_seconds;    /* that the template is told */
    bool was_trained_on;     /* the records passed as training data, so their fields are not judged again */
} prompt_rules;

/* Both give a new {ids, is_chat}, with the `answer` if there is one; or NULL. A field that the prompt would
 * lose is refused as in training, and the caller gives the piece's short values to a field_survey. */
json_t *prompt_of_record(const prompt_rules *rules, const visited_record *visited, error *err);
json_t *prompt_of_line(const prompt_rules *rules, text_slice line, error *err);
