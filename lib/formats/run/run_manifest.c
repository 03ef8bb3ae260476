#include "formats/run/run_manifest.h"

#include "formats/run/run_folder.h"

/* Names stand in JSON keys and are compared with those of status.json, so they are made printable here. */
static char *name_from(const char *text, size_t size) {
    char *trimmed = text_trimmed(text, size), *name = text_printable(trimmed, strlen(trimmed), false);
    free(trimmed);
    return name;
}

static json_t *section_named(run_manifest *self, const char *name) {
    if (!json_object_get(self->sections, name))
        json_object_set_new(self->sections, name, json_object());
    return json_object_get(self->sections, name);
}

/* Two quotes in a row stand for one. */
static void unquote(char *value) {
    size_t size = strlen(value), used = 0;
    if (size < 2 || value[0] != '"' || value[size - 1] != '"')
        return;
    for (size_t at = 1; at < size - 1; at += value[at] == '"' ? 2 : 1)
        value[used++] = value[at];
    value[used] = '\0';
}

static void read_entry(json_t *section, const char *line) {
    const char *equals = strchr(line, '=');
    if (!equals)
        return;
    char *key = name_from(line, (size_t)(equals - line)), *value = text_trimmed(equals + 1, strlen(equals + 1));
    unquote(value);
    json_object_set_new(section, key, json_text(value));
    free(key), free(value);
}

static void read_edge(run_manifest *self, const char *line) {
    const char *arrow = strstr(line, "->");
    if (!arrow || arrow == line || !arrow[2])
        return;
    bool both_ways = arrow[-1] == '<';
    run_manifest_edge edge = {name_from(line, (size_t)(arrow - line) - both_ways),
                              name_from(arrow + 2, strlen(arrow + 2)), both_ways};
    if (!text_equal(edge.from, "*"))
        section_named(self, edge.from);
    section_named(self, edge.to);
    PUSH(&self->edges, edge);
}

run_manifest run_manifest_read(const char *run_folder) {
    run_manifest self = {.sections = json_object()};
    error ignored;
    if (!file_read(path_join(run_folder, RUN_MANIFEST).text, &self.text, &ignored) || !self.text.count)
        return self;
    text_list lines = text_split(self.text.items, '\n');
    json_t *section = NULL;
    bool in_wiring = false;
    EACH (line, &lines) {
        if (**line == '[' && text_ends(*line, "]")) {
            char *name = name_from(*line + 1, strlen(*line) - 2);
            in_wiring = text_equal(name, "wiring");
            section = in_wiring ? NULL : section_named(&self, name);
            free(name);
        } else if (**line != '#' && in_wiring) {
            read_edge(&self, *line);
        } else if (**line != '#' && section) {
            read_entry(section, *line);
        }
    }
    text_list_free(&lines);
    return self;
}

void run_manifest_free(run_manifest *self) {
    EACH (edge, &self->edges)
        free(edge->from), free(edge->to);
    free(self->edges.items);
    free(self->text.items);
    json_decref(self->sections);
}

const char *run_manifest_value(const run_manifest *self, const char *section, const char *key) {
    return json_get_text(json_object_get(self->sections, section), key);
}

const char *run_manifest_feeder(const run_manifest *self, const char *stage) {
    EACH (edge, &self->edges)
        if (!edge->both_ways && text_equal(edge->to, stage) && !text_equal(edge->from, "*"))
            return edge->from;
    return NULL;
}
