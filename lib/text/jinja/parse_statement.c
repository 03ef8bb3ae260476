/* Tags and the blocks between them. A new tag is a function and a row of `tags`. */
#include "base/text.h"
#include "text/jinja/parser.h"

static jinja_node *parse_block(jinja_parser *parser);

static void expect_close(jinja_parser *parser) {
    if (parser_sees_kind(parser, LEXEME_CLOSE))
        parser->next++;
    else
        parser_fail_expecting(parser, "the end of the tag");
}

/* The name of the tag that comes next, or "". */
static text_slice next_tag(const jinja_parser *parser) {
    return parser_sees_kind(parser, LEXEME_TAG) && parser->next[1].kind == LEXEME_WORD ? parser->next[1].text
                                                                                       : SLICE("");
}

static bool accept_tag(jinja_parser *parser, const char *name) {
    bool seen = slice_is(next_tag(parser), name);
    parser->next += seen ? 2 : 0;
    return seen;
}

static void expect_end(jinja_parser *parser, const jinja_node *opened, const char *name) {
    text_slice found = next_tag(parser);
    parser->run->line = found.size ? parser->next->line : opened->line;
    if (accept_tag(parser, name))
        expect_close(parser);
    else if (found.size)
        jinja_fail(parser->run, "expected `%s`, not `%.*s`", name, SHOWN(found));
    else
        jinja_fail(parser->run, "`%s` is missing", name);
}

/* The rest of the present tag, and the block after it. */
static jinja_node *parse_body(jinja_parser *parser, bool in_loop) {
    bool was_in_loop = parser->in_loop;
    parser_accept(parser, ":");
    expect_close(parser);
    parser->in_loop = in_loop;
    jinja_node *body = parse_block(parser);
    parser->in_loop = was_in_loop;
    return body;
}

static jinja_node *parse_branch(jinja_parser *parser) {
    jinja_node *node = parser_node(parser, NODE_IF, NULL);
    node->condition = parser_expressions(parser, false);
    node->body = parse_body(parser, parser->in_loop);
    return node;
}

static jinja_node *parse_if(jinja_parser *parser) {
    jinja_node *node = parse_branch(parser), *last = node;
    while (accept_tag(parser, "elif"))
        last = last->otherwise = parse_branch(parser);
    if (accept_tag(parser, "else"))
        last->otherwise = parse_body(parser, parser->in_loop);
    expect_end(parser, node, "endif");
    return node;
}

static jinja_node *parse_targets(jinja_parser *parser);

static jinja_node *parse_target(jinja_parser *parser) {
    if (parser_accept(parser, "(") && jinja_enter(parser->run)) {
        jinja_node *inner = parse_targets(parser);
        parser_expect(parser, ")");
        jinja_leave(parser->run);
        return inner;
    }
    jinja_node *node = parser_node(parser, NODE_NAME, NULL);
    node->name = parser_name(parser);
    if (parser_accept(parser, ".")) {
        node = parser_node(parser, NODE_ATTRIBUTE, node);
        node->name = parser_name(parser);
    }
    return node;
}

/* What is assigned to: a name, a namespace's attribute, or a tuple of these. */
static jinja_node *parse_targets(jinja_parser *parser) {
    jinja_node *last = parse_target(parser);
    if (!parser_sees(parser, ","))
        return last;
    jinja_node *tuple = parser_node(parser, NODE_TUPLE, NULL);
    tuple->arguments = last;
    while (parser_accept(parser, ",") && !parser_sees(parser, ")"))
        last = last->next = parse_target(parser);
    return tuple;
}

static jinja_node *parse_for(jinja_parser *parser) {
    jinja_node *node = parser_node(parser, NODE_FOR, NULL);
    node->arguments = parse_targets(parser);
    parser_expect(parser, "in");
    node->subject = parser_expressions(parser, false);
    if (parser_accept(parser, "if"))
        node->condition = parser_expression(parser, true);
    if (parser_sees(parser, "recursive"))
        jinja_fail(parser->run, "a `recursive` loop is not supported");
    node->body = parse_body(parser, true);
    if (accept_tag(parser, "else"))
        node->otherwise = parse_body(parser, parser->in_loop);
    expect_end(parser, node, "endfor");
    return node;
}

/* The text of a block, passed through the filters that its tag names. */
static jinja_node *parse_capture(jinja_parser *parser, bool starts_with_filter, const char *end) {
    jinja_node *capture = parser_node(parser, NODE_CAPTURE, NULL);
    jinja_node *node = starts_with_filter ? parser_filter(parser, capture) : capture;
    while (parser_accept(parser, "|"))
        node = parser_filter(parser, node);
    capture->body = parse_body(parser, false);
    expect_end(parser, capture, end);
    return node;
}

static jinja_node *parse_set(jinja_parser *parser) {
    jinja_node *node = parser_node(parser, NODE_SET, NULL);
    node->arguments = parse_targets(parser);
    if (parser_accept(parser, "=")) {
        node->subject = parser_expressions(parser, true);
        expect_close(parser);
    } else {
        node->subject = parse_capture(parser, false, "endset");
    }
    return node;
}

static jinja_node *parse_filter_block(jinja_parser *parser) {
    return parser_node(parser, NODE_OUTPUT, parse_capture(parser, true, "endfilter"));
}

static jinja_node *parse_macro(jinja_parser *parser) {
    jinja_node *node = parser_node(parser, NODE_MACRO, NULL);
    node->name = parser_name(parser);
    parser_expect(parser, "(");
    for (jinja_node **end = &node->arguments; !parser->run->failed && !parser_accept(parser, ")");
         end = &(*end)->next) {
        if (node->arguments)
            parser_expect(parser, ",");
        *end = parser_node(parser, NODE_KEYWORD, NULL);
        (*end)->name = parser_name(parser);
        if (parser_accept(parser, "="))
            (*end)->subject = parser_expression(parser, true);
    }
    node->body = parse_body(parser, false);
    expect_end(parser, node, "endmacro");
    return node;
}

static jinja_node *parse_generation(jinja_parser *parser) {
    jinja_node *node = parser_node(parser, NODE_GENERATION, NULL);
    node->body = parse_body(parser, false);
    expect_end(parser, node, "endgeneration");
    return node;
}

static jinja_node *parse_loop_control(jinja_parser *parser) {
    text_slice name = parser->next[-1].text;
    jinja_node *node = parser_node(parser, slice_is(name, "break") ? NODE_BREAK : NODE_CONTINUE, NULL);
    if (!parser->in_loop)
        jinja_fail(parser->run, "`%.*s` is supported only directly inside a loop", SHOWN(name));
    expect_close(parser);
    return node;
}

static const struct {
    const char *name;
    jinja_node *(*parse)(jinja_parser *parser);
} tags[] = {
    {"if", parse_if},
    {"for", parse_for},
    {"set", parse_set},
    {"macro", parse_macro},
    {"filter", parse_filter_block},
    {"generation", parse_generation},
    {"break", parse_loop_control},
    {"continue", parse_loop_control},
};

static jinja_node *parse_statement(jinja_parser *parser) {
    for (size_t i = 0; i < COUNT(tags); i++)
        if (accept_tag(parser, tags[i].name))
            return tags[i].parse(parser);
    jinja_node *node = parser_node(parser, NODE_OUTPUT, NULL);
    const jinja_lexeme *first = parser->next++;
    if (first->kind == LEXEME_TEXT) {
        node->subject = parser_node(parser, NODE_CONSTANT, NULL);
        node->subject->constant = jinja_string(first->text);
    } else if (first->kind == LEXEME_OUTPUT) {
        node->subject = parser_expressions(parser, true);
        expect_close(parser);
    } else {
        text_slice name = parser_name(parser);
        jinja_fail(parser->run, "the tag `%.*s` is not supported", SHOWN(name));
    }
    return node;
}

static bool sees_block_end(const jinja_parser *parser) {
    text_slice tag = next_tag(parser);
    return parser_sees_kind(parser, LEXEME_END) || slice_has_at(tag, 0, SLICE("end")) || slice_is(tag, "elif") ||
           slice_is(tag, "else");
}

static jinja_node *parse_block(jinja_parser *parser) {
    jinja_node *first = NULL;
    if (!jinja_enter(parser->run))
        return NULL;
    for (jinja_node **end = &first; !sees_block_end(parser); end = &(*end)->next)
        *end = parse_statement(parser);
    jinja_leave(parser->run);
    return first;
}

jinja_node *jinja_parse_statements(jinja_run *run, text_slice source) {
    lexeme_list lexemes = {0};
    jinja_lex(run, source, &lexemes);
    jinja_parser parser = {.run = run, .next = lexemes.items};
    jinja_node *first = parse_block(&parser);
    if (!parser_sees_kind(&parser, LEXEME_END)) {
        run->line = parser.next->line;
        jinja_fail(run, "`%.*s` belongs to no block", SHOWN(next_tag(&parser)));
    }
    free(lexemes.items);
    return first;
}
