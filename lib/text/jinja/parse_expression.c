/* Expressions, by recursive descent with Jinja's precedence, which is not Python's: a filter binds tighter than any
 * operator, ~ lies between + and *, and ** goes from the left. */
#include <errno.h>
#include <stdio.h>

#include "text/jinja/parser.h"

bool parser_accept(jinja_parser *parser, const char *text) {
    bool seen = parser_sees(parser, text);
    parser->next += seen;
    return seen;
}

void parser_fail_expecting(jinja_parser *parser, const char *wanted) {
    const jinja_lexeme *found = parser->next;
    parser->run->line = found->line;
    if (found->kind == LEXEME_END || found->kind == LEXEME_STRING)
        jinja_fail(parser->run, "expected %s, not %s", wanted, found->kind == LEXEME_END ? "the end" : "a string");
    else
        jinja_fail(parser->run, "expected %s, not `%.*s`", wanted, SHOWN(found->text));
}

void parser_expect(jinja_parser *parser, const char *text) {
    if (parser_accept(parser, text))
        return;
    char wanted[16];
    snprintf(wanted, sizeof wanted, "`%s`", text);
    parser_fail_expecting(parser, wanted);
}

text_slice parser_name(jinja_parser *parser) {
    if (parser_sees_kind(parser, LEXEME_WORD))
        return parser->next++->text;
    parser_fail_expecting(parser, "a name");
    return SLICE("");
}

jinja_node *parser_node(jinja_parser *parser, node_kind kind, jinja_node *subject) {
    jinja_node *node = jinja_allocate(parser->run, sizeof *node);
    *node = (jinja_node){.kind = kind, .line = parser->next->line, .subject = subject};
    parser->run->line = node->line;
    return node;
}

static jinja_node *constant(jinja_parser *parser, jinja_value value) {
    jinja_node *node = parser_node(parser, NODE_CONSTANT, NULL);
    node->constant = value;
    return node;
}

static jinja_node *parse_number(jinja_parser *parser) {
    jinja_node *node = constant(parser, jinja_none());
    const jinja_lexeme *number = parser->next++;
    buffer digits = {0};
    buffer_append(&digits, "", 0);
    for (size_t at = 0; at < number->text.size; at++)
        buffer_append(&digits, number->text.text + at, number->text.text[at] != '_');
    errno = 0;
    node->constant = number->kind == LEXEME_REAL ? jinja_real(strtod(digits.items, NULL))
                                                 : jinja_integer(strtoll(digits.items, NULL, 10));
    if (errno && number->kind == LEXEME_INTEGER)
        jinja_fail(parser->run, "an integer beyond 64 bits is not supported");
    free(digits.items);
    return node;
}

static jinja_node *parse_strings(jinja_parser *parser) {
    jinja_node *node = constant(parser, jinja_none());
    buffer text = {0};
    while (parser_sees_kind(parser, LEXEME_STRING))
        jinja_write(parser->run, &text, parser->next++->text);
    node->constant = jinja_finish(parser->run, &text);
    return node;
}

static jinja_node *parse_word(jinja_parser *parser) {
    if (parser_accept(parser, "true") || parser_accept(parser, "True"))
        return constant(parser, jinja_boolean(true));
    if (parser_accept(parser, "false") || parser_accept(parser, "False"))
        return constant(parser, jinja_boolean(false));
    if (parser_accept(parser, "none") || parser_accept(parser, "None"))
        return constant(parser, jinja_none());
    jinja_node *node = parser_node(parser, NODE_NAME, NULL);
    node->name = parser_name(parser);
    return node;
}

/* Whether another item comes before `close`, which is taken if not. A comma may follow the last. */
static bool has_item(jinja_parser *parser, bool is_first, const char *close) {
    if ((is_first || parser_accept(parser, ",")) && !parser_sees(parser, close))
        return !parser->run->failed;
    parser_expect(parser, close);
    return false;
}

static jinja_node *parse_collection(jinja_parser *parser, node_kind kind, const char *close) {
    jinja_node *node = parser_node(parser, kind, NULL);
    for (jinja_node **end = &node->arguments; has_item(parser, end == &node->arguments, close); end = &(*end)->next) {
        *end = parser_expression(parser, true);
        if (kind == NODE_MAP) {
            parser_expect(parser, ":");
            end = &(*end)->next;
            *end = parser_expression(parser, true);
        }
    }
    return node;
}

static jinja_node *parse_primary(jinja_parser *parser) {
    if (parser_sees_kind(parser, LEXEME_WORD))
        return parse_word(parser);
    if (parser_sees_kind(parser, LEXEME_STRING))
        return parse_strings(parser);
    if (parser_sees_kind(parser, LEXEME_INTEGER) || parser_sees_kind(parser, LEXEME_REAL))
        return parse_number(parser);
    if (parser_accept(parser, "["))
        return parse_collection(parser, NODE_LIST, "]");
    if (parser_accept(parser, "{"))
        return parse_collection(parser, NODE_MAP, "}");
    if (!parser_accept(parser, "(")) {
        parser_fail_expecting(parser, "an expression");
        return constant(parser, jinja_none());
    }
    jinja_node *node =
        parser_sees(parser, ")") ? parser_node(parser, NODE_TUPLE, NULL) : parser_expressions(parser, true);
    parser_expect(parser, ")");
    return node;
}

static jinja_node *parse_argument(jinja_parser *parser, bool follows_keyword) {
    if (parser_sees(parser, "*") || parser_sees(parser, "**"))
        jinja_fail(parser->run, "unpacking arguments with `%.*s` is not supported", SHOWN(parser->next->text));
    if (!parser_sees_kind(parser, LEXEME_WORD) || parser->next[1].kind != LEXEME_SIGN ||
        !slice_is(parser->next[1].text, "=")) {
        if (follows_keyword)
            parser_fail_expecting(parser, "a named argument");
        return parser_expression(parser, true);
    }
    jinja_node *node = parser_node(parser, NODE_KEYWORD, NULL);
    node->name = parser_name(parser);
    parser_expect(parser, "=");
    node->subject = parser_expression(parser, true);
    return node;
}

/* After the opening bracket. */
static jinja_node *parse_arguments(jinja_parser *parser) {
    jinja_node *first = NULL;
    bool follows_keyword = false;
    for (jinja_node **end = &first; has_item(parser, end == &first, ")"); end = &(*end)->next) {
        *end = parse_argument(parser, follows_keyword);
        follows_keyword = (*end)->kind == NODE_KEYWORD;
    }
    return first;
}

static jinja_node *parse_call(jinja_parser *parser, jinja_node *subject) {
    jinja_node *node = parser_node(parser, NODE_CALL, subject);
    node->arguments = parse_arguments(parser);
    return node;
}

static jinja_node *parse_bound(jinja_parser *parser, bool may_be_there) {
    bool is_there = may_be_there && !parser_sees(parser, ":") && !parser_sees(parser, "]");
    return is_there ? parser_expression(parser, true) : constant(parser, jinja_none());
}

static jinja_node *parse_subscript(jinja_parser *parser, jinja_node *subject) {
    jinja_node *node = parser_node(parser, NODE_SUBSCRIPT, subject);
    node->arguments = parser_sees(parser, ":") ? constant(parser, jinja_none()) : parser_expression(parser, true);
    if (parser_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        node->arguments->next = parse_bound(parser, true);
        node->arguments->next->next = parse_bound(parser, parser_accept(parser, ":"));
    }
    parser_expect(parser, "]");
    return node;
}

static jinja_node *parse_attribute(jinja_parser *parser, jinja_node *subject) {
    bool is_index = parser_sees_kind(parser, LEXEME_INTEGER);
    jinja_node *node = parser_node(parser, is_index ? NODE_SUBSCRIPT : NODE_ATTRIBUTE, subject);
    if (is_index)
        node->arguments = parse_number(parser);
    else
        node->name = parser_name(parser);
    return node;
}

static jinja_node *parse_postfix(jinja_parser *parser, jinja_node *node) {
    for (;;) {
        if (parser_accept(parser, "."))
            node = parse_attribute(parser, node);
        else if (parser_accept(parser, "["))
            node = parse_subscript(parser, node);
        else if (parser_accept(parser, "("))
            node = parse_call(parser, node);
        else
            return node;
    }
}

jinja_node *parser_filter(jinja_parser *parser, jinja_node *subject) {
    jinja_node *node = parser_node(parser, NODE_FILTER, subject);
    node->name = parser_name(parser);
    if (parser_accept(parser, "("))
        node->arguments = parse_arguments(parser);
    return node;
}

/* A test may take one argument without brackets, as in `is divisibleby 3`. */
static bool sees_bare_argument(const jinja_parser *parser) {
    if (parser_sees_kind(parser, LEXEME_WORD))
        return !parser_sees(parser, "else") && !parser_sees(parser, "or") && !parser_sees(parser, "and");
    return parser_sees_kind(parser, LEXEME_STRING) || parser_sees_kind(parser, LEXEME_INTEGER) ||
           parser_sees_kind(parser, LEXEME_REAL) || parser_sees(parser, "[") || parser_sees(parser, "{");
}

static jinja_node *parse_test(jinja_parser *parser, jinja_node *subject) {
    bool negated = parser_accept(parser, "not");
    jinja_node *node = parser_node(parser, NODE_TEST, subject);
    node->name = parser_name(parser);
    if (parser_accept(parser, "("))
        node->arguments = parse_arguments(parser);
    else if (sees_bare_argument(parser))
        node->arguments = parse_postfix(parser, parse_primary(parser));
    return negated ? parser_node(parser, NODE_NOT, node) : node;
}

static jinja_node *parse_signed(jinja_parser *parser) {
    if (!(parser_sees(parser, "-") || parser_sees(parser, "+")) || !jinja_enter(parser->run))
        return parse_postfix(parser, parse_primary(parser));
    jinja_node *node = parser_node(parser, NODE_SIGN, NULL);
    node->name = parser->next++->text;
    node->subject = parse_signed(parser);
    jinja_leave(parser->run);
    return node;
}

static jinja_node *parse_filtered(jinja_parser *parser) {
    jinja_node *node = parse_signed(parser);
    for (;;) {
        if (parser_accept(parser, "|"))
            node = parser_filter(parser, node);
        else if (parser_accept(parser, "is"))
            node = parse_test(parser, node);
        else if (parser_accept(parser, "("))
            node = parse_call(parser, node);
        else
            return node;
    }
}

static bool sees_any(const jinja_parser *parser, const char *const *signs) {
    while (*signs && !parser_sees(parser, *signs))
        signs++;
    return *signs;
}

static jinja_node *parse_arithmetic(jinja_parser *parser, size_t level) {
    static const char *const levels[][5] = {{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
    if (level == COUNT(levels))
        return parse_filtered(parser);
    jinja_node *node = parse_arithmetic(parser, level + 1);
    while (sees_any(parser, levels[level])) {
        node = parser_node(parser, NODE_ARITHMETIC, node);
        node->name = parser->next++->text;
        node->arguments = parse_arithmetic(parser, level + 1);
    }
    return node;
}

static jinja_node *parse_comparison(jinja_parser *parser) {
    static const char *const signs[] = {"==", "!=", "<", "<=", ">", ">=", "in", "not", NULL};
    jinja_node *node = parse_arithmetic(parser, 0);
    if (sees_any(parser, signs))
        node = parser_node(parser, NODE_COMPARISON, node);
    for (jinja_node **end = &node->arguments; sees_any(parser, signs); end = &(*end)->next) {
        *end = parser_node(parser, NODE_KEYWORD, NULL);
        (*end)->name = parser->next++->text;
        if (slice_is((*end)->name, "not"))
            parser_expect(parser, "in");
        (*end)->subject = parse_arithmetic(parser, 0);
    }
    return node;
}

static jinja_node *parse_not(jinja_parser *parser) {
    if (!parser_accept(parser, "not") || !jinja_enter(parser->run))
        return parse_comparison(parser);
    jinja_node *node = parser_node(parser, NODE_NOT, parse_not(parser));
    jinja_leave(parser->run);
    return node;
}

static jinja_node *parse_logic(jinja_parser *parser, bool is_or) {
    jinja_node *node = is_or ? parse_logic(parser, false) : parse_not(parser);
    while (parser_sees(parser, is_or ? "or" : "and")) {
        node = parser_node(parser, NODE_LOGIC, node);
        node->name = parser->next++->text;
        node->arguments = is_or ? parse_logic(parser, false) : parse_not(parser);
    }
    return node;
}

jinja_node *parser_expression(jinja_parser *parser, bool choices) {
    if (!jinja_enter(parser->run))
        return constant(parser, jinja_none());
    jinja_node *node = parse_logic(parser, true);
    while (choices && parser_accept(parser, "if")) {
        jinja_node *choice = parser_node(parser, NODE_CHOICE, NULL);
        choice->body = node;
        choice->condition = parse_logic(parser, true);
        choice->otherwise = parser_accept(parser, "else") ? parser_expression(parser, true)
                                                          : constant(parser, jinja_undefined(SLICE("")));
        node = choice;
    }
    jinja_leave(parser->run);
    return node;
}

jinja_node *parser_expressions(jinja_parser *parser, bool choices) {
    jinja_node *last = parser_expression(parser, choices);
    if (!parser_sees(parser, ","))
        return last;
    jinja_node *tuple = parser_node(parser, NODE_TUPLE, NULL);
    tuple->arguments = last;
    while (parser_accept(parser, ",") && !parser_sees(parser, ")") && !parser_sees_kind(parser, LEXEME_CLOSE))
        last = last->next = parser_expression(parser, choices);
    return tuple;
}
