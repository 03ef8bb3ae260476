#include "text/tokenizer/parts/part.h"

#include "base/text.h"

typedef struct {
    const char *name, *children;
    const part_reader *readers;
    void *target;
} part_walk;

static bool read_child(const part_walk *walk, const json_t *part, error *err) {
    const char *type = json_get_text(part, "type");
    if (!type)
        return fail(err, ERR_INPUT, "the %s has no type", walk->name);
    if (text_equal(type, "Sequence")) {
        const json_t *children = json_object_get(part, walk->children);
        if (!json_is_array(children))
            return fail(err, ERR_INPUT, "the %s Sequence has no list of %s", walk->name, walk->children);
        for (size_t i = 0; i < json_array_size(children); i++)
            if (!read_child(walk, json_array_get(children, i), err))
                return false;
        return true;
    }
    for (const part_reader *reader = walk->readers; reader->type; reader++)
        if (text_equal(type, reader->type))
            return !reader->read || reader->read(walk->target, part, err) || wrap(err, "the %s %s", walk->name, type);
    return fail(err, ERR_INPUT, "the %s %.60s is not supported", walk->name, type);
}

bool part_read(const json_t *root, const char *name, const char *children, const part_reader *readers, void *target,
               error *err) {
    const json_t *part = json_object_get(root, name);
    return part_is_null(part) || read_child(&(part_walk){name, children, readers, target}, part, err);
}

json_t *part_find(const json_t *root, const char *name, const char *children, const char *type) {
    json_t *part = json_object_get(root, name), *child;
    size_t index;
    json_array_foreach (json_object_get(part, children), index, child)
        if (text_equal(json_get_text(child, "type"), type))
            return child;
    return text_equal(json_get_text(part, "type"), type) ? part : NULL;
}

text_slice part_slice(const json_t *value) {
    return (text_slice){json_string_value(value), json_string_length(value)};
}

bool part_is_null(const json_t *value) {
    return !value || json_is_null(value);
}

bool part_flag(const json_t *part, const char *key, bool *out, error *err) {
    const json_t *value = json_object_get(part, key);
    if (part_is_null(value))
        return true;
    *out = json_is_true(value);
    return json_is_boolean(value) || fail(err, ERR_INPUT, "%s must be true or false", key);
}

bool part_choice(const json_t *part, const char *key, const char *const *names, int *out, error *err) {
    if (part_is_null(json_object_get(part, key)))
        return true;
    const char *name = json_get_text(part, key);
    for (*out = 0; names[*out]; ++*out)
        if (text_equal(name, names[*out]))
            return true;
    return fail(err, ERR_INPUT, "the %s %.60s is not supported", key, name ? name : "given");
}

bool part_character(const json_t *part, const char *key, int32_t *out, error *err) {
    *out = unicode_only(part_slice(json_object_get(part, key)));
    return *out >= 0 || fail(err, ERR_INPUT, "a %s that is not one character is not supported", key);
}

bool part_replacement(const json_t *part, int32_t *from, int32_t *to, error *err) {
    *from = unicode_only(part_slice(json_object_get(json_object_get(part, "pattern"), "String")));
    if (*from < 0)
        return fail(err, ERR_INPUT, "a pattern that is not a String of one character is not supported");
    return part_character(part, "content", to, err);
}

bool part_metaspace(const json_t *part, int32_t *mark, prepend_scheme *scheme, error *err) {
    static const char *const schemes[] = {"never", "first", "always", NULL};
    int chosen = PREPEND_ALWAYS;
    bool prefixed = true;
    if (!part_character(part, "replacement", mark, err) ||
        !part_choice(part, "prepend_scheme", schemes, &chosen, err) ||
        !part_flag(part, "add_prefix_space", &prefixed, err))
        return false;
    *scheme = (prepend_scheme)chosen;
    return prefixed || chosen == PREPEND_NEVER || fail(err, ERR_INPUT, "add_prefix_space contradicts prepend_scheme");
}
