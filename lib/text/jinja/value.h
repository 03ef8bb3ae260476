/* The values of a running template, which behave as Python's do. JSON is the form in which they come in; it has no
 * place for what is undefined, for tuples or for macros, and would cost an allocation for each.
 *
 * Values borrow from the arena, the template or the request. Only namespaces, scopes and iterators ever change. */
#pragma once

#include "text/jinja/run.h"

typedef struct jinja_node jinja_node;
typedef struct jinja_list jinja_list;
typedef struct jinja_loop jinja_loop;
typedef struct jinja_scope jinja_scope;

typedef enum {
    VALUE_UNDEFINED, /* `text` says what was sought; it is NULL for an argument that was left out */
    VALUE_NONE,
    VALUE_BOOLEAN, /* in `integer` */
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_STRING,
    VALUE_LIST, /* this and the next six are in `list` */
    VALUE_TUPLE,
    VALUE_RANGE,
    VALUE_VIEW,     /* the keys, values or items of a map: it has a length but no indexes */
    VALUE_ITERATOR, /* what select and its like give: always true, without a length, and used up by reading */
    VALUE_MAP,      /* keys and values in turn */
    VALUE_NAMESPACE,
    VALUE_LOOP,
    VALUE_MACRO,
    VALUE_FUNCTION, /* a global function or a method, named by `text` */
} value_kind;

typedef struct {
    value_kind kind;
    bool safe; /* a string marked by the filter of that name, which escapes whatever is added to it */
    union {
        int64_t integer;
        double real;
        text_slice text;
        jinja_list *list;
        jinja_loop *loop;
        struct {
            const jinja_node *definition;
            jinja_scope *scope;
        } macro;
    };
} jinja_value;

struct jinja_list {
    jinja_value *items;
    size_t count, capacity;
    int64_t origin; /* the index of a traced object, or -1 */
};

static inline jinja_value jinja_undefined(text_slice sought) {
    return (jinja_value){.kind = VALUE_UNDEFINED, .text = sought};
}

static inline jinja_value jinja_none(void) {
    return (jinja_value){.kind = VALUE_NONE};
}

static inline jinja_value jinja_boolean(bool truth) {
    return (jinja_value){.kind = VALUE_BOOLEAN, .integer = truth};
}

static inline jinja_value jinja_integer(int64_t number) {
    return (jinja_value){.kind = VALUE_INTEGER, .integer = number};
}

static inline jinja_value jinja_real(double number) {
    return (jinja_value){.kind = VALUE_REAL, .real = number};
}

static inline jinja_value jinja_string(text_slice text) {
    return (jinja_value){.kind = VALUE_STRING, .text = text};
}

/* Fails the run, and is a value to return. */
#define jinja_refuse(run, ...) (jinja_fail(run, __VA_ARGS__), jinja_undefined(SLICE("")))

static inline bool jinja_is_whole(jinja_value value) {
    return value.kind == VALUE_BOOLEAN || value.kind == VALUE_INTEGER;
}

static inline bool jinja_is_number(jinja_value value) {
    return jinja_is_whole(value) || value.kind == VALUE_REAL;
}

static inline double jinja_as_real(jinja_value number) {
    return number.kind == VALUE_REAL ? number.real : (double)number.integer;
}

static inline bool jinja_has_indexes(jinja_value value) {
    return value.kind >= VALUE_LIST && value.kind <= VALUE_RANGE;
}

static inline bool jinja_is_given(jinja_value argument) {
    return argument.kind != VALUE_UNDEFINED || argument.text.text;
}

/* Neither left out nor none. */
static inline bool jinja_is_set(jinja_value argument) {
    return jinja_is_given(argument) && argument.kind != VALUE_NONE;
}

/* Spends what one pass over a string costs. Other values are paid for item by item. */
static inline void jinja_pay_to_read(jinja_run *run, jinja_value value) {
    if (value.kind == VALUE_STRING)
        jinja_spend(run, value.text.size / JINJA_STEP_BYTES);
}

/* value.c */

jinja_value jinja_import(jinja_run *run, const json_t *value);
/* A string of the bytes in `text`, which is freed. */
jinja_value jinja_finish(jinja_run *run, buffer *text);
/* An empty value of one of the kinds that have a `list`. */
jinja_value jinja_collection(jinja_run *run, value_kind kind);
jinja_value jinja_pair(jinja_run *run, jinja_value first, jinja_value second);
void jinja_push(jinja_run *run, jinja_list *list, jinja_value item);

/* For lists of keys and values. */
jinja_value *jinja_find(jinja_run *run, const jinja_list *map, jinja_value key);
void jinja_store(jinja_run *run, jinja_list *map, jinja_value key, jinja_value value);
jinja_value jinja_entries(jinja_run *run, const jinja_list *map, value_kind kind);

bool jinja_truth(jinja_value value);
bool jinja_equal(jinja_run *run, jinja_value a, jinja_value b);
/* Negative, zero or positive; NaN when a number is. */
double jinja_order(jinja_run *run, jinja_value a, jinja_value b);

/* What a for loop would visit. */
jinja_list jinja_items(jinja_run *run, jinja_value value);
size_t jinja_characters(text_slice text);

/* Fails the run because `value` cannot be put to `use`, such as "looped over". */
jinja_value jinja_misuse(jinja_run *run, jinja_value value, const char *use);
const char *jinja_kind_name(jinja_value value);
/* These fail the run for any other kind, and give 0 or "". */
int64_t jinja_need_integer(jinja_run *run, jinja_value value);
text_slice jinja_need_string(jinja_run *run, jinja_value value);

/* print.c */

/* Python's str(). */
void jinja_print(jinja_run *run, jinja_value value, buffer *out);
text_slice jinja_text(jinja_run *run, jinja_value value);
/* A safe string, with the characters of HTML escaped unless it was safe before. */
jinja_value jinja_escape(jinja_run *run, jinja_value value);

typedef struct {
    bool ascii_only, sort_keys, indents;
    text_slice indent, after_item, after_key;
} json_style;

/* Python's json.dumps(). */
void jinja_print_json(jinja_run *run, jinja_value value, const json_style *style, buffer *out);

/* operators.c */

/* One of + - * / // % ** ~. */
jinja_value jinja_calculate(jinja_run *run, text_slice sign, jinja_value left, jinja_value right);
/* One of == != < <= > >= in, or "not" for `not in`. */
bool jinja_compare(jinja_run *run, text_slice sign, jinja_value left, jinja_value right);

/* access.c */

jinja_value jinja_attribute(jinja_run *run, jinja_value subject, text_slice name); /* subject.name */
jinja_value jinja_subscript(jinja_run *run, jinja_value subject, jinja_value key); /* subject[key] */
jinja_value jinja_slice(jinja_run *run, jinja_value subject, const jinja_value bounds[3]);

/* sequences.c */

/* Sorts `items` in place and stably by `keys`, which has as many and is sorted too. */
void jinja_sort(jinja_run *run, jinja_list items, jinja_list keys, bool reverse);
