/* Reading a config.json. The first fault is kept, with its file and line, and later reads return harmless values; so a
 * family reads all its keys in a row and asks once whether that went well. */
#pragma once

#include "base/json.h"

typedef struct {
    const char *path;
    bool failed;
    error *err;
    const char *section; /* if not NULL, the key of the nested config that is being read */
} config_reader;

void config_refuse(config_reader *reader, const char *key, const char *format, ...) PRINTF_LIKE(3);

/* Each gives the fallback when the key is missing or null. */
int64_t config_size(config_reader *reader, const json_t *object, const char *key, int64_t fallback); /* at least 1 */
double config_real(config_reader *reader, const json_t *object, const char *key,
                   double fallback); /* 0, or 1e-30 to 1e30 */
double config_positive(config_reader *reader, const json_t *object, const char *key, double fallback); /* not 0 */
bool config_flag(config_reader *reader, const json_t *object, const char *key, bool fallback);
const char *config_text(config_reader *reader, const json_t *object, const char *key, const char *fallback);

/* A size of at most `most`. */
int64_t config_bounded(config_reader *reader, const json_t *object, const char *key, int64_t fallback, int64_t most);
float config_rate(config_reader *reader, const json_t *object, const char *key, double fallback); /* of dropout */

/* These two give 0, for none, when the key is null, and the fallback only when it is missing. A count may be given as
 * 0. */
int64_t config_count(config_reader *reader, const json_t *object, const char *key, int64_t fallback, int64_t most);
float config_cap(config_reader *reader, const json_t *object, const char *key, double fallback);

/* Whether the list of layers' numbers under `key` has this one. */
bool config_lists_layer(config_reader *reader, const json_t *object, const char *key, int64_t layer);

/* Far beyond any real model, and small enough that no count of bytes overflows. */
enum { MOST_LAYERS = 4096, MOST_HEADS = 4096, MOST_WIDTH = 1 << 20, MOST_POSITIONS = 1 << 24, MOST_LABELS = 1 << 16 };
#define MOST_PARAMETERS (INT64_C(1) << 44)

/* The value, or NULL when the key is missing or null. */
json_t *config_get(const json_t *object, const char *key);
/* Null differs from missing for some keys. */
bool config_is_null(const json_t *object, const char *key);
