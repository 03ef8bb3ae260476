/* Tells a record's form by the names of its fields, in any letter case. docs/data.md lists the forms. */
#pragma once

#include "base/json.h"
#include "base/text.h"

typedef struct {
    const char *text, *label, *prompt, *response; /* as the user named them, or NULL */
    bool classifies;
    bool names_are_optional; /* a record without the named fields is detected as usual, since tasks differ */
} field_rules;

typedef struct {
    const char *name;
    json_t *value; /* NULL if there is no such field */
} field;

typedef enum { FORM_IDS, FORM_TEXT, FORM_TURNS, FORM_PAIR } record_form;

typedef enum { NAMED_TEXT = 1, NAMED_LABEL = 2, NAMED_PROMPT = 4, NAMED_RESPONSE = 8 } named_field;

typedef struct {
    record_form form;
    field body; /* the ids, the text, the turns or the prompt */
    field response, label;
    int named;       /* the named_fields that it was found by */
    bool is_guessed; /* the text is just the one field beside the label */
} record_fields;

/* Judges names alone, and passes over a null where another form fits. The error lists what the record has. */
bool fields_detect(const field_rules *rules, const json_t *record, record_fields *out, error *err);
/* For a record that was read as plain text or ids by default: new words on what else it could be, or NULL. */
char *fields_other_reading(const field_rules *rules, const json_t *record, const record_fields *found);

/* The first of the names in "a|b" that the record has and that is not null. */
field field_find(const json_t *record, const char *names);

/* Whether a field of this name can decide how a record is read; whether it is a list with an entry for each token. */
bool fields_know(const field_rules *rules, const char *name);
bool fields_hold_ids(const char *name);

uint64_t field_rules_hash(uint64_t seed, const field_rules *rules);
