/* What the model is asked about each record of a file, in the form of wire/annotation.h. The first record settles which
 * fields are read, so that no other field can stand in for a text that a later record lacks. */
#pragma once

#include "stages/loader/records/fields.h"

/* Ready once the first two are set. */
typedef struct {
    const field_rules *rules;
    head_texts texts;     /* that the model was trained on */
    char *fields;         /* those that are read, in words; NULL before the first record */
    text_list text, pair; /* their names; both empty for token ids */
} request_maker;

/* `*out` is a new reference. */
bool request_make(request_maker *self, const json_t *record, json_t **out, error *err);
void request_maker_free(request_maker *self);
