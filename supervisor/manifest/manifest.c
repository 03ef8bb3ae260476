#include "manifest.h"

#include <ctype.h>

#include "base/file.h"

#define NO_BREAK_SPACE "\u00a0"

enum { MANIFEST_LIMIT_BYTES = 1 << 20, MOST_PARTS = 10000 };

static const char *const standard_wiring[] = {"loader -> trainer", "trainer <-> averager", "trainer -> checkpointer",
                                              "* -> logger"};

typedef struct {
    manifest *manifest;
    const char *origin;
    text_list sections; /* the last is the current one */
} parser;

bool manifest_is_name(const char *text) {
    size_t size = strlen(text);
    for (size_t i = 0; i < size; i++)
        if (!isalnum((unsigned char)text[i]) && text[i] != '_' && text[i] != '-')
            return false;
    return size > 0 && size <= 40;
}

/* Each part is compared with all before it. */
static bool check_room(const manifest *self, error *err) {
    return self->entries.count + self->stages.count + self->edges.count < MOST_PARTS ||
           fail(err, ERR_INPUT, "a manifest may have %s keys, stages and edges", figure_count(MOST_PARTS).text);
}

static void add_stage(manifest *self, const char *name, const char *origin) {
    EACH (known, &self->stages)
        if (text_equal(known->name, name))
            return;
    PUSH(&self->stages, (manifest_stage){text_copy(name), text_copy(origin)});
}

manifest_entry *manifest_find(const manifest *self, const char *section, const char *key) {
    EACH (entry, &self->entries)
        if (text_equal(entry->section, section) && text_equal(entry->key, key))
            return entry;
    return NULL;
}

const char *manifest_value(const manifest *self, const char *section, const char *key) {
    const manifest_entry *entry = manifest_find(self, section, key);
    return entry && *entry->value ? entry->value : NULL;
}

static size_t before_comment(const char *text) {
    size_t size = 0;
    while (text[size] && !(text[size] == '#' && (size == 0 || isspace((unsigned char)text[size - 1]))))
        size++;
    return size;
}

/* The quote that closes the one at `open`, or NULL. Two in a row stand for one. */
static const char *closing_quote(const char *open) {
    const char *close = strchr(open + 1, '"');
    while (close && close[1] == '"')
        close = strchr(close + 2, '"');
    return close;
}

/* The same, if the quotes enclose the whole value. */
static const char *enclosing_quote(const char *value) {
    const char *close = *value == '"' ? closing_quote(value) : NULL;
    return close && before_comment(close + 1) == strspn(close + 1, " \t") ? close : NULL;
}

/* Any other value that a # has cut short is found to be wrong, but the start of a sentence passes for a sentence. */
static bool may_cut_prose(const char *key, const char *equals) {
    return (text_equal(key, "sample_prompts") || text_equal(key, "sample_system")) && equals[before_comment(equals)] &&
           !enclosing_quote(equals + 1 + strspn(equals + 1, " \t"));
}

/* Quotes around a whole value are dropped, and keep a # in it from starting a comment. */
static char *read_value(const char *equals) {
    const char *start = equals + 1 + strspn(equals + 1, " \t"), *close = enclosing_quote(start);
    if (!close)
        return text_trimmed(equals + 1, before_comment(equals) - 1);
    char *value = NEW_ARRAY(char, close - start), *to = value;
    for (const char *at = start + 1; at < close; at += *at == '"' ? 2 : 1)
        *to++ = *at;
    return value;
}

bool manifest_has_comment(const char *text) {
    text_list lines = text_split(text, '\n');
    bool found = false;
    EACH (line, &lines) {
        const char *equals = memchr(*line, '=', before_comment(*line)),
                   *value = equals ? equals + 1 + strspn(equals + 1, " \t") : "",
                   *close = *value == '"' ? closing_quote(value) : NULL, *rest = close ? close : *line;
        found |= rest[before_comment(rest)] == '#';
    }
    text_list_free(&lines);
    return found;
}

void manifest_write_entry(buffer *out, const char *key, const char *value) {
    size_t size = strlen(value);
    bool padded = size && (isspace((unsigned char)value[0]) || isspace((unsigned char)value[size - 1]));
    if (!padded && !strstr(value, NO_BREAK_SPACE) && *value != '"' && before_comment(value) == size) {
        buffer_print(out, "%s = %s\n", key, value);
        return;
    }
    buffer_print(out, "%s = \"", key);
    for (const char *at = value; *at; at++)
        buffer_print(out, "%s%c", *at == '"' ? "\"" : "", *at);
    buffer_print(out, "\"\n");
}

static bool parse_entry(parser *p, const char *section, const char *line, error *err) {
    const char *equals = memchr(line, '=', before_comment(line));
    if (!equals)
        return fail(err, ERR_INPUT, "expected `key = value`, not \"%.80s\"", line);
    char *key = text_trimmed(line, (size_t)(equals - line));
    const manifest_entry *earlier = manifest_find(p->manifest, section, key);
    if (manifest_is_name(key) && !earlier && !may_cut_prose(key, equals)) {
        PUSH(&p->manifest->entries,
             (manifest_entry){text_copy(section), key, read_value(equals), text_copy(p->origin), .overridden = false});
        return true;
    }
    if (earlier)
        error_set(err, ERR_INPUT, "%s.%s is repeated; it was set at %s", section, key, earlier->origin);
    else if (manifest_is_name(key))
        error_set(err, ERR_INPUT,
                  "%s.%s has a #, which may be text or start a comment; put the whole value in double quotes, with "
                  "\"\" for a quote in it, or give the comment a line of its own",
                  section, key);
    else
        error_set(err, ERR_INPUT, "\"%.80s\" cannot be a key, which has only letters, digits, _ and -", key);
    free(key);
    return false;
}

static bool add_edge(manifest *self, const char *from, const char *to, bool both_ways, const char *origin, error *err) {
    bool from_all = text_equal(from, "*") && !both_ways;
    if (!manifest_is_name(to) || !(from_all || manifest_is_name(from)))
        return fail(err, ERR_INPUT, "expected a stage's name, not \"%.80s\"", manifest_is_name(to) ? from : to);
    if (!from_all)
        add_stage(self, from, origin);
    add_stage(self, to, origin);
    PUSH(&self->edges, (manifest_edge){text_copy(from), text_copy(to), both_ways, text_copy(origin)});
    return true;
}

/* a -> b <-> c */
static bool parse_edges(manifest *self, const char *line, const char *origin, error *err) {
    if (!strstr(line, "->"))
        return fail(err, ERR_INPUT, "expected an edge such as `loader -> trainer`, not \"%.80s\"", line);
    char *from = NULL;
    bool ok = true, both_ways = false;
    for (const char *arrow = line; ok && arrow; line = arrow ? arrow + strlen("->") : NULL) {
        arrow = strstr(line, "->");
        bool next_both_ways = arrow && arrow > line && arrow[-1] == '<';
        char *name = text_trimmed(line, arrow ? (size_t)(arrow - line) - next_both_ways : strlen(line));
        ok = !from || (check_room(self, err) && add_edge(self, from, name, both_ways, origin, err));
        free(from);
        from = name;
        both_ways = next_both_ways;
    }
    free(from);
    return ok;
}

static bool has_section(const parser *p, const char *name) {
    EACH (seen, &p->sections)
        if (text_equal(*seen, name))
            return true;
    return false;
}

static bool parse_section(parser *p, const char *line, error *err) {
    char *name = text_trimmed(line + 1, strlen(line) - 1 - text_ends(line, "]"));
    bool repeated = has_section(p, name);
    PUSH(&p->sections, name);
    if (!text_ends(line, "]") || !manifest_is_name(name))
        return fail(err, ERR_INPUT, "expected `[section]`, not \"%.80s\"", line);
    if (!text_equal(name, "run") && !text_equal(name, "wiring"))
        add_stage(p->manifest, name, p->origin);
    return !repeated || fail(err, ERR_INPUT, "the section [%s] is repeated", name);
}

/* Text pasted from a web page has no-break spaces. Up to where a value starts they become plain ones. */
static char *line_with_plain_spaces(const char *text, size_t size) {
    char *line = text_trimmed(text, size);
    bool after_equals = false;
    for (char *at = line; *at; at++) {
        if (text_starts(at, NO_BREAK_SPACE))
            memset(at, ' ', strlen(NO_BREAK_SPACE));
        if (after_equals && *at != ' ' && *at != '\t')
            break;
        after_equals |= *at == '=';
    }
    return line;
}

static bool parse_line(parser *p, const char *line, error *err) {
    const char *section = p->sections.count ? p->sections.items[p->sections.count - 1] : NULL;
    char *bare = text_trimmed(line, before_comment(line));
    bool ok = true;
    if (*bare && !check_room(p->manifest, err))
        ok = false;
    else if (*bare == '[')
        ok = parse_section(p, bare, err);
    else if (*bare && !section)
        ok = fail(err, ERR_INPUT, "\"%.80s\" stands before any [section]", bare);
    else if (*bare)
        ok = text_equal(section, "wiring") ? parse_edges(p->manifest, bare, p->origin, err)
                                           : parse_entry(p, section, line, err);
    free(bare);
    return ok;
}

bool manifest_parse(manifest *self, const char *path, const char *text, size_t size, error *err) {
    self->path = text_copy(path);
    parser p = {.manifest = self};
    bool ok = true;
    for (size_t at = 0, number = 1; ok && at < size; number++) {
        const char *newline = memchr(text + at, '\n', size - at);
        size_t length = newline ? (size_t)(newline - text) - at : size - at;
        char *origin = text_format("%s:%zu", path, number), *line = line_with_plain_spaces(text + at, length);
        p.origin = origin;
        if (memchr(text + at, '\0', length) || text_valid_utf8(text + at, length) < length)
            ok = fail(err, ERR_INPUT, "%s: the line is not UTF-8 text", origin);
        else
            ok = parse_line(&p, line, err) || wrap(err, "%s", origin);
        free(origin);
        free(line);
        at += length + 1;
    }
    for (size_t i = 0; ok && !has_section(&p, "wiring") && i < COUNT(standard_wiring); i++)
        ok = parse_edges(self, standard_wiring[i], path, err);
    text_list_free(&p.sections);
    return ok;
}

char *manifest_shipped_names(void) {
    text_list files = {0};
    buffer names = {0};
    error ignored;
    buffer_append(&names, "", 0);
    folder_list(path_expand("share:pipelines").text, &files, &ignored);
    EACH (file, &files)
        if (text_ends(*file, ".pipe"))
            buffer_print(&names, "%s%.*s", names.count ? ", " : "", (int)(strlen(*file) - strlen(".pipe")), *file);
    text_list_free(&files);
    return names.items;
}

bool manifest_read(manifest *self, const char *typed, error *err) {
    file_path path = path_expand(typed);
    if (manifest_is_name(typed) && (!path_exists(typed) || path_is_folder(typed))) {
        path = path_expand(path_format("share:pipelines/%s.pipe", typed).text);
        if (!path_exists(path.text)) {
            char *names = manifest_shipped_names();
            error_set(err, ERR_INPUT, "%s is neither a file nor a shipped manifest; those are: %s", typed, names);
            free(names);
            return false;
        }
    }
    buffer text = {0};
    bool ok = file_check_size(path.text, MANIFEST_LIMIT_BYTES, err) && file_read_text(path.text, &text, err) &&
              manifest_parse(self, path.text, text.items, text.count, err);
    free(text.items);
    return ok;
}

void manifest_set(manifest *self, manifest_entry entry) {
    manifest_entry *earlier = manifest_find(self, entry.section, entry.key);
    if (earlier) {
        free(earlier->section), free(earlier->key), free(earlier->value), free(earlier->origin);
        *earlier = entry;
    } else {
        PUSH(&self->entries, entry);
    }
}

bool manifest_override(manifest *self, const char *assignment, error *err) {
    const char *equals = strchr(assignment, '='),
               *dot = equals ? memchr(assignment, '.', (size_t)(equals - assignment)) : NULL;
    if (!dot)
        return fail(err, ERR_INPUT, "expected an override such as trainer.lr=1e-3, not \"%.200s\"", assignment);
    if (strchr(assignment, '\n') || text_valid_utf8(assignment, strlen(assignment)) < strlen(assignment))
        return fail(err, ERR_INPUT, "the override \"%.200s\" is not one line of UTF-8 text", assignment);
    manifest_set(self, (manifest_entry){text_trimmed(assignment, (size_t)(dot - assignment)),
                                        text_trimmed(dot + 1, (size_t)(equals - dot - 1)),
                                        text_trimmed(equals + 1, strlen(equals + 1)), text_copy("the command line"),
                                        .overridden = true});
    return true;
}

void manifest_free(manifest *self) {
    EACH (entry, &self->entries)
        free(entry->section), free(entry->key), free(entry->value), free(entry->origin);
    EACH (stage, &self->stages)
        free(stage->name), free(stage->origin);
    EACH (edge, &self->edges)
        free(edge->from), free(edge->to), free(edge->origin);
    free(self->entries.items);
    free(self->stages.items);
    free(self->edges.items);
    free(self->path);
    *self = (manifest){0};
}
