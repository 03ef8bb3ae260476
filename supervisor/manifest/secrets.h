/* Keeps tokens and keys out of the run folder. They are starred out of what is only shown there, and refused in a
 * source or a swap, which are quoted in errors and run again from there. No error shows the value. */
#pragma once

#include "base/json.h"
#include "manifest.h"

/* Null for NULL. */
json_t *secrets_starred(const char *text);
bool secrets_check_manifest(const manifest *written, error *err);
/* `what` names the value. */
bool secrets_check_value(const char *what, const char *value, error *err);
