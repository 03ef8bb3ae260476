#include "field_paths.h"

#include <strings.h>

#include "base/words.h"
#include "stages/loader/readers/json_records.h"

field field_named(const json_t *object, const char *name, size_t size) {
    field found = {0};
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)object, key, value)
        if (strncasecmp(key, name, size) == 0 && !key[size] && (!found.value || strncmp(key, name, size) == 0))
            found = (field){key, value};
    return found;
}

field field_find(const json_t *record, const char *names) {
    EACH_WORD (name, size, names) {
        field found = field_named(record, name, size);
        if (found.value && !json_is_null(found.value))
            return found;
    }
    return (field){0};
}

bool field_is_among(const char *name, const char *names) {
    return text_is_among(name, strlen(name), names);
}

field field_at(const json_t *record, const char *path) {
    field found = field_named(record, path, strlen(path));
    size_t size = strcspn(path, ".");
    json_t *value = found.value ? NULL : field_named(record, path, size).value;
    if (!value)
        return found;
    for (const char *step = path; value && step[size];) {
        step += size + 1;
        size = strcspn(step, ".");
        const bool is_index = json_is_array(value) && size && strspn(step, "0123456789") == size;
        value = is_index ? json_array_get(value, strtoull(step, NULL, 10)) : field_named(value, step, size).value;
    }
    return (field){path, value ? value : json_null()};
}

/* How many items from `index` on spell the name, which was cut at its commas; 0 if they do not. */
static size_t items_spelling(const text_list *list, size_t index, const char *name) {
    for (size_t count = 1; index < list->count; index++, count++) {
        const size_t size = strlen(list->items[index]);
        if (strncasecmp(name, list->items[index], size) != 0)
            return 0;
        name += size + strspn(name + size, " ");
        if (*name != ',')
            return *name ? 0 : count;
        name += 1 + strspn(name + 1, " ");
    }
    return 0;
}

field field_listed(const json_t *record, const text_list *list, size_t *index) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)record, key, value) {
        const size_t count = items_spelling(list, *index, key);
        if (count > 1) {
            *index += count;
            return (field){key, value};
        }
    }
    return field_at(record, list->items[(*index)++]);
}

bool field_is_listed(const text_list *list, const char *path) {
    for (size_t i = 0; i < list->count; i++) {
        const size_t size = strlen(list->items[i]);
        if (items_spelling(list, i, path) || (strncasecmp(path, list->items[i], size) == 0 && path[size] == '.'))
            return true;
    }
    return false;
}

bool field_path_picks_from(const char *indexed, const char *path) {
    bool has_index = false;
    for (size_t size; *indexed; indexed += size) {
        size = 1 + strcspn(indexed + 1, "."); /* a step with the dot before it */
        if (*indexed == '.' && size > 1 && strspn(indexed + 1, "0123456789") == size - 1)
            has_index = true;
        else if (strncasecmp(indexed, path, size) == 0)
            path += size;
        else
            return false;
    }
    return has_index && !*path;
}

json_t *field_decoded(json_t *value) {
    const char *text = json_string_value(value);
    const char *start = text ? text + strspn(text, " \t\r\n") : "";
    json_t *inner = *start == '[' || *start == '{' ? json_records_load(text, json_string_length(value), NULL) : NULL;
    return inner ? inner : json_incref(value);
}

void field_open_cell(json_t **record, const char *path) {
    const size_t size = strcspn(path, ".");
    const field cell = path[size] ? field_named(*record, path, size) : (field){0};
    if (!json_is_string(cell.value))
        return;
    json_t *copy = json_copy(*record);
    json_object_set_new(copy, cell.name, field_decoded(cell.value));
    json_decref(*record);
    *record = copy;
}

bool field_is_empty(const json_t *value) {
    return !value || json_is_null(value) || (json_is_string(value) && !json_string_length(value)) ||
           (json_is_array(value) && !json_array_size(value));
}
