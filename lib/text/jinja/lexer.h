/* A template's source to lexemes. Comments, raw blocks and all control of white space end here. */
#pragma once

#include "text/jinja/run.h"

typedef enum {
    LEXEME_END, /* of the source */
    LEXEME_TEXT,
    LEXEME_OUTPUT, /* {{ */
    LEXEME_TAG,    /* {% */
    LEXEME_CLOSE,  /* of either */
    LEXEME_WORD,   /* a name or a keyword */
    LEXEME_SIGN,
    LEXEME_STRING, /* its text has no quotes or escapes */
    LEXEME_INTEGER,
    LEXEME_REAL,
} lexeme_kind;

typedef struct {
    lexeme_kind kind;
    int line;
    text_slice text;
} jinja_lexeme;

typedef VECTOR(jinja_lexeme) lexeme_list;

/* The texts lie in the run's arena. The list ends with LEXEME_END, after a failure too. */
void jinja_lex(jinja_run *run, text_slice source, lexeme_list *out);
