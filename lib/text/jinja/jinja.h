/* The part of Jinja that chat templates use, set up as transformers has it: sandboxed, with trim_blocks, lstrip_blocks,
 * loop controls, the generation tag, raise_exception, strftime_now and its own tojson. docs/chat.md lists the parts.
 *
 * Templates are outside data: what is lacking is refused by name and line, and time, memory and depth are bounded.
 * A template is immutable once parsed and may be rendered by many threads at once. */
#pragma once

#include "base/json.h"
#include "text/unicode.h"

typedef struct jinja_template jinja_template;

/* `source` need not be valid UTF-8, and is copied. Every error starts with `name`. Syntax and tags are judged here;
 * a filter, test, method or function is judged when a rendering reaches it. */
bool jinja_parse(text_slice source, const char *name, jinja_template **out, error *err);
void jinja_free(jinja_template *self);

typedef struct {
    const char *name;
    const json_t *value; /* NULL is none */
} jinja_variable;

typedef struct {
    const jinja_variable *variables;
    size_t variable_count;
    const json_t *traced; /* the array among the variables whose objects get regions, or NULL */
    int64_t unix_seconds; /* for strftime_now, which shows it in UTC */
} jinja_request;

/* The bytes [start, end) that were written by one pass of a for loop over a traced object, or by a generation block.
 * A loop inside a macro or a set block leaves none, and a generation block there leaves no block any. */
typedef struct {
    size_t start, end;
    int64_t item; /* the object's index; for a block, that of the pass around it, or -1 */
    bool generation;
} jinja_region;

/* Ready when zeroed. */
typedef struct {
    buffer text;
    VECTOR(jinja_region) regions; /* in the order in which they end */
} jinja_output;

/* Replaces what `out` holds; it is to be freed after a failure too. */
bool jinja_render(const jinja_template *self, const jinja_request *request, jinja_output *out, error *err);
void jinja_output_free(jinja_output *out);
