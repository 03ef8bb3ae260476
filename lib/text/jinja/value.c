#include "text/jinja/value.h"

#include <math.h>
#include <string.h>

jinja_value jinja_finish(jinja_run *run, buffer *text) {
    jinja_value string = jinja_string(jinja_keep(run, slice_of(text)));
    free(text->items);
    *text = (buffer){0};
    return string;
}

jinja_value jinja_collection(jinja_run *run, value_kind kind) {
    jinja_list *list = jinja_allocate(run, sizeof *list);
    *list = (jinja_list){.origin = -1};
    return (jinja_value){.kind = kind, .list = list};
}

void jinja_push(jinja_run *run, jinja_list *list, jinja_value item) {
    if (!jinja_spend(run, 1))
        return;
    if (list->count >= list->capacity) {
        list->capacity = MAX(2 * list->count, 4);
        jinja_value *items = jinja_allocate(run, list->capacity * sizeof *items);
        if (list->count)
            memcpy(items, list->items, list->count * sizeof *items);
        list->items = items;
    }
    list->items[list->count++] = item;
}

/* Both or neither, even if the run fails between them. */
static void push_entry(jinja_run *run, jinja_list *map, jinja_value key, jinja_value value) {
    jinja_push(run, map, key);
    jinja_push(run, map, value);
    map->count -= map->count % 2;
}

jinja_value jinja_pair(jinja_run *run, jinja_value first, jinja_value second) {
    jinja_value pair = jinja_collection(run, VALUE_TUPLE);
    push_entry(run, pair.list, first, second);
    return pair;
}

static jinja_value import_array(jinja_run *run, const json_t *array) {
    jinja_value list = jinja_collection(run, VALUE_LIST);
    for (size_t i = 0; i < json_array_size(array); i++) {
        jinja_value item = jinja_import(run, json_array_get(array, i));
        if (item.kind == VALUE_MAP && array == run->request->traced)
            item.list->origin = (int64_t)i;
        jinja_push(run, list.list, item);
    }
    return list;
}

static jinja_value import_object(jinja_run *run, const json_t *object) {
    jinja_value map = jinja_collection(run, VALUE_MAP);
    json_t *walked = (json_t *)object;
    for (void *at = json_object_iter(walked); at; at = json_object_iter_next(walked, at))
        push_entry(run, map.list, jinja_string(slice_from(json_object_iter_key(at))),
                   jinja_import(run, json_object_iter_value(at)));
    return map;
}

jinja_value jinja_import(jinja_run *run, const json_t *value) {
    if (json_is_string(value))
        return jinja_string((text_slice){json_string_value(value), json_string_length(value)});
    if (json_is_number(value))
        return json_is_real(value) ? jinja_real(json_real_value(value)) : jinja_integer(json_integer_value(value));
    if (json_is_boolean(value))
        return jinja_boolean(json_is_true(value));
    if (!value || json_is_null(value) || !jinja_enter(run))
        return jinja_none();
    jinja_value imported = json_is_array(value) ? import_array(run, value) : import_object(run, value);
    jinja_leave(run);
    return imported;
}

jinja_value *jinja_find(jinja_run *run, const jinja_list *map, jinja_value key) {
    if (!jinja_spend(run, map->count / 16))
        return NULL;
    for (size_t i = 0; i < map->count; i += 2) {
        const jinja_value *known = &map->items[i];
        if (key.kind == VALUE_STRING && (known->kind != VALUE_STRING || known->text.size != key.text.size))
            continue;
        if (jinja_equal(run, *known, key))
            return &map->items[i + 1];
    }
    return NULL;
}

void jinja_store(jinja_run *run, jinja_list *map, jinja_value key, jinja_value value) {
    jinja_value *known = jinja_find(run, map, key);
    if (known)
        *known = value;
    else
        push_entry(run, map, key, value);
}

jinja_value jinja_entries(jinja_run *run, const jinja_list *map, value_kind kind) {
    jinja_value entries = jinja_collection(run, kind);
    for (size_t i = 0; i < map->count && !run->failed; i += 2)
        jinja_push(run, entries.list, jinja_pair(run, map->items[i], map->items[i + 1]));
    return entries;
}

bool jinja_truth(jinja_value value) {
    if (jinja_is_number(value))
        return jinja_as_real(value) != 0;
    if (value.kind == VALUE_STRING)
        return value.text.size;
    if (jinja_has_indexes(value) || value.kind == VALUE_VIEW || value.kind == VALUE_MAP)
        return value.list->count;
    return value.kind > VALUE_NONE;
}

static double order_numbers(jinja_value a, jinja_value b) {
    if (jinja_is_whole(a) && jinja_is_whole(b))
        return (a.integer > b.integer) - (a.integer < b.integer);
    return jinja_as_real(a) == jinja_as_real(b) ? 0 : jinja_as_real(a) - jinja_as_real(b);
}

static size_t equal_prefix(jinja_run *run, const jinja_list *a, const jinja_list *b) {
    size_t count = 0;
    while (count < MIN(a->count, b->count) && jinja_spend(run, 1) && jinja_equal(run, a->items[count], b->items[count]))
        count++;
    return count;
}

static bool equal_maps(jinja_run *run, const jinja_list *a, const jinja_list *b) {
    for (size_t i = 0; i < a->count; i += 2) {
        const jinja_value *other = jinja_find(run, b, a->items[i]);
        if (!other || !jinja_equal(run, a->items[i + 1], *other))
            return false;
    }
    return true;
}

static bool equal_collections(jinja_run *run, jinja_value a, jinja_value b) {
    if (a.list->count != b.list->count || !jinja_enter(run))
        return false;
    bool equal =
        a.kind == VALUE_MAP ? equal_maps(run, a.list, b.list) : equal_prefix(run, a.list, b.list) == a.list->count;
    jinja_leave(run);
    return equal;
}

bool jinja_equal(jinja_run *run, jinja_value a, jinja_value b) {
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING)
        return a.text.size == b.text.size &&
               (a.text.size < JINJA_STEP_BYTES || jinja_spend(run, a.text.size / JINJA_STEP_BYTES)) &&
               slice_equal(a.text, b.text);
    if (jinja_is_number(a) && jinja_is_number(b))
        return order_numbers(a, b) == 0;
    if (a.kind != b.kind || a.kind <= VALUE_NONE)
        return a.kind == b.kind;
    if (jinja_has_indexes(a) || a.kind == VALUE_MAP)
        return equal_collections(run, a, b);
    jinja_misuse(run, a, "compared");
    return false;
}

static double order_lists(jinja_run *run, const jinja_list *a, const jinja_list *b) {
    if (!jinja_enter(run))
        return 0;
    size_t same = equal_prefix(run, a, b);
    double order = same < MIN(a->count, b->count) ? jinja_order(run, a->items[same], b->items[same])
                                                  : (double)a->count - (double)b->count;
    jinja_leave(run);
    return order;
}

double jinja_order(jinja_run *run, jinja_value a, jinja_value b) {
    if (jinja_is_number(a) && jinja_is_number(b))
        return order_numbers(a, b);
    if (a.kind == VALUE_STRING && b.kind == VALUE_STRING) {
        size_t shared = MIN(a.text.size, b.text.size);
        int order = jinja_spend(run, shared / JINJA_STEP_BYTES) ? memcmp(a.text.text, b.text.text, shared) : 0;
        return order ? order : (double)a.text.size - (double)b.text.size;
    }
    if (a.kind == b.kind && (a.kind == VALUE_LIST || a.kind == VALUE_TUPLE))
        return order_lists(run, a.list, b.list);
    jinja_fail(run, "%s and %s cannot be put in order", jinja_kind_name(a), jinja_kind_name(b));
    return NAN;
}

jinja_list jinja_items(jinja_run *run, jinja_value value) {
    jinja_list items = {0};
    if (value.kind >= VALUE_LIST && value.kind <= VALUE_ITERATOR) {
        items = (jinja_list){.items = value.list->items, .count = value.list->count};
        if (value.kind == VALUE_ITERATOR)
            value.list->count = 0;
    } else if (value.kind == VALUE_MAP) {
        for (size_t i = 0; i < value.list->count; i += 2)
            jinja_push(run, &items, value.list->items[i]);
    } else if (value.kind == VALUE_STRING) {
        for (size_t at = 0, end = 0; at < value.text.size && !run->failed; at = end) {
            unicode_next(value.text.text, &end);
            jinja_push(run, &items, jinja_string(slice_cut(value.text, at, end)));
        }
    } else if (value.kind != VALUE_UNDEFINED) {
        jinja_misuse(run, value, "looped over");
    }
    return items;
}

size_t jinja_characters(text_slice text) {
    size_t count = 0;
    for (size_t at = 0; at < text.size; at++)
        count += !unicode_is_trail(text.text[at]);
    return count;
}

const char *jinja_kind_name(jinja_value value) {
    static const char *const names[] = {
        [VALUE_UNDEFINED] = "an undefined value",
        [VALUE_NONE] = "none",
        [VALUE_BOOLEAN] = "a boolean",
        [VALUE_INTEGER] = "an integer",
        [VALUE_REAL] = "a float",
        [VALUE_STRING] = "a string",
        [VALUE_LIST] = "a list",
        [VALUE_TUPLE] = "a tuple",
        [VALUE_RANGE] = "a range",
        [VALUE_VIEW] = "a view of a mapping",
        [VALUE_ITERATOR] = "an iterator",
        [VALUE_MAP] = "a mapping",
        [VALUE_NAMESPACE] = "a namespace",
        [VALUE_LOOP] = "a loop",
        [VALUE_MACRO] = "a macro",
        [VALUE_FUNCTION] = "a function",
    };
    return names[value.kind];
}

jinja_value jinja_misuse(jinja_run *run, jinja_value value, const char *use) {
    if (value.kind == VALUE_UNDEFINED && value.text.size)
        return jinja_refuse(run, "`%.*s` is undefined, so it cannot be %s", SHOWN(value.text), use);
    return jinja_refuse(run, "%s cannot be %s", jinja_kind_name(value), use);
}

int64_t jinja_need_integer(jinja_run *run, jinja_value value) {
    if (jinja_is_whole(value))
        return value.integer;
    jinja_misuse(run, value, "used as an integer");
    return 0;
}

text_slice jinja_need_string(jinja_run *run, jinja_value value) {
    if (value.kind == VALUE_STRING)
        return value.text;
    jinja_misuse(run, value, "used as a string");
    return SLICE("");
}
