#include "models/config.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/file.h"

/* Just past the JSON string that opens at `quote`. */
static const char *string_end(const char *quote) {
    const char *at = quote + 1;
    while (*at && *at != '"')
        at += at[0] == '\\' && at[1] ? 2 : 1;
    return at + (*at != '\0');
}

/* Jansson keeps no positions, so the key is looked for in the text, within the first object that opens after `from`.
 * The outermost one counts, since a nested config may have the same keys. NULL if it is not there. */
static const char *find_key(const char *from, const char *key) {
    const size_t size = strlen(key);
    const char *found = NULL;
    int depth = 0, found_depth = INT_MAX;
    for (const char *at = from, *end; *at && !(*at == '}' && depth == 1); at = end) {
        end = *at == '"' ? string_end(at) : at + 1;
        depth += (*at == '{') - (*at == '}');
        if (depth < found_depth && (size_t)(end - at) == size + 2 && strncmp(at + 1, key, size) == 0 &&
            end[strspn(end, " \t\r\n")] == ':')
            found = at, found_depth = depth;
    }
    return found;
}

static file_path key_place(const config_reader *reader, const char *key) {
    buffer text = {0};
    error ignored;
    const char *object = file_read_text(reader->path, &text, &ignored) ? text.items : NULL;
    if (object && reader->section)
        object = find_key(object, reader->section);
    const char *found = object ? find_key(object, key) : NULL;
    int line = found != NULL;
    for (const char *at = text.items; found && at < found; at++)
        line += *at == '\n';
    free(text.items);
    return line ? path_format("%s:%d", reader->path, line) : path_format("%s", reader->path);
}

void config_refuse(config_reader *reader, const char *key, const char *format, ...) {
    if (reader->failed)
        return;
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    reader->failed = true;
    error_set(reader->err, ERR_INPUT, "%s: %s %s", key_place(reader, key).text, key, cause);
}

bool config_is_null(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_null(value);
}

json_t *config_get(const json_t *object, const char *key) {
    return config_is_null(object, key) ? NULL : json_object_get(object, key);
}

int64_t config_size(config_reader *reader, const json_t *object, const char *key, int64_t fallback) {
    const int64_t most = 1 << 26;
    const json_t *value = config_get(object, key);
    double size = json_number_value(value);
    if (size >= 1 && size <= (double)most && size == (double)(int64_t)size)
        return (int64_t)size;
    if (value)
        config_refuse(reader, key, "must be a whole number from 1 to %" PRId64, most);
    return fallback;
}

double config_real(config_reader *reader, const json_t *object, const char *key, double fallback) {
    const json_t *value = config_get(object, key);
    const double real = json_number_value(value);
    if (json_is_number(value) && (real == 0 || (real >= 1e-30 && real <= 1e30))) /* it will be a float */
        return real;
    if (value)
        config_refuse(reader, key, "must be 0, or a number from 1e-30 to 1e30");
    return fallback;
}

double config_positive(config_reader *reader, const json_t *object, const char *key, double fallback) {
    const json_t *value = config_get(object, key);
    const double real = json_number_value(value);
    if (real >= 1e-30 && real <= 1e30)
        return real;
    if (value)
        config_refuse(reader, key, "must be a number from 1e-30 to 1e30");
    return fallback;
}

bool config_flag(config_reader *reader, const json_t *object, const char *key, bool fallback) {
    const json_t *value = config_get(object, key);
    if (value && !json_is_boolean(value))
        config_refuse(reader, key, "must be true or false");
    return value ? json_is_true(value) : fallback;
}

const char *config_text(config_reader *reader, const json_t *object, const char *key, const char *fallback) {
    const json_t *value = config_get(object, key);
    if (value && !json_is_string(value))
        config_refuse(reader, key, "must be text");
    return json_is_string(value) ? json_string_value(value) : fallback;
}

int64_t config_bounded(config_reader *reader, const json_t *object, const char *key, int64_t fallback, int64_t most) {
    int64_t size = config_size(reader, object, key, fallback);
    if (size > most)
        config_refuse(reader, key, "is over the limit of %" PRId64, most);
    return size > most ? 1 : size;
}

float config_rate(config_reader *reader, const json_t *object, const char *key, double fallback) {
    float rate = (float)config_real(reader, object, key, fallback);
    if (rate >= 1)
        config_refuse(reader, key, "must be below 1");
    return rate;
}

int64_t config_count(config_reader *reader, const json_t *object, const char *key, int64_t fallback, int64_t most) {
    const json_t *given = json_object_get(object, key);
    if (json_is_null(given) || (json_is_integer(given) && !json_integer_value(given)))
        return 0;
    return config_bounded(reader, object, key, fallback, most);
}

float config_cap(config_reader *reader, const json_t *object, const char *key, double fallback) {
    return config_is_null(object, key) ? 0 : (float)config_positive(reader, object, key, fallback);
}

bool config_lists_layer(config_reader *reader, const json_t *object, const char *key, int64_t layer) {
    const json_t *list = config_get(object, key), *entry;
    bool is_sound = !list || json_is_array(list), is_listed = false;
    size_t place;
    json_array_foreach (list, place, entry) {
        is_sound &= json_is_integer(entry);
        is_listed |= json_integer_value(entry) == layer;
    }
    if (!is_sound)
        config_refuse(reader, key, "must be a list of layers' numbers");
    return is_listed;
}
