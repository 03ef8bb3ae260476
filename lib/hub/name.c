#include "hub/name.h"

#include <ctype.h>

bool hub_is_hash(const char *text, size_t digits) {
    return text && strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

bool hub_is_safe_path(const char *path) {
    for (const char *at = path; *at; at++)
        if (iscntrl((unsigned char)*at) || *at == '\\')
            return false;
    for (const char *part = path;;) {
        size_t size = strcspn(part, "/");
        if (size > NAME_MAX || (size <= 2 && strspn(part, ".") == size))
            return false;
        if (!part[size])
            return part + size - path < PATH_MAX / 4;
        part += size + 1;
    }
}

/* The length of the owner or name at the start of `text`; 0 if the hub would not allow it. */
static size_t word_length(const char *text) {
    size_t size = 0;
    while (isalnum((unsigned char)text[size]) || (text[size] && strchr("-_.", text[size])))
        size++;
    bool allowed = size && size <= 96 && !strchr("-.", text[0]) && !strchr("-.", text[size - 1]) &&
                   !memmem(text, size, "--", 2) && !memmem(text, size, "..", 2);
    return allowed ? size : 0;
}

/* Returns what follows OWNER/NAME, or NULL. The hub's oldest models, such as gpt2, go by their name alone too. */
static const char *take_id(const char *text, bool needs_owner, hub_name *out) {
    size_t first = word_length(text), second = first && text[first] == '/' ? word_length(text + first + 1) : 0;
    if (!first || (needs_owner && !second))
        return NULL;
    const size_t size = second ? first + 1 + second : first;
    snprintf(out->id, sizeof out->id, "%.*s", (int)size, text);
    snprintf(out->revision, sizeof out->revision, "main");
    return text + size;
}

static bool take_revision(const char *text, size_t size, hub_name *out) {
    if (size >= sizeof out->revision)
        return false;
    char *to = out->revision;
    for (size_t i = 0; i < size; i++) {
        bool is_slash = i + 3 <= size && strncasecmp(text + i, "%2F", 3) == 0;
        *to++ = (char)(is_slash ? '/' : text[i]);
        i += is_slash ? 2 : 0;
    }
    *to = '\0';
    return hub_is_safe_path(out->revision) && text_valid_utf8(text, size) == size;
}

bool hub_name_of_model(const char *typed, hub_name *out, error *err) {
    *out = (hub_name){0};
    const bool has_scheme = text_starts(typed, HUB_SCHEME);
    const char *rest = take_id(typed + (has_scheme ? strlen(HUB_SCHEME) : 0), !has_scheme, out);
    return (rest && (!*rest || (*rest == '@' && take_revision(rest + 1, strlen(rest + 1), out)))) ||
           fail(err, ERR_INPUT, "%s is not a hub id, which is OWNER/NAME or OWNER/NAME@REVISION", typed);
}

/* A slash ends the revision, except in the hub's own refs/convert/parquet and refs/pr/NUMBER. */
static size_t revision_length(const char *text) {
    size_t start = text_starts(text, "refs/convert/") ? strlen("refs/convert/")
                   : text_starts(text, "refs/pr/")    ? strlen("refs/pr/")
                                                      : 0;
    return start + strcspn(text + start, "/");
}

bool hub_name_of_data(const char *typed, hub_name *out, const char **glob, error *err) {
    static const char start[] = HUB_SCHEME "datasets/";
    *out = (hub_name){.is_data = true};
    const char *rest = text_starts(typed, start) ? take_id(typed + strlen(start), true, out) : NULL;
    if (rest && *rest == '@') {
        size_t size = revision_length(rest + 1);
        rest = take_revision(rest + 1, size, out) ? rest + 1 + size : NULL;
    }
    if (!rest || (*rest && *rest != '/'))
        return fail(err, ERR_INPUT, "%s is not of the form %sOWNER/NAME/GLOB or %sOWNER/NAME@REVISION/GLOB", typed,
                    start, start);
    *glob = rest + strspn(rest, "/");
    return true;
}

file_path hub_name_text(const hub_name *name) {
    return path_format("%s%s", name->is_data ? "datasets/" : "", name->id);
}

bool hub_is_template_file(const char *name) {
    return text_equal(name, path_join(CHAT_TEMPLATES_FOLDER, path_name(name)).text) && text_ends(name, ".jinja");
}
