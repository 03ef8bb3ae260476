/* Text in a page. Whatever comes from a run's files goes through one of these. */
#pragma once

#include "base/text.h"

/* Appends it so that it stays text, in an element or in a quoted attribute. Control characters, stray bytes and marks
 * that reorder text show as \xNN. Of an absolute path only the last name shows. */
void html_text(buffer *out, const char *text);
/* The same, cut to about `most_bytes` with an ellipsis. */
void html_text_cut(buffer *out, const char *text, size_t most_bytes);
/* As html_text_cut, for a name that is no path, even if it starts with a slash. */
void html_name(buffer *out, const char *text, size_t most_bytes);
/* The same as html_text for several lines, whose ends are kept. */
void html_lines(buffer *out, const char *text, size_t size);
