/* Whether a value is plainly metadata: an id, a number, a URL, a date or a short tag. docs/data.md has the rule. */
#pragma once

#include "field_paths.h"
#include "text/unicode.h"

/* Of a text in a field of this name. */
bool metadata_is_text(const char *name, text_slice text);

/* Whether a field of this name only describes its record, however many different values it has. */
bool metadata_may_vary(const char *name);
/* A hash of the words of a text that passes for metadata. Numbers, ids, URLs and dates are no words; 0 if it has none.
 */
uint64_t metadata_hash_words(text_slice text);

/* Whether the field's name says that it holds what a record says, however short its value is. */
bool metadata_is_never(field item, bool in_chat);

/* To a classifier these names are content too: a heading is part of the text, and an aspect is what the label is about.
 */
bool metadata_is_heading(const char *name);
bool metadata_is_aspect(const char *name);
