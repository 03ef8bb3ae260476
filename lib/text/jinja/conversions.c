/* The filters that turn any value into another kind. */
#include <math.h>
#include <string.h>

#include "text/jinja/evaluate.h"

BUILTIN(or_default) {
    if (subject.kind != VALUE_UNDEFINED && (!jinja_truth(given[1]) || jinja_truth(subject)))
        return subject;
    return jinja_is_given(given[0]) ? given[0] : jinja_string(SLICE(""));
}

BUILTIN(to_string) {
    return subject.kind == VALUE_STRING ? subject : jinja_string(jinja_text(run, subject));
}

BUILTIN(to_safe) {
    return (jinja_value){.kind = VALUE_STRING, .safe = true, .text = jinja_text(run, subject)};
}

BUILTIN(to_escaped) {
    return jinja_escape(run, subject);
}

/* A decimal number between white space, or none. */
static jinja_value read_number(text_slice text) {
    text.size = slice_trimmed_size(text);
    text = slice_cut(text, slice_skip_spaces(text, 0), text.size);
    buffer copy = {0};
    buffer_append(&copy, text.text, text.size);
    char *whole_end, *real_end;
    int64_t whole = strtoll(copy.items, &whole_end, 10);
    double real = strtod(copy.items, &real_end);
    bool is_real = text.size && real_end == copy.items + text.size && !strpbrk(copy.items, "xX(");
    bool is_whole = is_real && whole_end == real_end && whole != INT64_MAX && whole != INT64_MIN;
    free(copy.items);
    return is_whole ? jinja_integer(whole) : is_real ? jinja_real(real) : jinja_none();
}

static jinja_value as_number(jinja_run *run, jinja_value value) {
    if (value.kind == VALUE_UNDEFINED)
        return jinja_misuse(run, value, "read as a number");
    return value.kind == VALUE_STRING ? read_number(value.text) : value;
}

BUILTIN(to_integer) {
    jinja_value number = as_number(run, subject);
    if (jinja_is_whole(number))
        return jinja_integer(number.integer);
    if (number.kind != VALUE_REAL || !isfinite(number.real))
        return jinja_is_given(given[0]) ? given[0] : jinja_integer(0);
    return fabs(number.real) < 0x1p63 ? jinja_integer((int64_t)number.real)
                                      : jinja_refuse(run, "an integer beyond 64 bits is not supported");
}

BUILTIN(to_real) {
    jinja_value number = as_number(run, subject);
    if (jinja_is_number(number))
        return jinja_real(jinja_as_real(number));
    return jinja_is_given(given[0]) ? given[0] : jinja_real(0);
}

BUILTIN(to_absolute) {
    if (subject.kind == VALUE_REAL)
        return jinja_real(fabs(subject.real));
    return jinja_calculate(run, SLICE("*"), subject, jinja_integer(jinja_need_integer(run, subject) < 0 ? -1 : 1));
}

/* That of transformers: Python's json.dumps with these four arguments, and no escapes for HTML. */
BUILTIN(to_json) {
    json_style style = {.ascii_only = jinja_truth(given[0]),
                        .indents = jinja_is_set(given[1]),
                        .sort_keys = jinja_truth(given[3]),
                        .after_item = jinja_is_set(given[1]) ? SLICE(",") : SLICE(", "),
                        .after_key = SLICE(": ")};
    if (style.indents)
        style.indent = jinja_need_string(
            run, given[1].kind == VALUE_STRING ? given[1]
                                               : jinja_calculate(run, SLICE("*"), jinja_string(SLICE(" ")), given[1]));
    if (jinja_is_set(given[2])) {
        jinja_list separators = jinja_items(run, given[2]);
        if (separators.count != 2)
            return jinja_refuse(run, "`tojson` needs two separators");
        style.after_item = jinja_need_string(run, separators.items[0]);
        style.after_key = jinja_need_string(run, separators.items[1]);
    }
    buffer out = {0};
    jinja_print_json(run, subject, &style, &out);
    return jinja_finish(run, &out);
}

const jinja_builtin jinja_value_filters[] = {
    {"tojson", to_json, .parameters = {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"default", or_default, .parameters = {"default_value", "boolean"}},
    {"d", or_default, .parameters = {"default_value", "boolean"}},
    {"string", .apply = to_string},
    {"safe", .apply = to_safe},
    {"escape", .apply = to_escaped},
    {"e", .apply = to_escaped},
    {"int", to_integer, .parameters = {"default"}},
    {"float", to_real, .parameters = {"default"}},
    {"abs", .apply = to_absolute},
    {0},
};
