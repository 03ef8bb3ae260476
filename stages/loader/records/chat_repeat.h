/* Whether a text only repeats a chat in some prompt format, as the `text` of many instruction data sets does. */
#pragma once

#include "base/json.h"
#include "text/unicode.h"

/* The text must hold every line of the messages, and beside them only what formats add: marks such as <s> and [INST],
 * headings, the names of roles, and a few well-known openings. Needs unicode_prepare. */
bool chat_is_repeated_by(const json_t *messages, text_slice text);
