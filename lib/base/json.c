#include "base/json.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/file.h"
#include "base/hash.h"

_Static_assert(sizeof(json_int_t) == sizeof(int64_t), "\"I\" stands for int64_t");

static void *allocate_for_json(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory)
        die("out of memory: wanted %zu bytes for JSON", bytes);
    return memory;
}

/* Jansson would report a lack of memory as invalid JSON. This runs before main in every program. */
__attribute__((constructor)) static void set_json_allocator(void) {
    json_set_alloc_funcs(allocate_for_json, free);
}

json_t *json_build(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    json_error_t problem;
    json_t *value = json_vpack_ex(&problem, 0, format, arguments);
    va_end(arguments);
    if (!value)
        die("building %s: %s", format, problem.text);
    return value;
}

json_t *json_figure(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

json_t *json_text(const char *text) {
    if (!text)
        return json_null();
    json_t *value = json_string(text);
    if (!value) {
        char *escaped = text_printable(text, strlen(text), true);
        value = json_string(escaped);
        free(escaped);
    }
    return value;
}

const char *json_get_text(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

int64_t json_get_integer(const json_t *object, const char *key, int64_t fallback) {
    const json_t *value = json_object_get(object, key);
    return json_is_integer(value) ? json_integer_value(value) : fallback;
}

double json_get_figure(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

bool json_get_flag(const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    return json_is_true(value);
}

bool json_take(const json_t *value, error *err, const char *what, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    json_error_t problem;
    int status = json_vunpack_ex((json_t *)value, &problem, 0, format, arguments);
    va_end(arguments);
    return status == 0 || fail(err, ERR_INPUT, "%s: %s", what, problem.text);
}

bool json_read_file(const char *path, json_t **out, error *err) {
    buffer text = {0};
    json_error_t problem;
    *out = NULL;
    bool ok = file_check_regular(path, err) && file_read_text(path, &text, err);
    if (ok)
        *out = json_loadb(text.items, text.count, JSON_ALLOW_NUL, &problem);
    free(text.items);
    if (!ok)
        return false;
    if (!*out)
        return fail(err, ERR_INPUT, "%s:%d: %s: %s", path, problem.line,
                    json_error_code(&problem) == json_error_premature_end_of_input ? "the JSON is cut short"
                                                                                   : "invalid JSON",
                    problem.text);
    if (json_is_object(*out))
        return true;
    json_decref(*out);
    *out = NULL;
    return fail(err, ERR_INPUT, "%s:1: expected a JSON object", path);
}

uint64_t json_hash(uint64_t seed, const json_t *value) {
    double number = json_number_value(value);
    uint64_t hash = hash_bytes(seed, &number, sizeof number), fields = 0;
    const char *key;
    size_t index;
    json_t *item;
    json_object_foreach ((json_t *)value, key, item)
        fields += json_hash(hash_text(0, key), item);
    json_array_foreach (value, index, item)
        hash = json_hash(hash, item);
    if (json_is_string(value))
        hash = hash_bytes(hash, json_string_value(value), json_string_length(value));
    return hash_number(hash, fields + (json_is_number(value) ? JSON_REAL : json_typeof(value)));
}

/* As Python's repr: the fewest digits that read back, with an exponent below 1e-4 and from 1e16 on. */
static void append_real(buffer *out, double value) {
    const figure exact = figure_exact(value);
    const bool has_exponent = strchr(exact.text, 'e');
    if (has_exponent && fabs(value) >= 1 && fabs(value) < 1e16)
        buffer_print(out, "%.1f", value);
    else if (!has_exponent && fabs(value) >= 1e16)
        buffer_print(out, "%.16e", value);
    else
        buffer_print(out, "%s%s", exact.text, strpbrk(exact.text, ".e") ? "" : ".0");
}

/* Jansson prints every real with 17 digits (0.1 as 0.10000000000000001); this copies its text and shortens them. */
static void append_shortened(buffer *out, const char *text) {
    for (const char *end; *text; text = end) {
        if (*text == '"') {
            for (end = text + 1; *end != '"';)
                end += *end == '\\' ? 2 : 1;
            end++;
        } else if (strchr("-0123456789", *text)) {
            end = text + strspn(text, "+-.eE0123456789");
            if (text + strspn(text, "-0123456789") < end) { /* no integer */
                append_real(out, strtod(text, NULL));
                continue;
            }
        } else {
            end = text + strcspn(text, "\"-0123456789");
        }
        buffer_append(out, text, (size_t)(end - text));
    }
}

void json_append(buffer *out, const json_t *value, int indent) {
    char *text = json_dumps(value, JSON_ENCODE_ANY | (indent ? JSON_INDENT(indent) : JSON_COMPACT));
    CHECK(text);
    append_shortened(out, text);
    free(text);
}

void json_print(const json_t *value) {
    buffer line = {0};
    json_append(&line, value, 0);
    puts(line.items);
    free(line.items);
}

bool json_write_file(const char *path, const json_t *value, bool durable, error *err) {
    buffer text = {0};
    json_append(&text, value, 2);
    buffer_append(&text, "\n", 1);
    bool ok = file_replace(path, text.items, text.count, durable, err);
    free(text.items);
    return ok;
}
