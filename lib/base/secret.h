/* Finds credentials in text that is about to be stored, since a run folder gets shared and its report published.
 *
 * A secret is a Hugging Face token, or the value of a variable whose name ends in TOKEN, SECRET, PASSWORD, API_KEY or
 * ACCESS_KEY, whether that is in the environment or is assigned in the text. A value counts only if it is one word of
 * 16 characters or more, and no path. */
#pragma once

#include "base/text.h"

bool secret_is_in(const char *text);
/* Overwrites each with stars. */
void secret_hide(char *text, size_t size);
/* As secret_hide, in a copy that the caller frees. NULL gives NULL. */
char *secret_hidden(const char *text);
/* As secret_hide, for a secret that the caller knows. */
void secret_hide_known(char *text, const char *secret);
