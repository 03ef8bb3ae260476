/* The last number in a text, as the answer to a sum is written: -3, 0.50, .5, $1,250. */
#pragma once

#include "text/unicode.h"

/* A new text with that number in one spelling, so that equal numbers of any length are equal texts; NULL if there is
 * none. */
char *last_number_of(text_slice text);
