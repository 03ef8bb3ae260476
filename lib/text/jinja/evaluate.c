/* The value of an expression. */
#include "text/jinja/evaluate.h"

jinja_scope *jinja_scope_new(jinja_run *run, jinja_scope *outer) {
    jinja_scope *scope = jinja_allocate(run, sizeof *scope);
    *scope = (jinja_scope){.outer = outer};
    return scope;
}

static jinja_value evaluate_constant(jinja_run *run __attribute__((unused)), jinja_scope *scope __attribute__((unused)),
                                     const jinja_node *node) {
    return node->constant;
}

static jinja_value evaluate_name(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    for (; scope && jinja_spend(run, 1); scope = scope->outer) {
        const jinja_value *found = jinja_find(run, &scope->names, jinja_string(node->name));
        if (found)
            return *found;
    }
    return (jinja_value){.kind = jinja_lookup(jinja_functions, node->name) ? VALUE_FUNCTION : VALUE_UNDEFINED,
                         .text = node->name};
}

static jinja_value evaluate_list(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    jinja_value list = jinja_collection(run, node->kind == NODE_LIST ? VALUE_LIST : VALUE_TUPLE);
    for (const jinja_node *item = node->arguments; item; item = item->next)
        jinja_push(run, list.list, jinja_evaluate(run, scope, item));
    return list;
}

static jinja_value evaluate_map(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    jinja_value map = jinja_collection(run, VALUE_MAP);
    for (const jinja_node *item = node->arguments; item; item = item->next->next) {
        jinja_value key = jinja_evaluate(run, scope, item);
        if (key.kind == VALUE_LIST || key.kind == VALUE_MAP)
            return jinja_misuse(run, key, "a key");
        jinja_store(run, map.list, key, jinja_evaluate(run, scope, item->next));
    }
    return map;
}

static jinja_value evaluate_attribute(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    return jinja_attribute(run, jinja_evaluate(run, scope, node->subject), node->name);
}

static jinja_value evaluate_subscript(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    jinja_value subject = jinja_evaluate(run, scope, node->subject);
    return jinja_subscript(run, subject, jinja_evaluate(run, scope, node->arguments));
}

static jinja_value evaluate_slice(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    jinja_value subject = jinja_evaluate(run, scope, node->subject), bounds[3];
    const jinja_node *bound = node->arguments;
    for (size_t i = 0; i < COUNT(bounds); i++, bound = bound->next)
        bounds[i] = jinja_evaluate(run, scope, bound);
    return jinja_slice(run, subject, bounds);
}

static jinja_arguments evaluate_arguments(jinja_run *run, jinja_scope *scope, const jinja_node *first) {
    jinja_arguments arguments = {0};
    for (const jinja_node *node = first; node; node = node->next) {
        if (node->kind == NODE_KEYWORD)
            jinja_store(run, &arguments.named, jinja_string(node->name), jinja_evaluate(run, scope, node->subject));
        else
            jinja_push(run, &arguments.positional, jinja_evaluate(run, scope, node));
    }
    return arguments;
}

static jinja_value capture(jinja_run *run, jinja_scope *inner, const jinja_node *body) {
    buffer text = {0};
    jinja_execute(run, inner, body, &text);
    return jinja_finish(run, &text);
}

static jinja_value evaluate_capture(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    return capture(run, jinja_scope_new(run, scope), node->body);
}

static jinja_value call_macro(jinja_run *run, jinja_value macro, const jinja_arguments *arguments) {
    const jinja_node *definition = macro.macro.definition;
    jinja_scope *inner = jinja_scope_new(run, macro.macro.scope);
    size_t taken = 0, named = 0;
    for (const jinja_node *parameter = definition->arguments; parameter; parameter = parameter->next) {
        jinja_value name = jinja_string(parameter->name), value = jinja_undefined(parameter->name);
        const jinja_value *by_name = jinja_find(run, &arguments->named, name);
        if (taken < arguments->positional.count) {
            value = arguments->positional.items[taken++];
        } else if (by_name) {
            value = *by_name;
            named++;
        } else if (parameter->subject) {
            value = jinja_evaluate(run, inner, parameter->subject);
        }
        jinja_store(run, &inner->names, name, value);
    }
    if (taken < arguments->positional.count || 2 * named < arguments->named.count)
        return jinja_refuse(run, "the macro `%.*s` gets an argument that it does not name", SHOWN(definition->name));
    return capture(run, inner, definition->body);
}

static jinja_value call_value(jinja_run *run, jinja_value callee, const jinja_arguments *arguments) {
    if (callee.kind == VALUE_MACRO)
        return call_macro(run, callee, arguments);
    if (callee.kind != VALUE_FUNCTION && (callee.kind != VALUE_UNDEFINED || !callee.text.size))
        return jinja_misuse(run, callee, "called");
    const jinja_builtin *function = callee.kind == VALUE_FUNCTION ? jinja_lookup(jinja_functions, callee.text) : NULL;
    if (!function)
        return jinja_refuse(run, "the function `%.*s` is not supported", SHOWN(callee.text));
    return jinja_apply(run, function, jinja_none(), arguments);
}

static jinja_value call_method(jinja_run *run, jinja_value subject, text_slice name, const jinja_arguments *arguments) {
    const jinja_builtin *method = jinja_method(subject, name);
    if (method && !subject.safe)
        return jinja_apply(run, method, subject, arguments);
    jinja_value attribute = jinja_attribute(run, subject, name);
    if (attribute.kind == VALUE_MACRO)
        return call_macro(run, attribute, arguments);
    return jinja_refuse(run, "the method `%.*s` of %s is not supported", SHOWN(name),
                        subject.safe ? "a safe string" : jinja_kind_name(subject));
}

static jinja_value evaluate_call(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    const jinja_node *callee = node->subject;
    bool is_method = callee->kind == NODE_ATTRIBUTE;
    jinja_value subject = jinja_evaluate(run, scope, is_method ? callee->subject : callee);
    jinja_arguments arguments = evaluate_arguments(run, scope, node->arguments);
    return is_method ? call_method(run, subject, callee->name, &arguments) : call_value(run, subject, &arguments);
}

static jinja_value evaluate_filter_or_test(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    jinja_value subject = jinja_evaluate(run, scope, node->subject);
    jinja_arguments arguments = evaluate_arguments(run, scope, node->arguments);
    return node->kind == NODE_FILTER ? jinja_filter(run, node->name, subject, &arguments)
                                     : jinja_boolean(jinja_test(run, node->name, subject, &arguments));
}

static jinja_value evaluate_not(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    return jinja_boolean(!jinja_truth(jinja_evaluate(run, scope, node->subject)));
}

static jinja_value evaluate_sign(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    jinja_value number = jinja_evaluate(run, scope, node->subject);
    if (!jinja_is_number(number))
        return jinja_misuse(run, number, "given a sign");
    return jinja_calculate(run, SLICE("*"), jinja_integer(slice_is(node->name, "-") ? -1 : 1), number);
}

static jinja_value evaluate_arithmetic(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    jinja_value left = jinja_evaluate(run, scope, node->subject);
    return jinja_calculate(run, node->name, left, jinja_evaluate(run, scope, node->arguments));
}

static jinja_value evaluate_logic(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    jinja_value left = jinja_evaluate(run, scope, node->subject);
    return jinja_truth(left) == slice_is(node->name, "or") ? left : jinja_evaluate(run, scope, node->arguments);
}

static jinja_value evaluate_comparison(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    jinja_value left = jinja_evaluate(run, scope, node->subject);
    for (const jinja_node *link = node->arguments; link; link = link->next) {
        jinja_value right = jinja_evaluate(run, scope, link->subject);
        if (!jinja_compare(run, link->name, left, right))
            return jinja_boolean(false);
        left = right;
    }
    return jinja_boolean(true);
}

static jinja_value evaluate_choice(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    bool holds = jinja_truth(jinja_evaluate(run, scope, node->condition));
    return jinja_evaluate(run, scope, holds ? node->body : node->otherwise);
}

static jinja_value (*const evaluators[])(jinja_run *, jinja_scope *, const jinja_node *) = {
    [NODE_CONSTANT] = evaluate_constant,
    [NODE_NAME] = evaluate_name,
    [NODE_LIST] = evaluate_list,
    [NODE_TUPLE] = evaluate_list,
    [NODE_MAP] = evaluate_map,
    [NODE_ATTRIBUTE] = evaluate_attribute,
    [NODE_SUBSCRIPT] = evaluate_subscript,
    [NODE_SLICE] = evaluate_slice,
    [NODE_CALL] = evaluate_call,
    [NODE_FILTER] = evaluate_filter_or_test,
    [NODE_TEST] = evaluate_filter_or_test,
    [NODE_NOT] = evaluate_not,
    [NODE_SIGN] = evaluate_sign,
    [NODE_ARITHMETIC] = evaluate_arithmetic,
    [NODE_LOGIC] = evaluate_logic,
    [NODE_COMPARISON] = evaluate_comparison,
    [NODE_CHOICE] = evaluate_choice,
    [NODE_CAPTURE] = evaluate_capture,
};

jinja_value jinja_evaluate(jinja_run *run, jinja_scope *scope, const jinja_node *expression) {
    if (!jinja_enter(run))
        return jinja_none();
    int outer_line = run->line;
    run->line = expression->line;
    jinja_value value = evaluators[expression->kind](run, scope, expression);
    jinja_pay_to_read(run, value); /* for whatever reads it once */
    run->line = outer_line;
    jinja_leave(run);
    return run->failed ? jinja_none() : value;
}
