/* Jansson's json_t is the in-memory form of every structured value: JSON files, messages, facts and records.
 * JSON has no non-finite numbers, so they are null, and null reads back as NaN. */
#pragma once

#include <jansson.h>

#include "base/memory.h"

/* json_pack for formats and values that the program controls. "I" takes an int64_t; "o" takes over a reference. */
json_t *json_build(const char *format, ...) __attribute__((returns_nonnull));

json_t *json_figure(double value);
json_t *json_text(const char *text); /* any C string: stray bytes are escaped. NULL gives null. */

/* An object's field, or the fallback (NULL, NaN, false) when it is absent or of another type. `object` may be NULL. */
const char *json_get_text(const json_t *object, const char *key);
int64_t json_get_integer(const json_t *object, const char *key, int64_t fallback);
double json_get_figure(const json_t *object, const char *key);
bool json_get_flag(const json_t *object, const char *key);

/* json_unpack for outside data: a mismatch is an error that starts with `what`. "I" fills an int64_t. */
bool json_take(const json_t *value, error *err, const char *what, const char *format, ...);

/* Reads a file that holds one JSON object, however an editor saved it. Errors name the file and line. */
bool json_read_file(const char *path, json_t **out, error *err);

/* Equal for equal values, whatever the order of their keys and the spelling of their numbers. */
uint64_t json_hash(uint64_t seed, const json_t *value);

/* Appends JSON text in which each real is as Python prints it. `indent` 0 gives one line. */
void json_append(buffer *out, const json_t *value, int indent);
void json_print(const json_t *value); /* one line on standard output */
bool json_write_file(const char *path, const json_t *value, bool durable, error *err);
