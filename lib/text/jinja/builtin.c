/* Finds a filter, test or method by its name, and matches arguments to its parameters. */
#include "text/jinja/evaluate.h"

const jinja_builtin *jinja_lookup(const jinja_builtin *table, text_slice name) {
    for (; name.size && table->name; table++)
        if (table->name[0] == name.text[0] && slice_is(name, table->name))
            return table;
    return NULL;
}

const jinja_builtin *jinja_method(jinja_value subject, text_slice name) {
    if (subject.kind == VALUE_STRING)
        return jinja_lookup(jinja_string_methods, name);
    return subject.kind == VALUE_MAP ? jinja_lookup(jinja_map_methods, name) : NULL;
}

static void bind_named(jinja_run *run, const jinja_builtin *builtin, const jinja_list *named, jinja_value *given) {
    for (size_t i = 0; i < named->count; i += 2) {
        text_slice name = named->items[i].text;
        size_t place = 0;
        while (place < JINJA_PARAMETER_LIMIT &&
               !(builtin->parameters[place] && slice_is(name, builtin->parameters[place])))
            place++;
        if (place == JINJA_PARAMETER_LIMIT)
            jinja_fail(run, "the argument `%.*s` of `%s` is not supported", SHOWN(name), builtin->name);
        else if (jinja_is_given(given[place]))
            jinja_fail(run, "`%s` gets `%.*s` twice", builtin->name, SHOWN(name));
        else
            given[place] = named->items[i + 1];
    }
}

jinja_value jinja_apply(jinja_run *run, const jinja_builtin *builtin, jinja_value subject,
                        const jinja_arguments *arguments) {
    jinja_value given[JINJA_PARAMETER_LIMIT] = {0};
    if (!builtin->apply_any) {
        for (size_t i = 0; i < arguments->positional.count; i++) {
            if (i == JINJA_PARAMETER_LIMIT || !builtin->parameters[i])
                return jinja_refuse(run, "`%s` with %zu arguments is not supported", builtin->name,
                                    arguments->positional.count);
            given[i] = arguments->positional.items[i];
        }
        bind_named(run, builtin, &arguments->named, given);
    }
    for (size_t i = 0; i < builtin->required; i++)
        if (!jinja_is_given(given[i]))
            return jinja_refuse(run, "`%s` needs the argument `%s`", builtin->name, builtin->parameters[i]);
    /* map and select come here for each item, with arguments that were paid for only once. */
    for (size_t i = 0; i < JINJA_PARAMETER_LIMIT; i++)
        jinja_pay_to_read(run, given[i]);
    jinja_pay_to_read(run, subject);
    if (!jinja_enter(run)) /* which bounds the filters that call filters */
        return jinja_none();
    jinja_value result =
        builtin->apply_any ? builtin->apply_any(run, subject, arguments) : builtin->apply(run, subject, given);
    jinja_leave(run);
    return result;
}

jinja_value jinja_filter(jinja_run *run, text_slice name, jinja_value subject, const jinja_arguments *arguments) {
    const jinja_builtin *filter = jinja_lookup(jinja_string_filters, name);
    if (filter && subject.safe && !slice_is(name, "trim"))
        return jinja_refuse(run, "the filter `%.*s` on a safe string is not supported", SHOWN(name));
    if (filter && subject.kind != VALUE_STRING)
        subject = jinja_string(jinja_text(run, subject));
    filter = filter ? filter : jinja_lookup(jinja_value_filters, name);
    filter = filter ? filter : jinja_lookup(jinja_sequence_filters, name);
    if (!filter)
        return jinja_refuse(run, "the filter `%.*s` is not supported", SHOWN(name));
    return jinja_apply(run, filter, subject, arguments);
}

bool jinja_test(jinja_run *run, text_slice name, jinja_value subject, const jinja_arguments *arguments) {
    const jinja_builtin *test = jinja_lookup(jinja_tests, name);
    if (!test)
        jinja_fail(run, "the test `%.*s` is not supported", SHOWN(name));
    return test && jinja_truth(jinja_apply(run, test, subject, arguments));
}
