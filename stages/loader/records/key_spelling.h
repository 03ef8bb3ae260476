/* The readers advise the loader's keys, and `predict` has some of those as flags. */
#pragma once

#include "fields.h"

/* For text_field, loader.text_field or --text-field. */
figure key_spelling(const field_rules *rules, const char *key);
