/* What the parser of statements and the parser of expressions share. */
#pragma once

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

typedef struct {
    jinja_run *run;
    const jinja_lexeme *next;
    bool in_loop; /* break and continue have a loop to act on */
} jinja_parser;

/* After a failure the source seems to end, which stops every loop. */
static inline bool parser_sees_kind(const jinja_parser *parser, lexeme_kind kind) {
    return (parser->run->failed ? LEXEME_END : parser->next->kind) == kind;
}

/* These take a word or a sign. */
static inline bool parser_sees(const jinja_parser *parser, const char *text) {
    return (parser_sees_kind(parser, LEXEME_WORD) || parser_sees_kind(parser, LEXEME_SIGN)) &&
           slice_is(parser->next->text, text);
}

bool parser_accept(jinja_parser *parser, const char *text);
void parser_expect(jinja_parser *parser, const char *text);

text_slice parser_name(jinja_parser *parser);
void parser_fail_expecting(jinja_parser *parser, const char *wanted);
/* On the line of the next lexeme. */
jinja_node *parser_node(jinja_parser *parser, node_kind kind, jinja_node *subject) __attribute__((returns_nonnull));

/* Where an `if` would belong to the statement, `choices` is false. */
jinja_node *parser_expression(jinja_parser *parser, bool choices) __attribute__((returns_nonnull));
/* An expression, or several with commas, which make a tuple. */
jinja_node *parser_expressions(jinja_parser *parser, bool choices) __attribute__((returns_nonnull));
/* One filter without its bar. */
jinja_node *parser_filter(jinja_parser *parser, jinja_node *subject) __attribute__((returns_nonnull));
