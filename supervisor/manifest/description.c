#include "description.h"

#include "base/text.h"
#include "wire/message.h"

bool description_lists(const json_t *description, const char *list, const char *word) {
    size_t index;
    const json_t *each;
    json_array_foreach (json_object_get(description, list), index, each)
        if (text_equal(json_string_value(each), word))
            return true;
    return false;
}

const json_t *description_port(const json_t *description, const char *type, const char *direction) {
    size_t index;
    const json_t *port;
    json_array_foreach (json_object_get(description, "ports"), index, port)
        if (text_equal(json_get_text(port, "type"), type) && text_equal(json_get_text(port, "direction"), direction))
            return port;
    return NULL;
}

const json_t *description_option(const json_t *description, const char *name) {
    size_t index;
    const json_t *declared;
    json_array_foreach (json_object_get(description, "options"), index, declared)
        if (text_equal(json_get_text(declared, "name"), name))
            return declared;
    return NULL;
}

bool option_resumes_as(const json_t *declared, const char *kind) {
    const char *stated = json_get_text(declared, "resume");
    return text_equal(stated ? stated : "fixed", kind);
}

static bool check_words(const json_t *description, const char *name, error *err) {
    const json_t *list = json_object_get(description, name);
    bool ok = !list || json_is_null(list) || json_is_array(list);
    for (size_t i = 0; i < json_array_size(list); i++)
        ok &= json_is_string(json_array_get(list, i));
    return ok || fail(err, ERR_INPUT, "`%s` must be a list of texts", name);
}

/* A `resume` that is misspelt would otherwise let a resumed run change the option. */
static bool check_option(const json_t *description, const json_t *declared, error *err) {
    const char *name;
    if (!json_take(declared, err, "an entry of `options`", "{ss}", "name", &name))
        return false;
    if (text_equal(name, "command"))
        return fail(err, ERR_INPUT, "`command` names a stage's program, and cannot be an option");
    if (description_option(description, name) != declared)
        return fail(err, ERR_INPUT, "it has two options named %s", name);
    return option_resumes_as(declared, "fixed") || option_resumes_as(declared, "free") ||
           option_resumes_as(declared, "length") || option_resumes_as(declared, "content") ||
           fail(err, ERR_INPUT, "the `resume` of %s is %s, not fixed, free, length or content", name,
                json_get_text(declared, "resume"));
}

static bool check_port(const json_t *description, const json_t *port, error *err) {
    const char *type, *direction;
    if (!json_take(port, err, "an entry of `ports`", "{ss ss}", "type", &type, "direction", &direction))
        return false;
    if (!text_equal(direction, "in") && !text_equal(direction, "out") && !text_equal(direction, "both"))
        return fail(err, ERR_INPUT, "the direction of its %s is %s, not in, out or both", type, direction);
    return description_port(description, type, direction) == port ||
           fail(err, ERR_INPUT, "it has two ports of type %s and direction %s", type, direction);
}

bool description_check(const json_t *description, error *err) {
    int64_t protocol;
    if (!json_take(description, err, "its description", "{sI s[] s[] s[]}", "protocol", &protocol, "options", "ports",
                   "commands"))
        return false;
    if (protocol != PROTOCOL_VERSION)
        return fail(err, ERR_INPUT, "it speaks protocol version %" PRId64 ", not %d", protocol, PROTOCOL_VERSION);
    bool ok = check_words(description, "commands", err) && check_words(description, "facts", err) &&
              check_words(description, "orders", err);
    size_t index;
    const json_t *each;
    json_array_foreach (json_object_get(description, "options"), index, each)
        ok = ok && check_option(description, each, err);
    json_array_foreach (json_object_get(description, "ports"), index, each)
        ok = ok && check_port(description, each, err);
    return ok || wrap(err, "its description");
}

/* Any other value would be left out of run.pipe, and out of what a resume must repeat. */
bool description_check_values(const json_t *values, error *err) {
    const char *name;
    const json_t *value;
    json_object_foreach ((json_t *)values, name, value)
        if (!json_is_string(value) && !json_is_null(value))
            return fail(err, ERR_INPUT, "its answer to --check must give %s as text, or as null if it is unset", name);
    return true;
}
