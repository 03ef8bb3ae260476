/* What a stage says of itself, in answer to --describe and --check. docs/protocol.md lists the fields. The answers come
 * from outside: once they have passed the checks here, the rest of the supervisor relies on their form. */
#pragma once

#include "base/json.h"

bool description_check(const json_t *description, error *err);
/* `values` is from the answer to --check. It may leave options out, but one that it gives is text or null. */
bool description_check_values(const json_t *values, error *err);

/* Whether one of its lists, such as "commands" or "facts", has the word. */
bool description_lists(const json_t *description, const char *list, const char *word);
/* That entry of its `ports` or `options`, or NULL. */
const json_t *description_port(const json_t *description, const char *type, const char *direction);
const json_t *description_option(const json_t *description, const char *name);

/* Whether the option's `resume`, or the default, is `kind`: fixed, free, length or content. */
bool option_resumes_as(const json_t *declared, const char *kind);
