/* Attributes, subscripts and slices. As in Jinja, a.b seeks a method before a key and a["b"] a key before a method;
 * what is not there is undefined, and only looking into that is a failure. */
#include "text/jinja/evaluate.h"

static jinja_value attribute_or_key(jinja_run *run, jinja_value subject, text_slice name) {
    if (subject.kind == VALUE_LOOP)
        return jinja_loop_attribute(run, subject.loop, name);
    bool has_keys = subject.kind == VALUE_MAP || subject.kind == VALUE_NAMESPACE;
    const jinja_value *found = has_keys ? jinja_find(run, subject.list, jinja_string(name)) : NULL;
    return found ? *found : jinja_undefined(name);
}

jinja_value jinja_attribute(jinja_run *run, jinja_value subject, text_slice name) {
    if (subject.kind == VALUE_UNDEFINED)
        return jinja_misuse(run, subject, "looked into");
    if (jinja_method(subject, name))
        return (jinja_value){.kind = VALUE_FUNCTION, .text = name};
    return attribute_or_key(run, subject, name);
}

static size_t character_offset(text_slice text, int64_t index) {
    size_t at = 0;
    while (index-- > 0)
        unicode_next(text.text, &at);
    return at;
}

static int64_t length_of(jinja_value subject) {
    return (int64_t)(subject.kind == VALUE_STRING ? jinja_characters(subject.text) : subject.list->count);
}

static jinja_value substring(jinja_value string, int64_t start, int64_t end) {
    string.text = slice_cut(string.text, character_offset(string.text, start), character_offset(string.text, end));
    return string;
}

static jinja_value item_at(jinja_value subject, int64_t index) {
    int64_t length = length_of(subject);
    if (index < -length || index >= length)
        return jinja_undefined(SLICE("an item past the end"));
    index += index < 0 ? length : 0;
    return subject.kind == VALUE_STRING ? substring(subject, index, index + 1) : subject.list->items[index];
}

jinja_value jinja_subscript(jinja_run *run, jinja_value subject, jinja_value key) {
    const jinja_value *found = subject.kind == VALUE_MAP ? jinja_find(run, subject.list, key) : NULL;
    if (found)
        return *found;
    if (jinja_is_whole(key) && (subject.kind == VALUE_STRING || jinja_has_indexes(subject)))
        return item_at(subject, key.integer);
    return jinja_attribute(run, subject, key.kind == VALUE_STRING ? key.text : SLICE(""));
}

static int64_t settle_bound(jinja_run *run, jinja_value bound, int64_t fallback, int64_t length, bool backward) {
    if (bound.kind == VALUE_NONE)
        return fallback;
    int64_t index = jinja_need_integer(run, bound);
    index += index < 0 ? length : 0;
    return MIN(MAX(index, backward ? -1 : 0), length - backward);
}

jinja_value jinja_slice(jinja_run *run, jinja_value subject, const jinja_value bounds[3]) {
    if (subject.kind != VALUE_STRING && !jinja_has_indexes(subject))
        return jinja_misuse(run, subject, "sliced");
    int64_t length = length_of(subject), step = bounds[2].kind == VALUE_NONE ? 1 : jinja_need_integer(run, bounds[2]);
    if (step == 0)
        return jinja_refuse(run, "a slice cannot have a step of zero");
    step = MAX(MIN(step, length + 1), -length - 1);
    int64_t start = settle_bound(run, bounds[0], step < 0 ? length - 1 : 0, length, step < 0);
    int64_t end = settle_bound(run, bounds[1], step < 0 ? -1 : length, length, step < 0);
    if (subject.kind == VALUE_STRING && step == 1)
        return substring(subject, start, MAX(start, end));
    jinja_list items = jinja_items(run, subject);
    jinja_value part = jinja_collection(run, subject.kind == VALUE_STRING ? VALUE_LIST : subject.kind);
    for (int64_t at = start; (step < 0 ? at > end : at < end) && !run->failed; at += step)
        jinja_push(run, part.list, items.items[at]);
    return subject.kind == VALUE_STRING ? jinja_filter(run, SLICE("join"), part, &(jinja_arguments){0}) : part;
}
