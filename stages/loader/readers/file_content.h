/* What the first bytes of a file show it to be, whatever its name. */
#pragma once

#include "stages/loader/records/fields.h"

/* False, with a message that says what the file is and how to save it, if it is of a kind that is not read. */
bool content_check_format(const char *path, const char *raw, size_t size, error *err);

/* Whether a text starts with JSON records, and not with prose that happens to start with a brace. */
bool content_is_json(const field_rules *rules, const buffer *head);
