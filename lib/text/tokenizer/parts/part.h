/* Reading the parts of a tokenizer.json: objects with a "type", alone or in a Sequence. */
#pragma once

#include "base/json.h"
#include "text/unicode.h"

/* One supported type. A table of them ends with a zeroed row; `read` is NULL when there is nothing to learn. */
typedef struct {
    const char *type;
    bool (*read)(void *target, const json_t *part, error *err);
} part_reader;

/* Reads the part `name` of `root`, which may be absent or null; a Sequence keeps its children under `children`.
 * A type that has no reader is refused, and each error names the part. */
bool part_read(const json_t *root, const char *name, const char *children, const part_reader *readers, void *target,
               error *err);

/* The first part of that type, alone or directly in a Sequence; or NULL. */
json_t *part_find(const json_t *root, const char *name, const char *children, const char *type);

/* A string's content; `text` is NULL for any other value. */
text_slice part_slice(const json_t *value);
bool part_is_null(const json_t *value); /* or absent */

/* Fields. A flag that is absent or null leaves `out` as it is, and so does such a choice, which is an index into
 * `names`, a list that ends with NULL. */
bool part_flag(const json_t *part, const char *key, bool *out, error *err);
bool part_choice(const json_t *part, const char *key, const char *const *names, int *out, error *err);
bool part_character(const json_t *part, const char *key, int32_t *out, error *err);

/* The fields of a Replace, which is supported from one character to another. */
bool part_replacement(const json_t *part, int32_t *from, int32_t *to, error *err);

/* The fields that the Metaspace pre-tokenizer and decoder share. */
typedef enum { PREPEND_NEVER, PREPEND_FIRST, PREPEND_ALWAYS } prepend_scheme;
bool part_metaspace(const json_t *part, int32_t *mark, prepend_scheme *scheme, error *err);
