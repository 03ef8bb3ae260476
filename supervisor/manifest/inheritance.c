#include "inheritance.h"

#include <errno.h>

#include "base/secret.h"
#include "formats/run/run_folder.h"

/* What the earlier starts left in the run folder. */
typedef struct {
    manifest resolved;
    json_t *local;   /* by full key */
    json_t *derived; /* by full key, what the stages chose; NULL in a folder of the first release */
    bool had_hosts;
} earlier_keys;

typedef struct {
    const char *section, *key;
} key_place;

static key_place place_of(const pipeline_stage *owner, const char *name) {
    return text_starts(name, "run.") ? (key_place){"run", name + strlen("run.")} : (key_place){owner->name, name};
}

static const char *value_in(const manifest *keys, const pipeline_stage *owner, const char *name) {
    const key_place at = place_of(owner, name);
    return manifest_value(keys, at.section, at.key);
}

/* These say how this one start is spread over hosts, or where the run is. */
static bool is_of_one_start(const char *name) {
    return text_equal(name, "run.dir") || text_equal(name, "run.hosts") || text_equal(name, "run.host_rank") ||
           text_equal(name, "run.leader");
}

static const char *earlier_value(const earlier_keys *earlier, const pipeline_stage *owner, const json_t *declared) {
    const char *name = json_get_text(declared, "name");
    if (is_of_one_start(name) || (earlier->had_hosts && json_get_flag(declared, "per_host"))) /* it would be host 0's */
        return NULL;
    return json_get_flag(declared, "local") ? json_get_text(earlier->local, option_full_name(owner, name).text)
                                            : value_in(&earlier->resolved, owner, name);
}

/* As a new `epochs` displaces the run's `steps`. */
static bool is_displaced(const pipeline *line, const earlier_keys *earlier, const pipeline_stage *owner,
                         const char *name) {
    const json_t *rival;
    EACH (other, &line->stages) {
        EACH_DECLARED (rival, other) {
            if (!text_equal(json_get_text(rival, "clears"), name) || (other != owner && !text_starts(name, "run.")))
                continue;
            const char *given = value_in(&line->manifest, other, json_get_text(rival, "name"));
            if (given && !text_equal(given, value_in(&earlier->resolved, other, json_get_text(rival, "name"))))
                return true;
        }
    }
    return false;
}

/* `key=` on the command line asks for the default. `auto` for a key that must stay was settled by the first start. */
static bool is_left_open(const pipeline *line, const manifest_entry *entry, const json_t *declared) {
    return !entry || (!*entry->value && !entry->overridden) ||
           (text_equal(entry->value, "auto") && option_resumes_as(declared, "fixed") &&
            (line->has_saved || !entry->overridden));
}

static bool is_set_otherwise(const pipeline *line, const earlier_keys *earlier, const char *section, const char *key) {
    const manifest_entry *entry = manifest_find(&line->manifest, section, key);
    return entry && (*entry->value || entry->overridden) &&
           !text_equal(manifest_value(&line->manifest, section, key), manifest_value(&earlier->resolved, section, key));
}

/* The first release did not note what its stages derived. It was these keys, from the model or the kind of tuning. */
static bool is_outdated_in_first_release(const pipeline *line, const earlier_keys *earlier, const char *key) {
    const bool follows_tune = text_equal(key, "trainer.weight_decay") || text_starts(key, "trainer.lora_") ||
                              text_equal(key, "trainer.rslora") || text_equal(key, "trainer.prompt_len");
    const bool other_tune = is_set_otherwise(line, earlier, "trainer", "tune"),
               other_model = is_set_otherwise(line, earlier, "run", "model") ||
                             is_set_otherwise(line, earlier, "trainer", "adapter");
    if (text_equal(key, "loader.seq_len"))
        return other_model || other_tune || is_set_otherwise(line, earlier, "loader", "data");
    return follows_tune ? other_tune
                        : other_model && (text_equal(key, "run.task") || text_equal(key, "loader.image_size"));
}

/* Until something is saved, what the stages derived is left to them again. It comes out the same unless a key or a file
 * that it follows has changed, and only they can tell that of a file. */
static void inherit(pipeline *line, const earlier_keys *earlier, const pipeline_stage *owner, const json_t *declared) {
    const char *name = json_get_text(declared, "name"), *value = earlier_value(earlier, owner, declared);
    const key_place at = place_of(owner, name);
    const manifest_entry *entry = manifest_find(&line->manifest, at.section, at.key);
    if (!value || !is_left_open(line, entry, declared) ||
        (!entry && text_equal(value, json_get_text(declared, "default"))) || is_displaced(line, earlier, owner, name))
        return;
    const file_path key = option_full_name(owner, name);
    const bool derived = text_equal(value, json_get_text(earlier->derived, key.text));
    if (!line->has_saved && (earlier->derived ? derived : is_outdated_in_first_release(line, earlier, key.text)))
        return;
    manifest_set(&line->manifest,
                 (manifest_entry){text_copy(at.section), text_copy(at.key), text_copy(value),
                                  text_copy(earlier->resolved.path), .inherited = true, .derived = derived});
}

static pipeline_stage own_keys(void) {
    return (pipeline_stage){"run", .description = json_build("{so}", "options", pipeline_describe_own_keys())};
}

static bool has_saved(const char *folder) {
    step_list steps = run_checkpoint_steps(folder);
    free(steps.items);
    return steps.count || path_exists(path_join(folder, RUN_FINAL "/" FINAL_STAMP).text);
}

/* run.pipe is written when training begins. Before that, a file of that name is the user's. */
static bool is_resumed(const char *folder) {
    const file_path path = path_join(folder, RUN_MANIFEST);
    buffer text = {0};
    const bool has_begun =
        has_saved(folder) ? path_exists(path.text)
                          : file_read(path.text, &text, &(error){0}) && text_starts(text.items, RUN_MANIFEST_HEADING);
    free(text.items);
    return has_begun;
}

void inheritance_apply_commands(pipeline *line) {
    const char *folder = line->folder.text;
    const file_path path = path_join(folder, RUN_LOCAL);
    json_t *local; /* inheritance_apply says why it cannot be read */
    if (!is_resumed(folder) || !json_read_file(path.text, &local, &(error){0}))
        return;
    const bool is_copy = !text_equal(json_get_text(local, "folder"), run_folder_mark(folder).text);
    EACH (stage, &line->manifest.stages) {
        const char *kept = json_get_text(json_object_get(local, "keys"), path_format("%s.command", stage->name).text);
        if (kept && !is_copy && is_left_open(line, manifest_find(&line->manifest, stage->name, "command"), NULL))
            manifest_set(&line->manifest, (manifest_entry){text_copy(stage->name), text_copy("command"),
                                                           text_copy(kept), text_copy(path.text), .inherited = true});
    }
    json_decref(local);
}

/* Or the shipped stage would take over without a word. */
static bool check_lost_commands(const pipeline *line, const json_t *local, error *err) {
    EACH (owner, &line->stages) {
        const file_path key = option_full_name(owner, "command");
        const json_t *kept = json_object_get(json_object_get(local, "keys"), key.text);
        if (kept && is_left_open(line, manifest_find(&line->manifest, owner->name, "command"), NULL))
            return fail(err, ERR_INPUT, "%s %s; give it again, or set `%s=` for the shipped stage", key.text,
                        json_is_null(kept) ? "held a secret, so the run did not keep it"
                                           : "is not run from a copy of a run folder, which may be somebody else's",
                        key.text);
    }
    return true;
}

bool inheritance_apply(pipeline *line, error *err) {
    const char *folder = line->folder.text;
    if (!is_resumed(folder))
        return true;
    line->has_saved = has_saved(folder);
    earlier_keys earlier = {.had_hosts = path_exists(path_join(folder, RUN_LEADER).text)};
    json_t *local;
    error cause;
    bool ok = manifest_read(&earlier.resolved, path_join(folder, RUN_MANIFEST).text, err);
    line->earlier = json_object();
    EACH (entry, &earlier.resolved.entries)
        json_object_set_new(line->earlier, path_format("%s.%s", entry->section, entry->key).text,
                            json_text(entry->value));
    /* The first release wrote none, and one that is no JSON is the user's. */
    if (!json_read_file(path_join(folder, RUN_LOCAL).text, &local, &cause) && cause.system_cause != 0 &&
        cause.system_cause != ENOENT)
        ok = fail(err, ERR_INPUT, "%s", cause.text);
    if (text_equal(json_get_text(local, "folder"), run_folder_mark(folder).text))
        earlier.local = json_object_get(local, "keys");
    earlier.derived = json_object_get(local, "derived");
    ok = ok && check_lost_commands(line, local, err);
    const pipeline_stage own = own_keys();
    const json_t *declared;
    if (ok) {
        EACH_DECLARED (declared, &own)
            inherit(line, &earlier, &own, declared);
        EACH (owner, &line->stages)
            EACH_DECLARED (declared, owner)
                inherit(line, &earlier, owner, declared);
    }
    json_decref(own.description);
    json_decref(local);
    manifest_free(&earlier.resolved);
    return ok;
}

json_t *inheritance_list(const pipeline *line, const pipeline_stage *owner, bool only_derived) {
    json_t *names = json_array();
    const json_t *declared;
    EACH_DECLARED (declared, owner) {
        const key_place at = place_of(owner, json_get_text(declared, "name"));
        const manifest_entry *entry = manifest_find(&line->manifest, at.section, at.key);
        if (entry && entry->inherited && (entry->derived || !only_derived))
            json_array_append(names, json_object_get(declared, "name"));
    }
    return names;
}

static void gather_local(const pipeline *line, const pipeline_stage *owner, json_t *keys) {
    const json_t *declared;
    EACH_DECLARED (declared, owner) {
        const char *name = json_get_text(declared, "name"), *given = value_in(&line->manifest, owner, name);
        if (given && json_get_flag(declared, "local"))
            json_object_set_new(keys, option_full_name(owner, name).text, json_text(given));
    }
}

static void gather_derived(const pipeline *line, const pipeline_stage *owner, json_t *derived) {
    const json_t *declared;
    EACH_DECLARED (declared, owner) {
        const char *name = json_get_text(declared, "name"), *value = json_get_text(owner->values, name);
        const key_place at = place_of(owner, name);
        const manifest_entry *entry = manifest_find(&line->manifest, at.section, at.key);
        const bool is_given = entry && *entry->value && !entry->derived && !text_equal(entry->value, "auto");
        if (value && !is_given && !json_get_flag(declared, "local") &&
            !text_equal(value, json_get_text(declared, "default")))
            json_object_set_new(derived, option_full_name(owner, name).text, json_text(value));
    }
}

bool inheritance_save(const pipeline *line, error *err) {
    json_t *keys = json_object(), *derived = json_object();
    const pipeline_stage own = own_keys();
    gather_local(line, &own, keys);
    EACH (owner, &line->stages) {
        const char *command = manifest_value(&line->manifest, owner->name, "command");
        if (command) /* one with a secret is not stored, and stands as null */
            json_object_set_new(keys, option_full_name(owner, "command").text,
                                secret_is_in(command) ? json_null() : json_text(command));
        gather_local(line, owner, keys);
        gather_derived(line, owner, derived);
    }
    json_t *file =
        json_build("{ss so so}", "folder", run_folder_mark(line->folder.text).text, "keys", keys, "derived", derived);
    const bool ok = json_write_file(path_join(line->folder.text, RUN_LOCAL).text, file, true, err);
    json_decref(file);
    json_decref(own.description);
    return ok;
}
