/* The small files that make a folder of weights a model that transformers loads: the config, the generation settings
 * and the tokenizer. They are read once, at the start, so a run does not depend on its source folder staying as it is.
 */
#pragma once

#include "base/json.h"

typedef struct {
    char *name;
    buffer content;
} companion;

typedef VECTOR(companion) companion_list;

/* From the facts `model`, `export` and `tokenizer`; the last two may be NULL. */
bool companions_gather(const json_t *model, const json_t *export, const json_t *tokenizer, companion_list *out,
                       error *err);
/* Adds each to `files`, the index's table of that name. */
bool companions_write(const companion_list *companions, const char *folder, json_t *files, error *err);
