#include "text/jinja/jinja.h"

#include "base/text.h"
#include "text/jinja/evaluate.h"

struct jinja_template {
    char *name;
    jinja_arena arena;
    const jinja_node *first;
};

bool jinja_parse(text_slice source, const char *name, jinja_template **out, error *err) {
    *out = NULL;
    if (source.size > JINJA_SOURCE_BYTES)
        return fail(err, ERR_INPUT, "%s is longer than %s", name, figure_bytes(JINJA_SOURCE_BYTES).text);
    unicode_prepare();
    jinja_run run = {.name = name, .err = err, .line = 1};
    const jinja_node *first = jinja_parse_statements(&run, source);
    if (run.failed) {
        jinja_arena_free(&run.arena);
        return false;
    }
    *out = NEW(jinja_template);
    **out = (jinja_template){text_copy(name), run.arena, first};
    return true;
}

void jinja_free(jinja_template *self) {
    if (!self)
        return;
    jinja_arena_free(&self->arena);
    free(self->name);
    free(self);
}

static void drop_generation_regions(jinja_output *out) {
    size_t kept = 0;
    EACH (region, &out->regions)
        if (!region->generation)
            out->regions.items[kept++] = *region;
    out->regions.count = kept;
}

bool jinja_render(const jinja_template *self, const jinja_request *request, jinja_output *out, error *err) {
    jinja_run run = {.name = self->name, .err = err, .line = 1, .request = request, .output = out, .item = -1};
    out->text.count = out->regions.count = 0;
    buffer_append(&out->text, "", 0);
    jinja_scope *scope = jinja_scope_new(&run, NULL);
    for (size_t i = 0; i < request->variable_count; i++) {
        const jinja_variable *variable = &request->variables[i];
        jinja_store(&run, &scope->names, jinja_string(slice_from(variable->name)), jinja_import(&run, variable->value));
    }
    jinja_execute(&run, scope, self->first, &out->text);
    if (run.hid_generation)
        drop_generation_regions(out);
    jinja_arena_free(&run.arena);
    return !run.failed;
}

void jinja_output_free(jinja_output *out) {
    free(out->text.items);
    free(out->regions.items);
    *out = (jinja_output){0};
}
