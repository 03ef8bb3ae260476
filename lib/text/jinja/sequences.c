/* The filters of sequences and mappings, and the methods of mappings. */
#include <string.h>

#include "text/jinja/evaluate.h"

static jinja_value collect(jinja_run *run, value_kind kind, jinja_list items) {
    jinja_value collection = jinja_collection(run, kind);
    *collection.list = (jinja_list){.items = items.items, .count = items.count, .origin = -1};
    return collection;
}

static jinja_value path_step(text_slice step) {
    int64_t index = 0;
    for (size_t at = 0; at < step.size; at++) {
        if (step.text[at] < '0' || step.text[at] > '9' || at > 17)
            return jinja_string(step);
        index = index * 10 + (step.text[at] - '0');
    }
    return step.size ? jinja_integer(index) : jinja_string(step);
}

/* An index into a string costs a pass over it. */
static jinja_value look_into(jinja_run *run, jinja_value item, jinja_value key) {
    jinja_pay_to_read(run, item);
    return jinja_subscript(run, item, key);
}

/* `path` is unset, an index, or steps such as "function.name". `fallback`, if set, replaces each that is undefined. */
static jinja_value follow(jinja_run *run, jinja_value item, jinja_value path, jinja_value fallback) {
    if (path.kind != VALUE_STRING)
        return jinja_is_set(path) ? look_into(run, item, path) : item;
    for (size_t start = 0, end; start <= path.text.size && !run->failed; start = end + 1) {
        const char *dot = memchr(path.text.text + start, '.', path.text.size - start);
        end = dot ? (size_t)(dot - path.text.text) : path.text.size;
        jinja_spend(run, 1 + (end - start) / JINJA_STEP_BYTES);
        item = look_into(run, item, path_step(slice_cut(path.text, start, end)));
        if (item.kind == VALUE_UNDEFINED && jinja_is_set(fallback))
            item = fallback;
    }
    return item;
}

static jinja_list follow_each(jinja_run *run, jinja_list items, jinja_value path, jinja_value fallback) {
    jinja_list found = {0};
    for (size_t i = 0; i < items.count && !run->failed; i++)
        jinja_push(run, &found, follow(run, items.items[i], path, fallback));
    return found;
}

/* What the items are compared by. */
static jinja_list keys_of(jinja_run *run, jinja_list items, jinja_value path, jinja_value case_sensitive) {
    jinja_list keys = follow_each(run, items, path, jinja_none());
    for (size_t i = 0; i < keys.count && !jinja_truth(case_sensitive); i++)
        if (keys.items[i].kind == VALUE_STRING)
            keys.items[i] = jinja_filter(run, SLICE("lower"), jinja_string(keys.items[i].text), &(jinja_arguments){0});
    return keys;
}

/* By insertion: a template sorts a tool's parameters, and a long list runs out of steps. */
void jinja_sort(jinja_run *run, jinja_list items, jinja_list keys, bool reverse) {
    for (size_t i = 1; i < MIN(items.count, keys.count) && !run->failed; i++) {
        jinja_value item = items.items[i], key = keys.items[i];
        size_t at = i;
        for (; at && jinja_spend(run, 1) &&
               jinja_compare(run, reverse ? SLICE(">") : SLICE("<"), key, keys.items[at - 1]);
             at--) {
            items.items[at] = items.items[at - 1];
            keys.items[at] = keys.items[at - 1];
        }
        items.items[at] = item;
        keys.items[at] = key;
    }
}

BUILTIN(length) {
    if (subject.kind == VALUE_STRING)
        return jinja_integer((int64_t)jinja_characters(subject.text));
    if (jinja_has_indexes(subject) || subject.kind == VALUE_VIEW || subject.kind == VALUE_MAP)
        return jinja_integer((int64_t)subject.list->count / (subject.kind == VALUE_MAP ? 2 : 1));
    return subject.kind == VALUE_UNDEFINED ? jinja_integer(0) : jinja_misuse(run, subject, "asked for its length");
}

BUILTIN(list) {
    return collect(run, VALUE_LIST, jinja_items(run, subject));
}

BUILTIN(first) {
    jinja_list items = jinja_items(run, subject);
    if (!items.count)
        return jinja_undefined(SLICE("the first of no items"));
    if (subject.kind == VALUE_ITERATOR)
        *subject.list = (jinja_list){.items = items.items + 1, .count = items.count - 1};
    return items.items[0];
}

BUILTIN(last) {
    if (subject.kind == VALUE_ITERATOR)
        return jinja_misuse(run, subject, "asked for its last item");
    jinja_list items = jinja_items(run, subject);
    return items.count ? items.items[items.count - 1] : jinja_undefined(SLICE("the last of no items"));
}

BUILTIN(reverse) {
    const jinja_value backward[] = {jinja_none(), jinja_none(), jinja_integer(-1)};
    jinja_value reversed =
        jinja_slice(run, subject.kind == VALUE_STRING ? subject : list(run, subject, given), backward);
    if (reversed.kind == VALUE_LIST && subject.kind != VALUE_ITERATOR)
        reversed.kind = VALUE_ITERATOR;
    return reversed;
}

BUILTIN(join) {
    jinja_list items = follow_each(run, jinja_items(run, subject), given[1], jinja_none());
    text_slice separator = jinja_text(run, given[0]);
    buffer out = {0};
    for (size_t i = 0; i < items.count && !run->failed; i++) {
        jinja_write(run, &out, i ? separator : SLICE(""));
        jinja_print(run, items.items[i], &out);
    }
    return jinja_finish(run, &out);
}

BUILTIN(sum) {
    jinja_list items = follow_each(run, jinja_items(run, subject), given[0], jinja_none());
    jinja_value total = jinja_is_given(given[1]) ? given[1] : jinja_integer(0);
    for (size_t i = 0; i < items.count && !run->failed; i++)
        total = jinja_calculate(run, SLICE("+"), total, items.items[i]);
    return total;
}

BUILTIN(sort) {
    if (given[2].kind == VALUE_STRING && memchr(given[2].text.text, ',', given[2].text.size))
        return jinja_refuse(run, "`sort` by several attributes is not supported");
    jinja_list items = follow_each(run, jinja_items(run, subject), jinja_none(), jinja_none());
    jinja_sort(run, items, keys_of(run, items, given[2], given[1]), jinja_truth(given[0]));
    return collect(run, VALUE_LIST, items);
}

BUILTIN(sort_map) {
    if (subject.kind != VALUE_MAP)
        return jinja_misuse(run, subject, "sorted as a mapping");
    text_slice by = jinja_is_given(given[1]) ? jinja_need_string(run, given[1]) : SLICE("key");
    if (!slice_is(by, "key") && !slice_is(by, "value"))
        return jinja_refuse(run, "`dictsort` sorts by \"key\" or \"value\"");
    jinja_value entries = jinja_entries(run, subject.list, VALUE_LIST);
    jinja_list keys = keys_of(run, *entries.list, jinja_integer(slice_is(by, "value")), given[0]);
    jinja_sort(run, *entries.list, keys, jinja_truth(given[2]));
    return entries;
}

BUILTIN(unique) {
    jinja_list items = jinja_items(run, subject), keys = keys_of(run, items, given[1], given[0]), seen = {0},
               kept = {0};
    for (size_t i = 0; i < keys.count && !run->failed; i++) {
        if (jinja_find(run, &seen, keys.items[i]))
            continue;
        jinja_store(run, &seen, keys.items[i], jinja_none());
        jinja_push(run, &kept, items.items[i]);
    }
    return collect(run, VALUE_ITERATOR, kept);
}

static jinja_value extreme(jinja_run *run, jinja_value subject, const jinja_value *given, text_slice sign) {
    jinja_list items = jinja_items(run, subject), keys = keys_of(run, items, given[1], given[0]);
    size_t best = 0;
    for (size_t i = 1; i < keys.count; i++)
        if (jinja_compare(run, sign, keys.items[i], keys.items[best]))
            best = i;
    return items.count ? items.items[best] : jinja_undefined(SLICE("the extreme of no items"));
}

BUILTIN(least) {
    return extreme(run, subject, given, SLICE("<"));
}

BUILTIN(greatest) {
    return extreme(run, subject, given, SLICE(">"));
}

BUILTIN(items_filter) {
    if (subject.kind == VALUE_UNDEFINED)
        return jinja_collection(run, VALUE_ITERATOR);
    return subject.kind == VALUE_MAP ? jinja_entries(run, subject.list, VALUE_ITERATOR)
                                     : jinja_misuse(run, subject, "read as a mapping by `items`");
}

/* map and select take anything false for an empty list. */
static jinja_list items_if_true(jinja_run *run, jinja_value subject) {
    return jinja_truth(subject) ? jinja_items(run, subject) : (jinja_list){0};
}

static jinja_arguments arguments_after(const jinja_arguments *arguments, size_t count) {
    const jinja_list *all = &arguments->positional;
    return (jinja_arguments){{.items = all->items + count, .count = all->count - count}, arguments->named};
}

static jinja_value map(jinja_run *run, jinja_value subject, const jinja_arguments *arguments) {
    jinja_list items = items_if_true(run, subject), mapped = {0};
    if (!arguments->positional.count) {
        const jinja_value *path = jinja_find(run, &arguments->named, jinja_string(SLICE("attribute")));
        const jinja_value *fallback = jinja_find(run, &arguments->named, jinja_string(SLICE("default")));
        if (!path || arguments->named.count > (fallback ? 4U : 2U))
            return jinja_refuse(run, "`map` needs a filter, or an attribute and at most a default");
        return collect(run, VALUE_ITERATOR, follow_each(run, items, *path, fallback ? *fallback : jinja_none()));
    }
    text_slice name = jinja_need_string(run, arguments->positional.items[0]);
    jinja_arguments rest = arguments_after(arguments, 1);
    for (size_t i = 0; i < items.count && !run->failed; i++)
        jinja_push(run, &mapped, jinja_filter(run, name, items.items[i], &rest));
    return collect(run, VALUE_ITERATOR, mapped);
}

/* The arguments are a path if `has_path`, then perhaps a test and its own. */
static jinja_value choose(jinja_run *run, jinja_value subject, const jinja_arguments *arguments, bool has_path,
                          bool wanted) {
    const jinja_list *given = &arguments->positional;
    if (given->count < has_path)
        return jinja_refuse(run, "`%s` needs an attribute", wanted ? "selectattr" : "rejectattr");
    bool has_test = given->count > has_path;
    text_slice test = has_test ? jinja_need_string(run, given->items[has_path]) : SLICE("");
    jinja_arguments rest = has_test ? arguments_after(arguments, has_path + 1) : *arguments;
    jinja_list items = items_if_true(run, subject), kept = {0};
    for (size_t i = 0; i < items.count && jinja_spend(run, 1); i++) {
        jinja_value tested = has_path ? follow(run, items.items[i], given->items[0], jinja_none()) : items.items[i];
        if ((has_test ? jinja_test(run, test, tested, &rest) : jinja_truth(tested)) == wanted)
            jinja_push(run, &kept, items.items[i]);
    }
    return collect(run, VALUE_ITERATOR, kept);
}

static jinja_value select_items(jinja_run *run, jinja_value subject, const jinja_arguments *arguments) {
    return choose(run, subject, arguments, false, true);
}

static jinja_value reject_items(jinja_run *run, jinja_value subject, const jinja_arguments *arguments) {
    return choose(run, subject, arguments, false, false);
}

static jinja_value select_by_path(jinja_run *run, jinja_value subject, const jinja_arguments *arguments) {
    return choose(run, subject, arguments, true, true);
}

static jinja_value reject_by_path(jinja_run *run, jinja_value subject, const jinja_arguments *arguments) {
    return choose(run, subject, arguments, true, false);
}

const jinja_builtin jinja_sequence_filters[] = {
    {"length", .apply = length},
    {"count", .apply = length},
    {"list", .apply = list},
    {"first", .apply = first},
    {"last", .apply = last},
    {"reverse", .apply = reverse},
    {"items", .apply = items_filter},
    {"join", join, .parameters = {"d", "attribute"}},
    {"sum", sum, .parameters = {"attribute", "start"}},
    {"sort", sort, .parameters = {"reverse", "case_sensitive", "attribute"}},
    {"dictsort", sort_map, .parameters = {"case_sensitive", "by", "reverse"}},
    {"unique", unique, .parameters = {"case_sensitive", "attribute"}},
    {"min", least, .parameters = {"case_sensitive", "attribute"}},
    {"max", greatest, .parameters = {"case_sensitive", "attribute"}},
    {"map", .apply_any = map},
    {"select", .apply_any = select_items},
    {"reject", .apply_any = reject_items},
    {"selectattr", .apply_any = select_by_path},
    {"rejectattr", .apply_any = reject_by_path},
    {0},
};

BUILTIN(map_get) {
    const jinja_value *found = jinja_find(run, subject.list, given[0]);
    return found ? *found : jinja_is_given(given[1]) ? given[1] : jinja_none();
}

BUILTIN(map_items) {
    return jinja_entries(run, subject.list, VALUE_VIEW);
}

BUILTIN(map_keys) {
    return collect(run, VALUE_VIEW, jinja_items(run, subject));
}

BUILTIN(map_values) {
    jinja_value values = jinja_collection(run, VALUE_VIEW);
    for (size_t i = 1; i < subject.list->count; i += 2)
        jinja_push(run, values.list, subject.list->items[i]);
    return values;
}

/* A mapping never changes, so it serves as its own copy. */
BUILTIN(map_copy) {
    return subject;
}

const jinja_builtin jinja_map_methods[] = {
    {"get", map_get, {"key", "default"}, .required = 1},
    {"items", .apply = map_items},
    {"keys", .apply = map_keys},
    {"values", .apply = map_values},
    {"copy", .apply = map_copy},
    {0},
};
