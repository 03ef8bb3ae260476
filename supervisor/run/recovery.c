/* A stage that supports it is restarted in place, together with the stages joined to it. If any other dies, all stages
 * roll back. */
#include <signal.h>
#include <sys/wait.h>

#include "supervisor/hosts/hosts.h"

#include "base/suspect.h"
#include "formats/run/run_folder.h"

/* A checkpoint that is whole in shared memory is worth the wait. */
static const double ROLLBACK_SECONDS = 600;

static bool is_joined(const supervisor *self, const process *each, const pipeline_stage *owner) {
    return wiring_are_joined(&self->wires, each->owner, owner);
}

void recovery_roll_back(supervisor *self, double delay_seconds) {
    rescue_begin(self);
    self->rolling_back = true;
    self->start_time = self->now + delay_seconds;
    self->ender = NULL;
    if (self->stopping) /* so none will start again */
        supervisor_forgo_save(self);
    EACH (at, &self->processes) {
        process *each = *at;
        each->dismissed = each->replaced = true;
        each->leave_time = self->now + (each->going && stage_writes_the_run(each->owner) ? ROLLBACK_SECONDS : 0);
    }
    supervisor_begin_end(self, ROLLBACK_SECONDS);
}

static void restart_in_place(supervisor *self, const pipeline_stage *owner, double delay_seconds) {
    EACH (at, &self->processes) {
        process *each = *at;
        if (!is_joined(self, each, owner))
            continue;
        each->dismissed = each->replaced = true;
        each->leave_time = self->now + delay_seconds;
        process_kill(each);
    }
}

static bool was_killed(const process *ended) {
    return spawn_was_killed(ended->exit_status);
}

static error describe_end(const process *ended) {
    const int code = WIFEXITED(ended->exit_status) ? WEXITSTATUS(ended->exit_status) : -1;
    char *end = spawn_describe_end(ended->exit_status, ended->errors, ended->errors_offset);
    const char *last_words = strchr(end, ':');
    error cause;
    if (ended->frozen_note)
        error_set(&cause, ERR_SYSTEM, "%s %s", ended->name, ended->frozen_note);
    else if (code == EXIT_PROTOCOL_BROKEN && last_words)
        error_set(&cause, ERR_SYSTEM, "%s%s", ended->name, last_words);
    else if (code == EXIT_RESULTS_SUSPECT && last_words)
        error_set(&cause, ERR_INPUT, "%s%s", ended->name, last_words);
    else
        error_set(&cause, code == ERR_INPUT || code == EXIT_RESULTS_SUSPECT ? ERR_INPUT : ERR_SYSTEM, "%s %s",
                  ended->name, end);
    free(end);
    return cause;
}

/* A crash before the run's first go would only repeat itself. */
static bool may_help_to_restart(const supervisor *self, const process *ended, const error *cause) {
    const bool refused = cause->kind == ERR_INPUT ||
                         (WIFEXITED(ended->exit_status) && WEXITSTATUS(ended->exit_status) == EXIT_PROTOCOL_BROKEN);
    const bool tries_new_stage = self->swap.phase == SWAP_RESTARTING && self->swap.installed;
    return self->is_run && !self->concluded && !refused && (was_killed(ended) || (self->identity && !tries_new_stage));
}

static void restart(supervisor *self, process *ended, const error *cause, double delay_seconds) {
    if (self->swap.phase != SWAP_RESTARTING) {
        error interruption = *cause;
        error_prefix(&interruption, "the swap was called off");
        swap_abandon(self, &interruption);
    }
    const bool in_place =
        self->going && wiring_restarts_in_place(&self->wires, ended->owner) && !hosts_depend_on(self, ended->owner);
    json_object_set_new(self->restarts, ended->name,
                        json_integer(json_get_integer(self->restarts, ended->name, 0) + 1));
    supervisor_record(self, "restart",
                      json_build("{ss so sI sb sI}", "stage", ended->name, "cause", json_text(cause->text), "step",
                                 self->budget.highest_step, "rollback", !in_place, "count", self->budget.total));
    if (in_place)
        restart_in_place(self, ended->owner, delay_seconds);
    else
        recovery_roll_back(self, delay_seconds);
}

/* The run has used up its restarts, but the trainers' last step needs a checkpointer, and its records a logger. Either
 * gets one more start. */
static bool restart_for_last_save(supervisor *self, const process *ended, const error *cause) {
    if (self->gives_up_after || !self->going || self->deadline != 0 || self->swap.phase != SWAP_NONE ||
        !stage_writes_the_run(ended->owner) || !wiring_restarts_in_place(&self->wires, ended->owner) ||
        hosts_follows(self) || hosts_depend_on(self, ended->owner))
        return false;
    self->gives_up_after = ended->owner;
    *self->err = *cause;
    restart_in_place(self, ended->owner, 0);
    return true;
}

/* Without this mark, a script that runs the command again would finish the run on top of the suspect results. */
static void mark_as_suspect(const supervisor *self, const process *ended) {
    error cause = describe_end(ended), err;
    if (!file_replace(path_join(self->line->folder.text, RUN_SUSPECT).text, cause.text, strlen(cause.text), true, &err))
        error_print("gradpipe", &err);
}

void recovery_on_exit(supervisor *self, process *ended) {
    handle_lifeline(self, ended); /* its last words may name the cause */
    lifeline_close(&ended->line);
    self->status_stale = true;
    if (self->is_run && WIFEXITED(ended->exit_status) && WEXITSTATUS(ended->exit_status) == EXIT_RESULTS_SUSPECT)
        mark_as_suspect(self, ended);
    if (self->failed || ended->dismissed || (ended->may_exit && ended->exit_status == 0) ||
        (self->stopping && !self->going))
        return;
    if (self->concluded && was_killed(ended)) {
        EACH (each, &self->processes) /* one that has not ended may be waiting for it */
            if ((*each)->owner == self->ender)
                process_kill(*each);
        return;
    }
    error cause = describe_end(ended);
    double delay_seconds;
    if (ended->role == ROLE_STANDBY && swap_abandon(self, &cause))
        return;
    const bool may_restart = may_help_to_restart(self, ended, &cause);
    if (may_restart) {
        if (budget_spend(&self->budget, !was_killed(ended), &delay_seconds)) {
            restart(self, ended, &cause, delay_seconds);
            return;
        }
        if (self->budget.most)
            error_prefix(&cause,
                         "gave up after %" PRId64 " restart%s without passing step %" PRId64 " (run.max_restarts)",
                         self->budget.most, self->budget.most == 1 ? "" : "s", self->budget.highest_step);
    }
    meter_clear(&self->bar);
    spawn_show_errors(ended->errors, ended->errors_offset);
    if (!may_restart || !restart_for_last_save(self, ended, &cause))
        supervisor_fail(self, &cause);
}

bool recovery_start_joined(supervisor *self, const pipeline_stage *owner, process_role role, error *err) {
    wiring_prepare_endpoints(&self->wires, owner);
    EACH (other, &self->line->stages)
        if (wiring_are_joined(&self->wires, owner, other) && !generation_start_stage(self, other, role, err))
            return false;
    return true;
}

bool recovery_are_ready(const supervisor *self, const pipeline_stage *owner, process_role role) {
    bool any = false;
    EACH (each, &self->processes) {
        if (!is_joined(self, *each, owner) || (*each)->role != role || (*each)->dismissed)
            continue;
        if (!(*each)->ready)
            return false;
        any = true;
    }
    return any;
}

static void forget_dismissed(supervisor *self, const pipeline_stage *owner) {
    for (size_t i = self->processes.count; i-- > 0;) {
        process *each = self->processes.items[i];
        if (is_joined(self, each, owner) && each->dismissed && !each->alive)
            processes_remove(&self->processes, each);
    }
}

static void tell_each(process *to, const json_t *messages) {
    for (size_t i = 0; i < json_array_size(messages); i++)
        process_tell(to, json_incref(json_array_get(messages, i)));
}

void recovery_put_in(supervisor *self, const pipeline_stage *owner, process_role role) {
    forget_dismissed(self, owner);
    json_t *redials = wiring_publish_endpoints(&self->wires, owner),
           *loggers = role == ROLE_STANDBY ? wiring_redial_loggers(&self->wires) : NULL;
    EACH (each, &self->processes) {
        if (!is_joined(self, *each, owner)) {
            tell_each(*each, redials);
        } else if ((*each)->role == role && !(*each)->dismissed) {
            tell_each(*each, process_is_logger(*each) ? NULL : loggers);
            generation_say_go(self, *each);
        }
    }
    json_decref(redials);
    json_decref(loggers);
}

static bool replacement_is_due(const supervisor *self, const pipeline_stage *owner) {
    bool due = false;
    EACH (each, &self->processes) {
        if (!is_joined(self, *each, owner))
            continue;
        if ((*each)->alive || ((*each)->replaced && self->now < (*each)->leave_time))
            return false;
        due |= (*each)->replaced;
    }
    return due;
}

void recovery_attend(supervisor *self) {
    for (size_t i = self->processes.count; i-- > 0;) {
        process *each = self->processes.items[i];
        if (each->role == ROLE_STANDBY && each->dismissed && !each->alive)
            processes_remove(&self->processes, each);
    }
    if (self->deadline != 0 || !self->going)
        return;
    EACH (owner, &self->line->stages) {
        error err;
        if (recovery_are_ready(self, owner, ROLE_REPLACEMENT)) {
            recovery_put_in(self, owner, ROLE_REPLACEMENT);
            if (self->gives_up_after == owner) {
                err = *self->err;
                supervisor_fail(self, &err);
                return;
            }
        }
        if (!replacement_is_due(self, owner))
            continue;
        forget_dismissed(self, owner);
        if (!recovery_start_joined(self, owner, ROLE_REPLACEMENT, &err))
            supervisor_fail(self, &err);
        self->status_time = 0;
    }
}
