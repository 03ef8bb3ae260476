/* A short array of floats inside a message: the base64 of their bytes, so that every bit arrives. */
#pragma once

#include "wire/message.h"

json_t *floats_as_text(const float *values, int64_t count);
/* The field `key` of a peer's message, for the caller to free. It fails as message_take does. */
float *floats_take(const json_t *message, const char *key, int64_t *count);
