#include "pipeline.h"

#include "wire/message.h"

enum { MOST_PROCESSES = 1024 };

member *pipeline_member(const pipeline *self, const char *name) {
    EACH (each, &self->members)
        if (text_equal(each->name, name))
            return each;
    return NULL;
}

bool member_lists(const member *self, const char *list, const char *word) {
    size_t index;
    const json_t *each;
    json_array_foreach (json_object_get(self->description, list), index, each)
        if (text_equal(json_string_value(each), word))
            return true;
    return false;
}

file_path option_full_name(const member *owner, const char *option) {
    return text_starts(option, "run.") ? path_format("%s", option) : path_format("%s.%s", owner->name, option);
}

static manifest_entry *entry_of(const pipeline *self, const member *owner, const char *option) {
    return text_starts(option, "run.") ? manifest_find(&self->manifest, "run", option + strlen("run."))
                                       : manifest_find(&self->manifest, owner->name, option);
}

void pipeline_locate_error(const pipeline *self, const member *owner, const char *option, error *err) {
    const manifest_entry *entry = entry_of(self, owner, option);
    error_prefix(err, "%s", option_full_name(owner, option).text);
    if (!entry || !entry->overridden)
        error_prefix(err, "%s", entry ? entry->origin : self->manifest.path);
}

static bool is_shipped(const char *stage) {
    return path_exists(path_format("%s/gradpipe-%s", path_programs().text, stage).text);
}

static bool refuse_stage(const pipeline *self, const char *name, const char *origin, error *err) {
    if (text_equal(name, "run") || text_equal(name, "wiring"))
        return fail(err, ERR_INPUT, "%s: [%s] is not a stage", origin, name);
    if (is_shipped(name))
        return fail(err, ERR_INPUT, "%s: the [wiring] of %s leaves out the %s", origin, self->manifest.path, name);
    nearest_name nearest = {.wanted = name};
    text_list programs = {0};
    nearest_offer(&nearest, "run");
    nearest_offer(&nearest, "wiring");
    folder_list(path_programs().text, &programs, err);
    EACH (program, &programs)
        if (text_starts(*program, "gradpipe-"))
            nearest_offer(&nearest, *program + strlen("gradpipe-"));
    EACH (stage, &self->manifest.stages)
        if (manifest_value(&self->manifest, stage->name, "command"))
            nearest_offer(&nearest, stage->name);
    if (nearest.best)
        error_set(err, ERR_INPUT, "%s: there is no stage `%s`; did you mean `%s`?", origin, name, nearest.best);
    else
        error_set(err, ERR_INPUT, "%s: there is no stage `%s`; a stage of your own needs a section with a `command`",
                  origin, name);
    text_list_free(&programs);
    return false;
}

static bool check_description(const json_t *description, error *err) {
    int64_t protocol;
    json_t *options, *ports, *each;
    const char *text;
    size_t index;
    if (!json_take(description, err, "its description", "{sI so so s[]}", "protocol", &protocol, "options", &options,
                   "ports", &ports, "commands"))
        return false;
    if (protocol != PROTOCOL_VERSION)
        return fail(err, ERR_INPUT, "it speaks protocol version %" PRId64 ", not %d", protocol, PROTOCOL_VERSION);
    json_array_foreach (options, index, each)
        if (!json_take(each, err, "an option in its description", "{ss}", "name", &text))
            return false;
    json_array_foreach (ports, index, each)
        if (!json_take(each, err, "a port in its description", "{ss ss}", "type", &text, "direction", &text))
            return false;
    return true;
}

static bool add_member(pipeline *self, const manifest_stage *stage, error *err) {
    member added = {stage->name, manifest_value(&self->manifest, stage->name, "command"), stage->origin,
                    .fingerprints = json_object()};
    if (added.command)
        added.origin = manifest_find(&self->manifest, stage->name, "command")->origin;
    else if (!is_shipped(stage->name))
        return refuse_stage(self, stage->name, stage->origin, err);
    int code;
    if (!spawn_ask((spawn_request){added.name, added.command, .mode = "--describe"}, &added.description, &code, err))
        return wrap(err, "%s", added.origin);
    PUSH(&self->members, added);
    return check_description(added.description, err) || wrap(err, "%s: %s", added.origin, added.name);
}

/* Names the closest key of the same section; or the same key in another, since that is the commoner slip. */
static bool refuse_key(const pipeline *self, const manifest_entry *entry, error *err) {
    bool in_run = text_equal(entry->section, "run");
    nearest_name nearest = {.wanted = entry->key};
    nearest_offer(&nearest, in_run ? "dir" : "command");
    const char *elsewhere = text_equal(entry->key, "dir") ? "run" : NULL;
    const json_t *option;
    EACH (owner, &self->members) {
        EACH_DECLARED (option, owner) {
            const char *name = json_get_text(option, "name");
            const char *section = text_starts(name, "run.") ? "run" : owner->name,
                       *key = text_starts(name, "run.") ? name + strlen("run.") : name;
            if (text_equal(section, entry->section))
                nearest_offer(&nearest, key);
            else if (text_equal(key, entry->key))
                elsewhere = section;
        }
    }
    if (!elsewhere && !nearest.best)
        return fail(err, ERR_INPUT, "%s: unknown key %s.%s", entry->origin, entry->section, entry->key);
    return fail(err, ERR_INPUT, "%s: unknown key %s.%s; did you mean %s.%s?", entry->origin, entry->section, entry->key,
                elsewhere ? elsewhere : entry->section, elsewhere ? entry->key : nearest.best);
}

static bool check_key(const pipeline *self, const manifest_entry *entry, error *err) {
    bool in_run = text_equal(entry->section, "run");
    if (!in_run && !pipeline_member(self, entry->section))
        return refuse_stage(self, entry->section, entry->origin, err);
    if (text_equal(entry->key, in_run ? "dir" : "command"))
        return true;
    const json_t *option;
    EACH (owner, &self->members)
        EACH_DECLARED (option, owner)
            if (entry_of(self, owner, json_get_text(option, "name")) == entry)
                return true;
    return refuse_key(self, entry, err);
}

static void clear_rivals(pipeline *self, const member *owner) {
    const json_t *option;
    EACH_DECLARED (option, owner) {
        const manifest_entry *entry = entry_of(self, owner, json_get_text(option, "name"));
        const char *clears = json_get_text(option, "clears");
        manifest_entry *rival =
            clears && entry && entry->overridden && *entry->value ? entry_of(self, owner, clears) : NULL;
        if (rival && !rival->overridden)
            *rival->value = '\0';
    }
}

static bool check_options(const pipeline *self, member *owner, error *err) {
    const json_t *option;
    EACH_DECLARED (option, owner) {
        const manifest_entry *entry = entry_of(self, owner, json_get_text(option, "name"));
        if (entry && *entry->value)
            PUSH(&owner->flags, text_format("--%s=%s", json_get_text(option, "name"), entry->value));
    }
    json_t *answer;
    int code;
    if (!spawn_ask((spawn_request){owner->name, owner->command, "--check", .flags = &owner->flags}, &answer, &code,
                   err))
        return wrap(err, "%s", owner->origin);
    if (code != 0) {
        const char *key = json_get_text(answer, "key"), *cause = json_get_text(answer, "cause");
        error_set(err, ERR_INPUT, "%s", cause ? cause : "it refused its options");
        if (!key || !*key)
            return wrap(err, "%s: %s", owner->origin, owner->name);
        pipeline_locate_error(self, owner, key, err);
        return false;
    }
    int64_t processes = json_get_integer(answer, "processes", 1);
    owner->processes = (int)processes;
    owner->values = json_object();
    json_object_update(owner->values, json_object_get(answer, "values"));
    json_decref(answer);
    return (processes >= 1 && processes <= MOST_PROCESSES) ||
           fail(err, ERR_INPUT, "%s: %s asks for %" PRId64 " processes; it may have 1 to %d", owner->origin,
                owner->name, processes, MOST_PROCESSES);
}

static file_path run_folder(const manifest *written) {
    const char *typed = manifest_value(written, "run", "dir"), *name = path_name(written->path);
    if (typed)
        return path_expand(typed);
    return path_format("runs/%.*s", (int)(strlen(name) - (text_ends(name, ".pipe") ? strlen(".pipe") : 0)), name);
}

bool pipeline_assemble(pipeline *self, error *err) {
    self->folder = run_folder(&self->manifest);
    EACH (stage, &self->manifest.stages)
        if (!add_member(self, stage, err))
            return false;
    if (!self->members.count)
        return fail(err, ERR_INPUT, "%s: the manifest has no stage", self->manifest.path);
    EACH (entry, &self->manifest.entries)
        if (!check_key(self, entry, err))
            return false;
    EACH (owner, &self->members)
        clear_rivals(self, owner);
    EACH (owner, &self->members)
        if (!check_options(self, owner, err))
            return false;
    return true;
}

bool pipeline_check_evaluation(const pipeline *self, error *err) {
    const json_t *option;
    EACH (owner, &self->members) {
        EACH_DECLARED (option, owner) {
            const char *name = json_get_text(option, "name");
            const manifest_entry *entry = entry_of(self, owner, name);
            bool absent = !member_lists(owner, "commands", "eval") && !text_starts(name, "run.");
            if (entry && entry->overridden && *entry->value && (absent || json_get_flag(option, "training_only")))
                return fail(err, ERR_INPUT, "%s has no effect on eval", option_full_name(owner, name).text);
        }
    }
    return true;
}
