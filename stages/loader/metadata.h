/* Whether a value is plainly metadata: an id, a number, a URL, a date or a short tag. docs/data.md has the rule. */
#pragma once

#include "text/unicode.h"

/* Of a text in a field of this name. */
bool metadata_is_text(const char *name, text_span text);

/* Whether a field of this name holds what a record says, however short its value is. */
bool metadata_is_never(const char *name, bool in_chat);
