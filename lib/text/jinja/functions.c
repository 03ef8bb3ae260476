/* The global functions. */
#include <string.h>
#include <time.h>

#include "text/jinja/evaluate.h"

BUILTIN(raise_exception) {
    text_slice message = jinja_text(run, given[0]);
    return jinja_refuse(run, "the template says: %.*s", SHOWN(message));
}

/* Python's time has no zone here, so %z and %Z are empty. No program sets a locale, so the names are English. */
static void write_time_field(jinja_run *run, text_slice field, const struct tm *time, buffer *out) {
    char format[4] = {0}, text[64], letter = field.text[field.size - 1];
    if (field.size == 1 || !letter || !strchr("aAbBcCdDeFgGhHIjklmMnpPrRStTuUVwWxXyY%fzZ", letter)) {
        jinja_fail(run, "`%.*s` in strftime_now is not supported", SHOWN(field));
    } else if (letter == 'f') {
        jinja_write(run, out, SLICE("000000"));
    } else if (letter != 'z' && letter != 'Z') {
        memcpy(format, field.text, field.size);
        jinja_write(run, out, (text_slice){text, strftime(text, sizeof text, format, time)});
    }
}

BUILTIN(strftime_now) {
    text_slice format = jinja_need_string(run, given[0]);
    struct tm time;
    if (!gmtime_r(&(time_t){run->request->unix_seconds}, &time))
        return jinja_refuse(run, "the time for strftime_now is out of range");
    buffer out = {0};
    for (size_t at = 0, end; at < format.size && !run->failed; at = end) {
        bool is_field = format.text[at] == '%';
        end = MIN(at + 1 + is_field + slice_has_at(format, at, SLICE("%-")), format.size);
        if (is_field)
            write_time_field(run, slice_cut(format, at, end), &time, &out);
        else
            jinja_write(run, &out, slice_cut(format, at, end));
    }
    return jinja_finish(run, &out);
}

BUILTIN(range) {
    bool has_start = jinja_is_given(given[1]);
    int64_t at = has_start ? jinja_need_integer(run, given[0]) : 0, stop = jinja_need_integer(run, given[has_start]);
    int64_t step = jinja_is_given(given[2]) ? jinja_need_integer(run, given[2]) : 1;
    if (step == 0)
        return jinja_refuse(run, "a range cannot have a step of zero");
    jinja_value numbers = jinja_collection(run, VALUE_RANGE);
    while ((step > 0 ? at < stop : at > stop) && !run->failed) {
        if (numbers.list->count == JINJA_RANGE_LIMIT)
            return jinja_refuse(run, "a range has more than %d items", JINJA_RANGE_LIMIT);
        jinja_push(run, numbers.list, jinja_integer(at));
        if (__builtin_add_overflow(at, step, &at))
            break;
    }
    return numbers;
}

static void store_all(jinja_run *run, jinja_list *map, const jinja_list *entries) {
    for (size_t i = 0; i < entries->count && !run->failed; i += 2)
        jinja_store(run, map, entries->items[i], entries->items[i + 1]);
}

static jinja_value gather(jinja_run *run, value_kind kind, const jinja_arguments *arguments) {
    const jinja_list *given = &arguments->positional;
    if (given->count > 1 || (given->count && given->items[0].kind != VALUE_MAP))
        return jinja_refuse(run, "`%s` is supported only with one mapping and named arguments",
                            kind == VALUE_MAP ? "dict" : "namespace");
    jinja_value map = jinja_collection(run, kind);
    if (given->count)
        store_all(run, map.list, given->items[0].list);
    store_all(run, map.list, &arguments->named);
    return map;
}

static jinja_value new_map(jinja_run *run, jinja_value subject __attribute__((unused)),
                           const jinja_arguments *arguments) {
    return gather(run, VALUE_MAP, arguments);
}

static jinja_value new_namespace(jinja_run *run, jinja_value subject __attribute__((unused)),
                                 const jinja_arguments *arguments) {
    return gather(run, VALUE_NAMESPACE, arguments);
}

const jinja_builtin jinja_functions[] = {
    {"raise_exception", raise_exception, {"message"}, .required = 1},
    {"strftime_now", strftime_now, {"format"}, .required = 1},
    {"range", range, {"start", "stop", "step"}, .required = 1},
    {"dict", .apply_any = new_map},
    {"namespace", .apply_any = new_namespace},
    {0},
};
