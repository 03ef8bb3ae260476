/* Accounts for what is left of a record once it has been read. Each value is metadata, repeats what was read, or is
 * ignored by the user's wish, and is then listed; any other stops the run by name. */
#pragma once

#include "field_survey.h"
#include "fields.h"
#include "text/unicode.h"

/* A field of a turn, or of a part of its content, that the loader itself has no use for. */
typedef struct {
    char *path; /* as in messages.name */
    json_t *value;
} turn_field;

/* Set the first four fields, and zero the rest. */
typedef struct {
    const field_rules *rules;
    json_t *ignored;            /* an object, which gets the paths that are ignored as its keys */
    short_values *short_values; /* gets the values that pass for metadata one by one */
    int64_t line;
    VECTOR(field) used;
    VECTOR(turn_field) of_turns;
} field_account;

void account_use(field_account *self, field used);
void account_use_group(field_account *self, const field_group *group);
bool account_has_used(const field_account *self, field which);

void account_ignore(field_account *self, const char *path);
/* Whether loader.ignore_fields has the field `name` of the turns at `turns_path`, which is then listed. */
bool account_drops(field_account *self, const char *turns_path, const char *name);
void account_add_turn_field(field_account *self, const char *turns_path, field left);

/* `said` is the text of the record's rows, and `messages` its chat, or NULL. */
bool account_settle(field_account *self, const json_t *record, const record_fields *found, text_slice said,
                    const json_t *messages, error *err);
void account_free(field_account *self);
