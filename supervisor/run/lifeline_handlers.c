/* Takes in what stages say on their lifelines. A handler returns false if the message lacks a field. */
#include <signal.h>
#include <unistd.h>

#include "supervisor/hosts/hosts.h"
#include "supervisor/manifest/identity.h"

static const double NOTICE_SECONDS = 5;

/* A standby's failure fails only the swap, and not the run. */
static void blame_process(supervisor *self, const process *from, const error *cause) {
    if (from->role != ROLE_STANDBY || !swap_abandon(self, cause))
        supervisor_fail(self, cause);
}

static void blame_for_breach(supervisor *self, const process *from, error *breach) {
    breach->kind = ERR_SYSTEM;
    error_prefix(breach, "%s broke the protocol", from->name);
    blame_process(self, from, breach);
}

static void check_identity(supervisor *self, const process *from) {
    error err;
    if (!generation_check_identity(self, false, &err))
        blame_process(self, from, &err);
}

static bool on_fact(supervisor *self, process *from, json_t *message) {
    const char *name = json_get_text(message, "name");
    const json_t *value = json_object_get(message, "value"), *known = json_object_get(self->facts, name);
    if (!name || !value)
        return false;
    if (from->rank > 0)
        return true;
    if (from->role == ROLE_REGULAR) {
        json_object_set(self->facts, name, message);
        processes_tell_all(&self->processes, json_incref(message));
    } else if (json_hash(0, value) == json_hash(0, known ? json_object_get(known, "value") : json_null())) {
        return true;
    } else if (from->role == ROLE_STANDBY) {
        swap_give_up_place(self);
    } else {
        supervisor_notice(self, "%s came back with another fact `%s`, so all stages start again", from->name, name);
        recovery_roll_back(self, 0);
    }
    return true;
}

static bool on_resolve(supervisor *self, process *from, json_t *message) {
    const char *key = json_get_text(message, "key");
    if (key && from->rank == 0 && json_get_text(message, "value"))
        json_object_set(from->owner->values, key, json_object_get(message, "value"));
    if (key && from->rank == 0 && json_get_text(message, "fingerprint"))
        json_object_set(from->owner->fingerprints, key, message);
    check_identity(self, from);
    return key != NULL;
}

static bool on_pin(supervisor *self, process *from, json_t *message) {
    const char *name = json_get_text(message, "name"), *value = json_get_text(message, "value");
    if (!name || !value)
        return false;
    const char *known = json_get_text(self->pins, name);
    if (known && !text_equal(known, value)) {
        error err;
        error_set(&err, ERR_SYSTEM, "%s moved from %s to %s while the stages were starting; try again", name, known,
                  value);
        blame_process(self, from, &err);
    }
    json_object_set_new(self->pins, name, json_string(value));
    return true;
}

static bool on_resume(supervisor *self, process *from, json_t *message) {
    if (from->role != ROLE_REGULAR)
        return true;
    json_decref(self->saved_identity);
    self->saved_identity = json_incref(json_object_get(message, "identity"));
    self->outcome->step = message_step(message);
    budget_see_step(&self->budget, message_step(message));
    if (json_get_flag(message, "finished") && !self->stopping)
        self->outcome->kind = OUTCOME_WAS_FINISHED;
    check_identity(self, from);
    return true;
}

/* Other stages would wait for ever for a fact that is missing. A process that joins a running pipeline need not repeat
 * its facts. On a following host, the checkpointer's facts come from host 0. */
static bool check_facts_are_out(const supervisor *self, const process *from, error *err) {
    if (from->role != ROLE_REGULAR || from->rank > 0 || (hosts_follows(self) && stage_takes_snapshots(from->owner)))
        return true;
    size_t index;
    const json_t *name;
    json_array_foreach (json_object_get(from->owner->description, "facts"), index, name)
        if (!json_object_get(self->facts, json_string_value(name)))
            return fail(err, ERR_SYSTEM, "it said `ready` without publishing the fact `%s`, which it declares",
                        json_string_value(name));
    return true;
}

static bool on_ready(supervisor *self, process *from, json_t *message) {
    error err;
    if (!check_facts_are_out(self, from, &err)) {
        blame_for_breach(self, from, &err);
        return true;
    }
    bool all = !from->ready && from->role == ROLE_REGULAR;
    from->ready = true;
    free(from->doing);
    from->doing = NULL;
    json_decref(from->report);
    from->report = json_incref(json_object_get(message, "report"));
    EACH (each, &self->processes)
        all &= (*each)->ready;
    if (all)
        generation_on_all_ready(self);
    return true;
}

/* Only a trainer's step counts, since a loader may be ahead of it. */
static void see_step(supervisor *self, const process *from, const json_t *message) {
    if (!from->going || !stage_declared_port(from->owner, "snapshots", "out"))
        return;
    self->outcome->step = MAX(self->outcome->step, message_step(message));
    budget_see_step(&self->budget, message_step(message));
}

static void set_wait(process *self, const char *waits_for, double waited) {
    if (!text_equal(self->waits_for, waits_for) || waited < self->waited)
        self->noticed_time = 0;
    free(self->waits_for);
    self->waits_for = waits_for ? text_copy(waits_for) : NULL;
    self->waited = waited;
}

static bool on_alive(supervisor *self, process *from, json_t *message) {
    const double waited = json_get_figure(message, "waited");
    set_wait(from, json_get_text(message, "waits_for"), waited > 0 ? waited : 0);
    json_decref(from->queues);
    from->queues = json_incref(json_object_get(message, "queues"));
    see_step(self, from, message);
    return true;
}

static bool on_progress(supervisor *self, process *from, json_t *message) {
    const char *doing = json_get_text(message, "doing");
    if (!doing)
        return false;
    free(from->doing);
    from->doing = text_copy(doing);
    set_wait(from, NULL, 0);
    see_step(self, from, message);
    if ((self->is_run && self->going) || from->rank > 0) /* from go on, the terminal is the logger's */
        return true;
    int64_t total_bytes = json_get_integer(message, "total_bytes", 0);
    if (total_bytes > 0)
        meter_draw(&self->bar, doing, json_get_integer(message, "done_bytes", 0), total_bytes);
    if (self->bar.shown) {
        self->notice_time = self->now + 1;
    } else if (self->now >= self->notice_time && isatty(STDERR_FILENO)) {
        supervisor_notice(self, "%s: %s", from->name, doing);
        self->notice_time = self->now + NOTICE_SECONDS;
    }
    return true;
}

static bool on_table(supervisor *self, process *from, json_t *message) {
    (void)self;
    json_t *columns = json_object_get(message, "columns"), *rows = json_object_get(message, "rows");
    if (!json_is_array(columns) || !json_is_array(rows))
        return false;
    json_decref(from->table);
    from->table = json_build("{sO sO}", "columns", columns, "rows", rows);
    return true;
}

static bool on_keep(supervisor *self, process *from, json_t *message) {
    if (!json_is_object(json_object_get(message, "value")))
        return false;
    if (from->role == ROLE_STANDBY) /* its predecessor is still at work */
        return true;
    if (!json_object_get(self->kept, from->kept_name))
        json_object_set_new(self->kept, from->kept_name, json_object());
    json_object_update(json_object_get(self->kept, from->kept_name), json_object_get(message, "value"));
    return true;
}

static bool on_did(supervisor *self, process *from, json_t *message) {
    see_step(self, from, message);
    control_on_did(self, message);
    return json_is_integer(json_object_get(message, "ticket"));
}

static bool on_warning(supervisor *self, process *from, json_t *message) {
    const char *text = json_get_text(message, "message");
    if (!text)
        return false;
    supervisor_notice(self, "warning from %s: %s", from->name, text);
    hosts_forward_warning(self, from->name, text);
    return true;
}

static bool on_reported_signal(supervisor *self, process *from, json_t *message) {
    (void)from;
    const int64_t number = json_get_integer(message, "number", SIGTERM);
    if (number == SIGTERM || number == SIGINT || number == SIGUSR1) /* any other is the stage's own affair */
        supervisor_on_signal(self, (int)number);
    return true;
}

static bool on_finish_run(supervisor *self, process *from, json_t *message) {
    const char *cause = json_get_text(message, "cause");
    const file_path words =
        cause ? path_format("%s: %.1000s", from->name, cause) : path_format("%s asked for it", from->name);
    if (self->is_run && from->role != ROLE_STANDBY && !finishing_request(self, message_step(message), words.text))
        supervisor_notice(self, "warning: %s asks to finish the run, but no stage takes the order `finish_run`",
                          from->name);
    return true;
}

static bool on_end(supervisor *self, process *from, json_t *message) {
    error err;
    if (wiring_is_dialled(&self->wires, from->owner)) { /* else a loader's end would pass for a finished run */
        error_set(&err, ERR_SYSTEM, "it said `end`, but a stage that serves others cannot end the run");
        blame_for_breach(self, from, &err);
        return true;
    }
    from->may_exit = true;
    if (hosts_follows(self)) /* the run ends when host 0 has saved it */
        return true;
    self->ender = from->owner;
    if (from->rank == 0) {
        self->concluded = true;
        self->outcome->kind =
            text_equal(json_get_text(message, "outcome"), "finished") ? OUTCOME_FINISHED : OUTCOME_STOPPED;
        self->outcome->step = message_step(message);
        json_object_update(self->outcome->report, json_object_get(message, "report"));
    }
    return true;
}

static bool on_fail(supervisor *self, process *from, json_t *message) {
    const char *cause = json_get_text(message, "cause"), *key = json_get_text(message, "key");
    if (!cause)
        return false;
    buffer text = {0};
    buffer_print(&text, "%s", cause);
    if (text_starts(cause, "cannot resume "))
        identity_advise_other_runs(self->line, self->saved_identity, false, &text);
    error err;
    error_set(&err, json_get_integer(message, "code", 0) == ERR_INPUT ? ERR_INPUT : ERR_SYSTEM, "%s", text.items);
    free(text.items);
    if (key && *key)
        pipeline_locate_error(self->line, from->owner, key, &err);
    if (!key || !*key || text_starts(key, "run.")) /* any other key names its stage */
        error_prefix(&err, "%s", from->name);
    if (json_get_flag(message, "shows_log")) {
        meter_clear(&self->bar);
        spawn_show_errors(from->errors, from->errors_offset);
    }
    blame_process(self, from, &err);
    return true;
}

static const struct {
    const char *type;
    bool (*handle)(supervisor *, process *, json_t *);
    bool while_leaving; /* it still counts from a process that has been dismissed */
} handlers[] = {
    {"alive", on_alive, false},     {"did", on_did, false},           {"end", on_end, false},
    {"fact", on_fact, false},       {"fail", on_fail, false},         {"keep", on_keep, true},
    {"pin", on_pin, false},         {"progress", on_progress, false}, {"ready", on_ready, false},
    {"resolve", on_resolve, false}, {"resume", on_resume, false},     {"signal", on_reported_signal, true},
    {"table", on_table, false},     {"warning", on_warning, false},   {"finish_run", on_finish_run, true},
};

void handle_lifeline(supervisor *self, process *from) {
    for (bool ok = true; ok;) {
        json_t *message;
        error err;
        ok = lifeline_receive(&from->line, &message, &err);
        if (ok && !message)
            return;
        from->heard_time = self->now;
        if (from->spared)
            rescue_on_message(self, from, message);
        if (!message_is(message, "table") && !(message_is(message, "alive") && json_get_flag(message, "idle")))
            self->work_time = self->now;
        for (size_t i = 0; ok && !self->failed && i < COUNT(handlers); i++)
            if (message_is(message, handlers[i].type) && (!from->dismissed || handlers[i].while_leaving) &&
                !handlers[i].handle(self, from, message))
                ok = fail(&err, ERR_SYSTEM, "its `%s` message lacks a field", handlers[i].type);
        json_decref(message);
        self->status_stale = true;
        from->line.closed |= !ok;
        if (!ok && !from->dismissed)
            blame_for_breach(self, from, &err);
    }
}
