/* Whether a value is plainly metadata: an id, a number, a URL, a date or a short tag. docs/data.md has the rule. */
#pragma once

#include "field_paths.h"
#include "text/unicode.h"

/* Of a text in a field of this name. */
bool metadata_is_text(const char *name, text_slice text);

/* Whether a field of this name only describes its record, however many different short values it has. */
bool metadata_may_vary(const char *name);
/* Whether a text that passes for metadata is more than a tag, a list of tags or a file's name. */
bool metadata_is_long(const char *name, text_slice text);
/* A hash of the words of a text that passes for metadata. Numbers, ids, URLs and dates are no words; 0 if it has none.
 */
uint64_t metadata_hash_words(text_slice text);

/* Whether the field could hold a task's input, as one that is named as an id, a score, a tag or an author does not. */
bool metadata_may_be_input(const char *path, const char *name);
/* Whether the value shows by itself that it is no input: an id, a URL, a date, a flag or a score between 0 and 1. */
bool metadata_is_no_input(const json_t *value);
/* Whether a chat's field says what to do with its prompt, as "task": "translate to French" does. */
bool metadata_is_instruction(field item, const char *prompt_name);

/* Whether the field's name says that it holds what a record says, however short its value is. */
bool metadata_is_never(field item, bool in_chat);

/* To a classifier these names are content too: a heading is part of the text, and an aspect is what the label is about.
 */
bool metadata_is_heading(const char *name);
bool metadata_is_aspect(const char *name);
