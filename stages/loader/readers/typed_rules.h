/* The rules for reading one file, from the flags of `predict` or `generate`. */
#pragma once

#include "file_rules.h"
#include "stages/loader/records/fields.h"

/* `options` has texts by the names of the loader's keys, such as text_field and encoding, and the flags
 * fields_are_optional and fields_are_the_runs. The rules borrow from it. */
bool typed_rules_read(const json_t *options, field_rules *fields, file_rules *files, error *err);
