/* The last number in a text, as the answer to a sum is written: -3, 0.50, .5, $1,250, 3/12, \frac{1}{4}. */
#pragma once

#include "text/unicode.h"

/* A new text with that number in one spelling, so that equal numbers are equal texts. NULL if there is none, or if it
 * is only a part of something else, as in 2^12 or 3:12. */
char *last_number_of(text_slice text);
/* The same for a reference, which must have just one number: in all, or where it marks its result, as with ####. */
char *only_number_of(text_slice text);
