#include "step_line.h"

#include <float.h>
#include <math.h>
#include <string.h>

static const struct {
    const char *name;
    size_t name_bytes, offset;
} fields[] = {
#define FIELD(name) {#name, sizeof #name - 1, offsetof(step_line, name)},
    STEP_FIGURES(FIELD)
#undef FIELD
};

enum { MOST_DEPTH = 32 };

/* No rule below accepts a newline, so `at` never passes the one that ends the line. */
typedef struct {
    const char *at;
    step_line *out;
} scanner;

static char peek(scanner *self) {
    while (*self->at == ' ' || *self->at == '\t' || *self->at == '\r')
        self->at++;
    return *self->at;
}

static bool accept(scanner *self, char wanted) {
    bool found = peek(self) == wanted;
    self->at += found;
    return found;
}

static bool is_digit(char each) {
    return each >= '0' && each <= '9';
}

static bool is_named(const named_figure *text, const char *name) {
    return text->name_bytes == strlen(name) && memcmp(text->name, name, text->name_bytes) == 0;
}

static bool scan_text(scanner *self, named_figure *out) {
    if (!accept(self, '"'))
        return false;
    const char *start = self->at, *end = start;
    bool escaped = false;
    for (; *end != '"'; end++) {
        if (*end == '\\')
            escaped = true, end++;
        if (*end == '\n')
            return false;
    }
    self->at = end + 1;
    *out = (named_figure){start, (size_t)(end - start), NAN};
    json_t *plain = escaped ? json_loadb(start - 1, out->name_bytes + 2, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL) : NULL;
    if (plain) {
        json_array_append_new(self->out->unescaped, plain);
        *out = (named_figure){json_string_value(plain), json_string_length(plain), NAN};
    }
    return true;
}

/* digits / 10^decimals, rounded as strtod would; false where that is in doubt. Both are exact as long doubles, so only
 * a quotient that has been rounded to half way between two doubles can then go the wrong way. */
static bool divide_exactly(uint64_t digits, ptrdiff_t decimals, double *out) {
    _Static_assert(LDBL_MANT_DIG >= 64, "a long double holds any 19 digits");
    static const double powers[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,
                                    1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19};
    if (digits <= UINT64_C(1) << DBL_MANT_DIG) {
        *out = (double)digits / powers[decimals];
        return true;
    }
    const long double quotient = (long double)digits / powers[decimals];
    *out = (double)quotient;
    const long double mirrored = quotient + (quotient - *out);
    return quotient == *out || mirrored != (double)mirrored;
}

static double scan_number(scanner *self) {
    enum { MOST_DIGITS = 19 };
    const char *start = self->at, *point = NULL, *at = start;
    uint64_t digits = 0;
    for (; is_digit(*at) || (*at == '.' && !point); at++) {
        if (*at == '.')
            point = at;
        else
            digits = digits * 10 + (uint64_t)(*at - '0');
    }
    double value;
    if (at > start && at - start - (point != NULL) <= MOST_DIGITS && *at != 'e' && *at != 'E' &&
        divide_exactly(digits, point ? at - point - 1 : 0, &value)) {
        self->at = at;
        return value;
    }
    char *end;
    value = strtod(start, &end);
    self->at = end;
    return value;
}

static bool scan_value(scanner *self, int depth, double *number, named_figures *entries);

static bool scan_fields(scanner *self, int depth, char closing, named_figures *entries) {
    if (accept(self, closing))
        return true;
    do {
        named_figure field = {0};
        if ((closing == '}' && !(scan_text(self, &field) && accept(self, ':'))) ||
            !scan_value(self, depth + 1, &field.value, NULL))
            return false;
        if (entries)
            PUSH(entries, field);
    } while (accept(self, ','));
    return accept(self, closing);
}

/* `number` is NaN for any other value. `entries`, unless NULL, gets those of an object. */
static bool scan_value(scanner *self, int depth, double *number, named_figures *entries) {
    static const char *const words[] = {"null", "true", "false"};
    char first = peek(self);
    *number = NAN;
    if (is_digit(first) || (first == '-' && is_digit(self->at[1]))) {
        *number = scan_number(self);
        return true;
    }
    if (accept(self, '{') || accept(self, '['))
        return depth < MOST_DEPTH && scan_fields(self, depth, first == '{' ? '}' : ']', first == '{' ? entries : NULL);
    for (size_t i = 0; i < COUNT(words); i++) {
        if (strncmp(self->at, words[i], strlen(words[i])) == 0) {
            self->at += strlen(words[i]);
            return true;
        }
    }
    return scan_text(self, &(named_figure){0});
}

static double *field_at(step_line *self, size_t index) {
    return (double *)((char *)self + fields[index].offset);
}

static size_t slot_of(const char *name, size_t size) {
    return size ? (uint8_t)(size * 29 + (size_t)(uint8_t)name[0] * 7 + (uint8_t)name[size - 1]) : 0;
}

/* NULL for a key that is none of the figures. Searching the list for each key would take a third of the time. */
static double *find_field(step_line *self, const named_figure *key) {
    static uint8_t slots[256]; /* a hash table of indices into `fields`, from 1 */
    static size_t entered;
    for (; entered < COUNT(fields); entered++) {
        uint8_t at = (uint8_t)slot_of(fields[entered].name, fields[entered].name_bytes);
        while (slots[at])
            at++;
        slots[at] = (uint8_t)(entered + 1);
    }
    for (uint8_t at = (uint8_t)slot_of(key->name, key->name_bytes); slots[at]; at++) {
        const size_t index = slots[at] - 1U;
        if (key->name_bytes == fields[index].name_bytes && memcmp(key->name, fields[index].name, key->name_bytes) == 0)
            return field_at(self, index);
    }
    return NULL;
}

static bool scan_field(scanner *self, bool *is_step) {
    named_figure key;
    if (!scan_text(self, &key) || !accept(self, ':'))
        return false;
    if (is_named(&key, "event"))
        return *is_step = scan_text(self, &key) && is_named(&key, "step");
    named_figures *entries = is_named(&key, "task_loss")      ? &self->out->task_loss
                             : is_named(&key, "wait_seconds") ? &self->out->wait_seconds
                                                              : NULL;
    double *figure = find_field(self->out, &key);
    return scan_value(self, 0, figure ? figure : &key.value, entries);
}

bool step_line_read(step_line *self, const char *line, size_t size) {
    CHECK(size && line[size - 1] == '\n');
    for (size_t i = 0; i < COUNT(fields); i++)
        *field_at(self, i) = NAN;
    self->task_loss.count = self->wait_seconds.count = 0;
    if (!self->unescaped)
        self->unescaped = json_array();
    json_array_clear(self->unescaped);
    scanner scan = {line, self};
    bool is_step = false;
    if (!accept(&scan, '{'))
        return false;
    do {
        if (!scan_field(&scan, &is_step))
            return false;
    } while (accept(&scan, ','));
    return is_step && accept(&scan, '}') && peek(&scan) == '\n';
}

static void take_fields(named_figures *entries, json_t *object) {
    const char *name;
    json_t *value;
    entries->count = 0;
    json_object_foreach (object, name, value)
        PUSH(entries, (named_figure){name, strlen(name), json_is_number(value) ? json_number_value(value) : NAN});
}

void step_line_take(step_line *self, const json_t *record) {
    for (size_t i = 0; i < COUNT(fields); i++)
        *field_at(self, i) = json_get_figure(record, fields[i].name);
    take_fields(&self->task_loss, json_object_get(record, "task_loss"));
    take_fields(&self->wait_seconds, json_object_get(record, "wait_seconds"));
}

void step_line_free(step_line *self) {
    free(self->task_loss.items);
    free(self->wait_seconds.items);
    json_decref(self->unescaped);
}
