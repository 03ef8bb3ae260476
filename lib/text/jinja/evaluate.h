/* Running a parsed template, and what it can call. */
#pragma once

#include "text/jinja/syntax.h"

/* The template, each pass of a loop and each call of a macro have their own names; an `if` does not. */
struct jinja_scope {
    jinja_scope *outer;
    jinja_list names; /* and their values, in turn */
};

/* evaluate.c */

jinja_scope *jinja_scope_new(jinja_run *run, jinja_scope *outer);
jinja_value jinja_evaluate(jinja_run *run, jinja_scope *scope, const jinja_node *expression);

/* execute.c */

typedef enum { FLOW_ONWARD, FLOW_BREAK, FLOW_CONTINUE } jinja_flow;

/* Runs `first` and the statements after it. */
jinja_flow jinja_execute(jinja_run *run, jinja_scope *scope, const jinja_node *first, buffer *out);
jinja_value jinja_loop_attribute(jinja_run *run, jinja_loop *loop, text_slice name);

/* builtin.c */

typedef struct {
    jinja_list positional;
    jinja_list named; /* names and values in turn */
} jinja_arguments;

enum { JINJA_PARAMETER_LIMIT = 4 };

/* A filter, test, method or function; each table of them ends with a zeroed row. It has one of the two calls:
 * `apply` gets a value for each of `parameters`, and `apply_any` sorts out its own arguments. */
typedef struct {
    const char *name;
    jinja_value (*apply)(jinja_run *run, jinja_value subject, const jinja_value *given);
    const char *parameters[JINJA_PARAMETER_LIMIT];
    size_t required;
    jinja_value (*apply_any)(jinja_run *run, jinja_value subject, const jinja_arguments *arguments);
} jinja_builtin;

/* The head of an `apply`, many of which need only some of what they get. */
#define BUILTIN(name)                                                                                            \
    static jinja_value name(jinja_run *run __attribute__((unused)), jinja_value subject __attribute__((unused)), \
                            const jinja_value *given __attribute__((unused)))

extern const jinja_builtin jinja_value_filters[], jinja_string_filters[], jinja_sequence_filters[], jinja_tests[],
    jinja_string_methods[], jinja_map_methods[], jinja_functions[];

/* NULL when there is none. */
const jinja_builtin *jinja_lookup(const jinja_builtin *table, text_slice name);
const jinja_builtin *jinja_method(jinja_value subject, text_slice name);

jinja_value jinja_apply(jinja_run *run, const jinja_builtin *builtin, jinja_value subject,
                        const jinja_arguments *arguments);
jinja_value jinja_filter(jinja_run *run, text_slice name, jinja_value subject, const jinja_arguments *arguments);
bool jinja_test(jinja_run *run, text_slice name, jinja_value subject, const jinja_arguments *arguments);
