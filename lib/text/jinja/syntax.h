/* A parsed template: a tree of nodes, in which siblings are chained by `next`. */
#pragma once

#include "text/jinja/value.h"

typedef enum {
    /* Expressions. */
    NODE_CONSTANT,   /* constant */
    NODE_NAME,       /* name */
    NODE_LIST,       /* [arguments] */
    NODE_TUPLE,      /* (arguments) */
    NODE_MAP,        /* {arguments}, keys and values in turn */
    NODE_ATTRIBUTE,  /* subject.name */
    NODE_SUBSCRIPT,  /* subject[arguments] */
    NODE_SLICE,      /* subject[arguments], which are three */
    NODE_CALL,       /* subject(arguments) */
    NODE_FILTER,     /* subject | name(arguments) */
    NODE_TEST,       /* subject is name(arguments) */
    NODE_KEYWORD,    /* name=subject among arguments; a macro's parameter, with its default or none */
    NODE_NOT,        /* not subject */
    NODE_SIGN,       /* name subject, with + or - */
    NODE_ARITHMETIC, /* subject name arguments */
    NODE_LOGIC,      /* subject name arguments, with `and` or `or` */
    NODE_COMPARISON, /* subject arguments, which are keywords named by their signs */
    NODE_CHOICE,     /* body if condition else otherwise */
    NODE_CAPTURE,    /* the text that the statements of body write */

    /* Statements. */
    NODE_OUTPUT,     /* {{ subject }}, and plain text */
    NODE_IF,         /* if condition: body, else: otherwise */
    NODE_FOR,        /* for arguments in subject if condition: body, else: otherwise */
    NODE_SET,        /* set arguments = subject */
    NODE_MACRO,      /* macro name(arguments): body */
    NODE_GENERATION, /* body */
    NODE_BREAK,
    NODE_CONTINUE,
} node_kind;

struct jinja_node {
    node_kind kind;
    int line;
    text_slice name;
    jinja_value constant;
    jinja_node *subject, *arguments, *condition, *body, *otherwise, *next;
};

/* The first statement, or NULL. The nodes lie in the run's arena, and mean nothing if the run has failed. */
jinja_node *jinja_parse_statements(jinja_run *run, text_slice source);
