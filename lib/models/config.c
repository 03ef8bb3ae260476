#include "models/config.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/file.h"

/* Jansson keeps no positions, so the key is looked for in the text. 1 if it is not there. */
static int key_line(const char *path, const char *key) {
    buffer text = {0};
    error ignored;
    char *quoted = text_format("\"%s\"", key);
    const char *found = file_read_text(path, &text, &ignored) ? strstr(text.items, quoted) : NULL;
    int line = 1;
    for (const char *at = text.items; found && at < found; at++)
        line += *at == '\n';
    free(quoted);
    free(text.items);
    return line;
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
    error_set(reader->err, ERR_INPUT, "%s:%d: %s %s", reader->path, key_line(reader->path, key), key, cause);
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
    if (json_is_number(value) && json_number_value(value) >= 0)
        return json_number_value(value);
    if (value)
        config_refuse(reader, key, "must be a number that is not negative");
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
