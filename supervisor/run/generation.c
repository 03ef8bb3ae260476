/* A generation: one start of all stages, at the run's beginning or after a rollback, up to the word `go`. */
#include "detach.h"
#include "formats/model_folder.h"
#include "formats/run/run_folder.h"
#include "supervisor/hosts/hosts.h"
#include "supervisor/manifest/identity.h"
#include "supervisor/manifest/inheritance.h"

/* `eval` has no folder of its own, and follows the run that it measures. */
static json_t *earlier_pins(const supervisor *self) {
    const char *model = manifest_value(&self->line->manifest, "run", "model");
    const bool evaluates = model && text_equal(self->command, "eval");
    return run_pins(evaluates ? model_folder_run(path_expand(model).text).text : self->line->folder.text);
}

/* The logger that writes metrics.jsonl gets what the previous one left with the supervisor, even if their names
 * differ. */
static const char *kept_name_of(const pipeline_stage *owner, const char *name) {
    return json_get_flag(owner->description, "keeps_record") ? "the record" : name;
}

static bool values_are_in(const json_t *some, const json_t *all) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)some, key, value)
        if (!json_is_null(value) && !json_equal(value, json_object_get(all, key)))
            return false;
    return true;
}

/* A key that the run's release did not have yet counts as unset. */
static bool is_same_length(const json_t *finished, const json_t *now) {
    return finished && values_are_in(finished, now) && values_are_in(now, finished);
}

static json_t *make_hello(const supervisor *self, const char *kept_name, process_role role) {
    const json_t *finished = self->identity ? NULL : json_object_get(self->previous_status, "finished_length");
    bool was_finished = is_same_length(json_object_get(finished, "written"), self->length) ||
                        is_same_length(json_object_get(finished, "resolved"), self->length);
    json_t *facts = json_array(), *kept = json_object_get(self->kept, kept_name), *fact;
    const char *key;
    json_object_foreach (self->facts, key, fact)
        json_array_append_new(facts, json_string(key));
    EACH (owner, &self->line->stages)
        if (role == ROLE_REGULAR && stage_declares(owner, "commands", self->command))
            json_array_extend(facts, json_object_get(owner->description, "facts"));
    json_t *hello = json_build("{ss sO so so sb so}", "command", self->command, "arguments", self->arguments, "facts",
                               facts, "folder", json_text(self->has_folder ? self->line->folder.text : NULL),
                               "was_finished", was_finished, "pins", earlier_pins(self));
    json_object_update_new(hello,
                           json_build("{sI sI sb so sf}", "generation", self->generation, "incarnation",
                                      role == ROLE_REGULAR ? 0 : self->incarnations, "restarted", role != ROLE_REGULAR,
                                      "kept", kept ? json_incref(kept) : json_object(), "heartbeat_seconds",
                                      MIN(self->line->settings.stall_timeout.length / 5, 0.25)));
    json_object_set_new(hello, "stall_seconds", json_real(self->line->settings.stall_timeout.length));
    if (self->line->earlier)
        json_object_set(hello, "earlier", self->line->earlier);
    hosts_add_to_hello(self, hello);
    return hello;
}

/* The options that the manifest or the command line gives a value. */
static json_t *list_written(const pipeline *line, const pipeline_stage *owner) {
    json_t *names = json_array();
    EACH (entry, &line->manifest.entries)
        if (!entry->inherited && *entry->value && text_equal(entry->section, owner->name))
            json_array_append_new(names, json_text(entry->key));
    return names;
}

/* The options that the command line sets to nothing, which asks for their defaults. */
static json_t *list_resets(const pipeline *line, const pipeline_stage *owner) {
    json_t *names = json_array();
    EACH (entry, &line->manifest.entries)
        if (entry->overridden && !*entry->value && text_equal(entry->section, owner->name))
            json_array_append_new(names, json_text(entry->key));
    return names;
}

bool generation_start_stage(supervisor *self, pipeline_stage *owner, process_role role, error *err) {
    self->incarnations += role != ROLE_REGULAR;
    for (int rank = 0; stage_declares(owner, "commands", self->command) && rank < owner->processes; rank++) {
        json_t *hello = make_hello(self, kept_name_of(owner, process_name(owner, rank).text), role), *fact;
        json_object_set_new(hello, "inherited", inheritance_list(self->line, owner, false));
        json_object_set_new(hello, "derived", inheritance_list(self->line, owner, true));
        if (self->identity)
            json_object_set(hello, "settled", owner->values);
        json_object_set_new(hello, "written", list_written(self->line, owner));
        json_object_set_new(hello, "reset", list_resets(self->line, owner));
        const bool ok =
            processes_add(&self->processes, &self->wires, (process){.owner = owner, .rank = rank, .role = role}, hello,
                          self->is_run ? self->logs.text : NULL, err);
        json_decref(hello);
        process *added = self->processes.items[self->processes.count - 1];
        added->kept_name = kept_name_of(owner, added->name);
        added->heard_time = self->work_time = self->now;
        const char *key;
        json_object_foreach (self->facts, key, fact)
            process_tell(added, json_incref(fact));
        if (!ok)
            return false;
    }
    self->status_stale = true;
    return true;
}

void generation_start(supervisor *self) {
    while (self->processes.count) {
        process *old = self->processes.items[0];
        if (!process_is_logger(old)) /* an averager's last answer would be taken for one of the new steps' */
            json_object_del(self->kept, old->name);
        processes_remove(&self->processes, old);
    }
    wiring_close(&self->wires);
    swap_on_restart(self);
    json_object_clear(self->facts);
    json_object_clear(self->pins);
    self->generation += self->rolling_back;
    self->going = self->rolling_back = false;
    self->ender = NULL;
    self->deadline = 0;
    self->outcome->step = 0;
    error cause;
    bool ok = (!self->is_run || pipeline_settle_added_logger(self->line, &cause)) &&
              wiring_match(&self->wires, self->line, &cause) &&
              wiring_open(&self->wires, self->command, self->sockets.text, &cause);
    EACH (owner, &self->line->stages)
        ok = ok && generation_start_stage(self, owner, ROLE_REGULAR, &cause);
    if (!ok)
        supervisor_fail(self, &cause);
}

bool generation_check_identity(const supervisor *self, bool complete, error *err) {
    return (!self->saved_identity || identity_check(self->line, self->saved_identity, complete, err)) &&
           (!self->identity || identity_check(self->line, self->identity, complete, err));
}

void generation_say_go(supervisor *self, process *to) {
    to->going = true;
    to->role = ROLE_REGULAR;
    process_tell(to, message_new("go", 0,
                                 json_build("{sO sO*}", "identity", self->identity, "kept",
                                            json_object_get(self->kept, to->kept_name))));
    for (size_t i = 0; process_is_logger(to) && i < json_array_size(self->records); i++)
        process_tell(to, json_incref(json_array_get(self->records, i)));
    self->status_time = 0;
    self->work_time = self->now;
}

/* Earlier ones stay, since a start that resumes a checkpoint does not resolve every name again. */
static bool write_pins(const supervisor *self, error *err) {
    json_object_update_missing_new(self->pins, run_pins(self->line->folder.text));
    return !json_object_size(self->pins) ||
           json_write_file(path_join(self->line->folder.text, RUN_PINS).text, self->pins, true, err);
}

static void go(supervisor *self) {
    error err;
    if (self->is_run && !self->identity && !hosts_follows(self) &&
        !(identity_write_manifest(self->line, &err) && inheritance_save(self->line, &err) && write_pins(self, &err))) {
        supervisor_fail(self, &err);
        return;
    }
    self->going = true;
    self->rescue.has_saved = false;
    json_decref(self->identity);
    self->identity = identity_of(self->line);
    swap_on_go(self);
    control_repeat_orders(self);
    EACH (each, &self->processes)
        generation_say_go(self, *each);
    supervisor_publish_status(self);
    detach_complete(self->line->folder.text, self->logs.text);
}

void generation_on_all_ready(supervisor *self) {
    meter_clear(&self->bar);
    error err;
    if (!generation_check_identity(self, true, &err) ||
        (text_equal(self->command, "eval") && !identity_check_split(self->line, &err))) {
        supervisor_fail(self, &err);
    } else if (self->deadline != 0) {
        return;
    } else if (self->is_run ? self->outcome->kind == OUTCOME_WAS_FINISHED : !text_equal(self->command, "eval")) {
        EACH (each, &self->processes)
            json_object_update(self->outcome->report, (*each)->report);
        self->concluded = true;
        supervisor_begin_end(self, FINISH_SECONDS);
    } else if (hosts_agree_to_go(self)) {
        go(self);
    }
}
