/* What the model is asked about a record, in the form of wire/annotation.h. */
#pragma once

#include "stages/loader/records/fields.h"

/* A new reference. `fields`, unless NULL, gets a new text that names the fields which were read. */
bool question_of(const field_rules *rules, const json_t *record, json_t **out, char **fields, error *err);
