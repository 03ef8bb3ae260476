#include "pipeline.h"

#include "formats/run/run_folder.h"
#include "inheritance.h"
#include "removed_kernels.h"
#include "secrets.h"
#include "translation.h"

enum { MOST_PROCESSES = 1024, ANSWER_SECONDS = 120 };

#define AT(field) OPTION_AT(run_settings, field)
static const option own_options[] = {
    {"run.dir", AT(dir), .help = "The run folder. Unset, it is runs/ and the manifest's name."},
    {"run.max_restarts", AT(max_restarts), .fallback = "10", .resume = RESUME_FREE, .training_only = true,
     .help = "How often processes may be restarted without the run passing its highest step so far."},
    {"run.stall_timeout", AT(stall_timeout), .fallback = "5m", .resume = RESUME_FREE,
     .help = "A time after which a process that shows no sign of life counts as dead."},
    {"run.hosts", AT(hosts), .min = 1, .max = 1024, .resume = RESUME_FREE, .training_only = true,
     .help = "How many hosts run this command on one shared run folder. Unset, it is srun's tasks, or else 1."},
    {"run.host_rank", AT(host_rank), .resume = RESUME_FREE, .training_only = true,
     .help = "Which of them this is, from 0. Unset, it is srun's."},
    {"run.leader", AT(leader), .resume = RESUME_FREE, .training_only = true,
     .help = "Where host 0 listens for the others, as tcp://HOST:PORT. Under srun it may be unset."},
    {"run.key", AT(key), .resume = RESUME_FREE, .per_host = true, .local = true,
     .help = "A file from `gradpipe keygen`; only its holders may join. Under srun it may be unset."},
    {"run.host_timeout", AT(host_timeout), .fallback = "30s", .resume = RESUME_FREE, .training_only = true,
     .help = "A time after which a silent host counts as lost."},
    {"run.rejoin_timeout", AT(rejoin_timeout), .fallback = "10m", .resume = RESUME_FREE, .training_only = true,
     .help = "How long the others wait for a host that is lost, or has yet to join."},
    {"run.shard_across_hosts", AT(shard_across_hosts), .fallback = "false", .resume = RESUME_FREE,
     .training_only = true,
     .help = "With several hosts, trainer.zero shares the state out over the replicas of all, and each host saves its "
             "part. Otherwise each host holds a whole copy."},
    {0},
};

json_t *pipeline_describe_own_keys(void) {
    return options_describe((const option_group[]){{own_options, NULL}, {0}});
}

pipeline_stage *pipeline_find(const pipeline *self, const char *name) {
    EACH (each, &self->stages)
        if (text_equal(each->name, name) && !each->is_added_logger)
            return each;
    return NULL;
}

bool pipeline_uses(const pipeline *self, const char *key) {
    const json_t *declared;
    EACH (owner, &self->stages)
        EACH_DECLARED (declared, owner)
            if (text_equal(json_get_text(declared, "uses"), key) &&
                json_get_text(owner->values, json_get_text(declared, "name")))
                return true;
    return false;
}

file_path option_full_name(const pipeline_stage *owner, const char *key) {
    return !owner || text_starts(key, "run.") ? path_format("%s", key) : path_format("%s.%s", owner->name, key);
}

static manifest_entry *entry_of(const pipeline *self, const pipeline_stage *owner, const char *key) {
    return !owner || text_starts(key, "run.") ? manifest_find(&self->manifest, "run", key + strlen("run."))
                                              : manifest_find(&self->manifest, owner->name, key);
}

void pipeline_locate_error(const pipeline *self, const pipeline_stage *owner, const char *key, error *err) {
    const manifest_entry *entry = entry_of(self, owner, key);
    error_prefix(err, "%s", option_full_name(owner, key).text);
    if (entry && entry->inherited)
        error_prefix(err, "kept from %s", entry->origin);
    else if (!entry || !entry->overridden)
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

static bool describe(pipeline_stage *owner, error *err) {
    int code;
    if (!spawn_ask((spawn_request){owner->name, owner->command, .mode = "--describe"}, ANSWER_SECONDS,
                   &owner->description, &code, err))
        return wrap(err, "%s", owner->origin);
    return description_check(owner->description, err) || wrap(err, "%s: %s", owner->origin, owner->name);
}

static bool add_stage(pipeline *self, const manifest_stage *stage, error *err) {
    pipeline_stage added = {stage->name, manifest_value(&self->manifest, stage->name, "command"), stage->origin,
                            .fingerprints = json_object()};
    if (added.command)
        added.origin = manifest_find(&self->manifest, stage->name, "command")->origin;
    else if (!is_shipped(stage->name))
        return refuse_stage(self, stage->name, stage->origin, err);
    PUSH(&self->stages, added);
    return describe(&self->stages.items[self->stages.count - 1], err);
}

static const char *own_key(const option *row) {
    return row->name + strlen("run.");
}

static bool is_own_key(const char *key) {
    for (const option *row = own_options; row->name; row++)
        if (text_equal(key, own_key(row)))
            return true;
    return false;
}

/* Suggests the same key in another section, which is the commonest mistake; else our key for another tool's setting;
 * else the closest key. */
static bool refuse_key(const pipeline *self, const manifest_entry *entry, error *err) {
    bool in_run = text_equal(entry->section, "run");
    nearest_name nearest = {.wanted = entry->key};
    for (const option *row = own_options; row->name; row++)
        nearest_offer(&nearest, in_run ? own_key(row) : "command");
    const char *elsewhere = is_own_key(entry->key) ? "run" : NULL;
    const json_t *declared;
    EACH (owner, &self->stages) {
        EACH_DECLARED (declared, owner) {
            const char *name = json_get_text(declared, "name");
            const char *section = text_starts(name, "run.") ? "run" : owner->name,
                       *key = text_starts(name, "run.") ? name + strlen("run.") : name;
            if (text_equal(section, entry->section))
                nearest_offer(&nearest, key);
            else if (text_equal(key, entry->key))
                elsewhere = section;
        }
    }
    const char *advice = elsewhere ? NULL : translation_advice(entry->key);
    if (advice)
        return fail(err, ERR_INPUT, "%s: unknown key %s.%s; %s", entry->origin, entry->section, entry->key, advice);
    if (!elsewhere && !nearest.best)
        return fail(err, ERR_INPUT, "%s: unknown key %s.%s", entry->origin, entry->section, entry->key);
    return fail(err, ERR_INPUT, "%s: unknown key %s.%s; did you mean %s.%s?", entry->origin, entry->section, entry->key,
                elsewhere ? elsewhere : entry->section, elsewhere ? entry->key : nearest.best);
}

static bool check_key(const pipeline *self, const manifest_entry *entry, error *err) {
    bool in_run = text_equal(entry->section, "run");
    if (!in_run && !pipeline_find(self, entry->section))
        return refuse_stage(self, entry->section, entry->origin, err);
    if (in_run ? is_own_key(entry->key) : text_equal(entry->key, "command"))
        return true;
    const json_t *declared;
    EACH (owner, &self->stages)
        EACH_DECLARED (declared, owner)
            if (entry_of(self, owner, json_get_text(declared, "name")) == entry)
                return true;
    return refuse_key(self, entry, err);
}

static void clear_rivals(pipeline *self, const pipeline_stage *owner) {
    const json_t *declared;
    EACH_DECLARED (declared, owner) {
        const manifest_entry *entry = entry_of(self, owner, json_get_text(declared, "name"));
        const char *clears = json_get_text(declared, "clears");
        manifest_entry *rival =
            clears && entry && entry->overridden && *entry->value ? entry_of(self, owner, clears) : NULL;
        if (rival && !rival->overridden)
            *rival->value = '\0';
    }
}

static bool is_runs_own(const manifest *written) {
    return text_equal(path_name(written->path), RUN_MANIFEST) && run_folder_is(path_folder(written->path).text);
}

/* Drops a value that the stage refuses, if the value was only kept from the stored run and may change. */
static bool drop_inherited(const pipeline *self, const pipeline_stage *owner, const char *key) {
    const json_t *declared = description_option(owner->description, key);
    manifest_entry *entry = declared && !text_starts(key, "run.") ? entry_of(self, owner, key) : NULL;
    const bool is_kept =
        entry &&
        (entry->inherited || (removed_kernels_are_in(entry) && !entry->overridden && is_runs_own(&self->manifest)));
    if (!is_kept || (self->has_saved && !option_resumes_as(declared, "free")))
        return false;
    *entry->value = '\0';
    entry->inherited = false;
    return true;
}

static bool check_options(const pipeline *self, pipeline_stage *owner, error *err) {
    const json_t *declared;
    EACH_DECLARED (declared, owner) {
        const manifest_entry *entry = entry_of(self, owner, json_get_text(declared, "name"));
        if (entry && *entry->value)
            PUSH(&owner->flags, text_format("--%s=%s", json_get_text(declared, "name"), entry->value));
    }
    json_t *answer;
    int code;
    if (!spawn_ask((spawn_request){owner->name, owner->command, "--check", .flags = &owner->flags}, ANSWER_SECONDS,
                   &answer, &code, err))
        return wrap(err, "%s", owner->origin);
    if (code != 0) {
        const char *key = json_get_text(answer, "key"), *cause = json_get_text(answer, "cause");
        if (drop_inherited(self, owner, key)) {
            json_decref(answer);
            text_list_free(&owner->flags);
            return check_options(self, owner, err);
        }
        error_set(err, ERR_INPUT, "%s", cause ? cause : "it refused its options");
        if (!key || !*key)
            return wrap(err, "%s: %s", owner->origin, owner->name);
        if (removed_kernels_are_in(entry_of(self, owner, key)))
            error_set(err, ERR_INPUT, REMOVED_KERNELS_ADVICE);
        pipeline_locate_error(self, owner, key, err);
        return false;
    }
    int64_t processes = json_get_integer(answer, "processes", 1);
    owner->processes = (int)processes;
    owner->values = json_object();
    json_object_update(owner->values, json_object_get(answer, "values"));
    json_decref(answer);
    if (!description_check_values(owner->values, err))
        return wrap(err, "%s: %s", owner->origin, owner->name);
    return (processes >= 1 && processes <= MOST_PROCESSES) ||
           fail(err, ERR_INPUT, "%s: %s asks for %" PRId64 " processes; it may have 1 to %d", owner->origin,
                owner->name, processes, MOST_PROCESSES);
}

/* A run's own run.pipe stands for the folder that holds it, which may have been moved or copied since. */
static file_path run_folder(const manifest *written) {
    const char *typed = manifest_value(written, "run", "dir"), *name = path_name(written->path);
    const bool is_overridden = typed && manifest_find(written, "run", "dir")->overridden;
    if (!is_overridden && is_runs_own(written))
        return path_folder(written->path);
    if (typed)
        return path_expand(typed);
    return path_format("runs/%.*s", (int)(strlen(name) - (text_ends(name, ".pipe") ? strlen(".pipe") : 0)), name);
}

static bool read_own_keys(pipeline *self, error *err) {
    static text_list flags; /* the settings borrow from them */
    for (const option *row = own_options; row->name; row++)
        if (manifest_value(&self->manifest, "run", own_key(row)))
            PUSH(&flags, text_format("--%s=%s", row->name, manifest_value(&self->manifest, "run", own_key(row))));
    if (options_parse((const option_group[]){{own_options, &self->settings}, {0}}, (int)flags.count, flags.items, NULL,
                      &self->own_values, err) &&
        (self->settings.stall_timeout.unit == EVERY_SECONDS ||
         fail_key(err, "run.stall_timeout", "must be a time, such as 30s or 5m")))
        return true;
    pipeline_locate_error(self, NULL, path_format("%s", err->key).text, err);
    return false;
}

static bool check_takes_part(const pipeline_stage *owner, const char *command, error *err) {
    return stage_declares(owner, "commands", command) ||
           fail(err, ERR_INPUT, "%s: %s does not list `%s` among the `commands` in its description", owner->origin,
                owner->name, command);
}

bool pipeline_replace(pipeline *self, pipeline_stage *owner, const char *command, json_t *dropped, error *err) {
    pipeline_stage next = {owner->name, text_copy(command), "the new command", .fingerprints = json_object()};
    if (!*command || strchr(command, '\n')) /* run.pipe could not hold it */
        return fail(err, ERR_INPUT, "%s must be one line, and not empty", next.origin);
    if (!secrets_check_value(next.origin, command, err) || !describe(&next, err) || !check_options(self, &next, err) ||
        !check_takes_part(&next, "run", err))
        return false;
    EACH (entry, &self->manifest.entries)
        if (text_equal(entry->section, owner->name) && *entry->value && !entry->inherited &&
            !text_equal(entry->key, "command") && !description_option(next.description, entry->key))
            json_array_append_new(dropped, json_text(option_full_name(owner, entry->key).text));
    *owner = next;
    return true;
}

bool pipeline_assemble(pipeline *self, bool resumes, error *err) {
    self->folder = run_folder(&self->manifest);
    if (!secrets_check_manifest(&self->manifest, err) || !read_own_keys(self, err))
        return false;
    if (resumes)
        inheritance_apply_commands(self);
    EACH (stage, &self->manifest.stages)
        if (!add_stage(self, stage, err))
            return false;
    if (!self->stages.count)
        return fail(err, ERR_INPUT, "%s: the manifest has no stage", self->manifest.path);
    EACH (entry, &self->manifest.entries)
        if (!check_key(self, entry, err))
            return false;
    EACH (owner, &self->stages)
        clear_rivals(self, owner);
    if (resumes && !(inheritance_apply(self, err) && read_own_keys(self, err)))
        return false;
    EACH (owner, &self->stages)
        if (!check_options(self, owner, err))
            return false;
    if (resumes)
        removed_kernels_report(self);
    RESERVE(&self->stages, 1 + PIPELINE_MOST_JOINERS); /* so that more loggers do not move the others */
    return true;
}

bool pipeline_needs_added_logger(const pipeline *self) {
    EACH (each, &self->stages)
        if (!each->is_added_logger && json_get_flag(each->description, "keeps_record"))
            return false;
    const pipeline_stage *logger = pipeline_find(self, "logger");
    return logger && stage_declared_port(logger, "events", "in");
}

bool pipeline_has_added_logger(const pipeline *self) {
    return self->stages.items[self->stages.count - 1].is_added_logger;
}

bool pipeline_settle_added_logger(pipeline *self, error *err) {
    static char charts[] = "--tensorboard=false", terminal[] = "--terminal=false", *flags[] = {charts, terminal};
    static pipeline_stage added_logger = {.name = "logger.record",
                                          .command = "exec gradpipe-logger",
                                          .flags = {flags, .count = COUNT(flags)},
                                          .origin = "the shipped logger",
                                          .processes = 1,
                                          .is_added_logger = true};
    self->stages.count -= pipeline_has_added_logger(self) && !pipeline_needs_added_logger(self);
    if (pipeline_has_added_logger(self) || !pipeline_needs_added_logger(self))
        return true;
    if (!added_logger.description && !describe(&added_logger, err))
        return false;
    PUSH(&self->stages, added_logger);
    return true;
}

static bool check_evaluation(const pipeline *self, error *err) {
    for (const option *row = own_options; row->name; row++)
        if (row->training_only && manifest_value(&self->manifest, "run", own_key(row)))
            return fail(err, ERR_INPUT, "%s has no effect on eval", row->name);
    if (self->settings.key && !pipeline_uses(self, "run.key"))
        return fail(err, ERR_INPUT, "run.key has no effect on eval");
    const json_t *declared;
    EACH (owner, &self->stages) {
        EACH_DECLARED (declared, owner) {
            const char *name = json_get_text(declared, "name");
            const manifest_entry *entry = entry_of(self, owner, name);
            bool absent = !stage_declares(owner, "commands", "eval") && !text_starts(name, "run.");
            if (entry && entry->overridden && *entry->value && (absent || json_get_flag(declared, "training_only")))
                return fail(err, ERR_INPUT, "%s has no effect on eval", option_full_name(owner, name).text);
        }
    }
    return true;
}

bool pipeline_check_command(const pipeline *self, const char *command, error *err) {
    bool any = false;
    EACH (owner, &self->stages) {
        const bool is_needed = text_equal(command, "run") || stage_declares(owner, "facts", "data");
        if (is_needed && !check_takes_part(owner, command, err))
            return false;
        any |= stage_declares(owner, "commands", command);
    }
    if (!any)
        return fail(err, ERR_INPUT, "%s: none of its stages takes part in `%s`", self->manifest.path, command);
    return !text_equal(command, "eval") || check_evaluation(self, err);
}
