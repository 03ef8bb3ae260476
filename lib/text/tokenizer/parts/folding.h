/* The normalizers that change a text one character at a time. Each follows the Unicode version of its counterpart in
 * the reference: 17 for lower case, 9 for all marks, and 8 for BERT's controls and accents. All append to `out`. */
#pragma once

#include "text/unicode.h"

void fold_lower_case(text_slice text, buffer *out);
/* Drops the combining marks. */
void fold_marks(text_slice text, buffer *out);

/* The steps of BertNormalizer. */
void fold_clean_text(text_slice text, buffer *out);           /* drops controls; all white space becomes spaces */
void fold_handle_chinese_chars(text_slice text, buffer *out); /* puts a space on each side of one */
void fold_accents(text_slice text, buffer *out);              /* drops the marks that take no room */
