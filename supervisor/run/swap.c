/* `gradpipe ctl swap`. Where it can, the new stage starts beside the old one, and takes over once it is ready.
 * Otherwise all stages start again. A stage that may change what is learned is swapped in a pause, at a checkpoint, so
 * that no rollback crosses the swap. Until the new stage is ready, any failure puts the old one back.
 * `gradpipe ctl add` is the swap of no stage for a logger. */
#include "supervisor.h"
#include "supervisor/manifest/identity.h"
#include "swap_file.h"

static const double LEAVE_SECONDS = 10;

/* Exchanges the stage that is in the pipeline with the one that is not. */
static void exchange(supervisor *self) {
    stage_swap *swap = &self->swap;
    if (!swap->adds) {
        const pipeline_stage present = *swap->target;
        *swap->target = swap->other;
        swap->other = present;
    } else if (swap->installed) {
        joining_uninstall(self, swap->target);
        swap->target = NULL;
    } else {
        swap->target = joining_install(self, swap->other);
    }
    swap->installed = !swap->installed;
}

static void dismiss_standbys(supervisor *self) {
    EACH (each, &self->processes) {
        if ((*each)->role != ROLE_STANDBY)
            continue;
        (*each)->dismissed = true;
        process_kill(*each);
    }
}

static void conclude(supervisor *self, json_t *answer) {
    if (self->swap.paused_for_it) {
        self->paused = false;
        if (self->going)
            control_order(self, "continue");
    }
    supervisor_publish_status(self);
    control_answer(self->swap.asker, answer);
    json_decref(self->swap.dropped);
    self->swap = (stage_swap){0};
}

bool swap_abandon(supervisor *self, const error *cause) {
    stage_swap *swap = &self->swap;
    if (swap->phase == SWAP_NONE)
        return false;
    dismiss_standbys(self);
    inquiry_cancel(&swap->questions);
    EACH (each, &self->processes) {
        if (!(*each)->dismissed || (*each)->replaced || (*each)->role != ROLE_REGULAR)
            continue;
        (*each)->replaced = true; /* it was told to leave, and needs a replacement after all */
        (*each)->leave_time = self->now;
    }
    if (swap->installed)
        exchange(self);
    conclude(self, json_build("{so si}", "cause", json_text(cause->text), "code", (int)cause->kind));
    return true;
}

static void commit(supervisor *self) {
    stage_swap *swap = &self->swap;
    error err;
    const bool is_noted = swap->adds ? swap_file_add_logger(self->line, swap->target, swap->step, &err)
                                     : swap_file_add(self->line, swap->target, swap->other.command, swap->step, &err);
    /* Otherwise a resume would silently go on with the old stage, from steps that the new stage helped to make. */
    if (!is_noted && !stage_writes_the_run(swap->target)) {
        error_prefix(&err, "the swap cannot be recorded, so the run ends at its checkpoint");
        swap->paused_for_it = false; /* no step may follow */
        conclude(self, json_build("{so}", "cause", json_text(err.text)));
        supervisor_fail(self, &err);
        return;
    }
    if (!is_noted || !identity_write_manifest(self->line, &err))
        supervisor_notice(self, "warning: %s; a resumed run may not know of the swap", err.text);
    supervisor_record(self, "swap",
                      json_build("{ss so sI sb so*}", "stage", swap->target->name, "command",
                                 json_text(swap->target->command), "step", swap->step, "in_place", swap->in_place,
                                 "added", swap->adds ? json_true() : NULL));
    conclude(self, json_build("{sI sb sO}", "step", swap->step, "in_place", swap->in_place, "dropped", swap->dropped));
}

static void order(supervisor *self, swap_phase phase, const char *type) {
    self->swap.phase = phase;
    self->swap.ticket = control_order(self, type);
    self->swap.paused_for_it |= phase == SWAP_PAUSING && self->swap.ticket && !self->paused;
    error err;
    if (!self->swap.ticket) {
        error_set(&err, ERR_INPUT, "the swap needs a trainer that takes the order `%s`", type);
        swap_abandon(self, &err);
    }
}

static void replace_processes(supervisor *self) {
    self->swap.phase = SWAP_REPLACING;
    EACH (at, &self->processes) {
        process *each = *at;
        if (each->role != ROLE_REGULAR || !wiring_are_joined(&self->wires, each->owner, self->swap.target))
            continue;
        process_finish(each);
        each->dismissed = true;
        each->leave_time = self->now + LEAVE_SECONDS;
    }
}

void swap_give_up_place(supervisor *self) {
    dismiss_standbys(self);
    if (self->swap.installed)
        exchange(self);
    self->swap.in_place = false;
    order(self, SWAP_PAUSING, "pause");
}

bool swap_on_did(supervisor *self, const json_t *message) {
    stage_swap *swap = &self->swap;
    if ((swap->phase != SWAP_PAUSING && swap->phase != SWAP_SAVING) ||
        json_get_integer(message, "ticket", 0) != swap->ticket)
        return false;
    swap->step = message_step(message);
    error err;
    if (json_get_text(message, "cause")) {
        error_set(&err, ERR_SYSTEM, "%s", json_get_text(message, "cause"));
        swap_abandon(self, &err);
    } else if (swap->phase == SWAP_PAUSING) {
        order(self, SWAP_SAVING, "save");
    } else if (swap->in_place) {
        replace_processes(self);
    } else {
        swap->phase = SWAP_RESTARTING;
        recovery_roll_back(self, 0);
    }
    return true;
}

void swap_on_restart(supervisor *self) {
    if (self->swap.phase == SWAP_RESTARTING && !self->swap.installed)
        exchange(self);
}

void swap_on_go(supervisor *self) {
    if (self->swap.phase == SWAP_RESTARTING)
        commit(self);
}

static bool predecessors_are_gone(const supervisor *self) {
    EACH (each, &self->processes)
        if ((*each)->alive && (*each)->dismissed && wiring_are_joined(&self->wires, (*each)->owner, self->swap.target))
            return false;
    return true;
}

static bool all_are_at_work(const supervisor *self) {
    EACH (each, &self->processes)
        if (!(*each)->going || (*each)->dismissed)
            return false;
    return true;
}

static bool start_further_logger(supervisor *self, error *err) {
    stage_swap *swap = &self->swap;
    if (!pipeline_check_joiner(self->line, &swap->other, err))
        return false;
    swap->phase = SWAP_STANDBY;
    swap->in_place = joining_fits_in_place(self, &swap->other);
    if (!swap->in_place) {
        swap_give_up_place(self);
        return true;
    }
    exchange(self);
    return recovery_start_joined(self, swap->target, ROLE_STANDBY, err);
}

static bool start_standbys(supervisor *self, error *err) {
    stage_swap *swap = &self->swap;
    if (!inquiry_take(&swap->questions, &swap->other, swap->dropped, err))
        return false;
    if (swap->adds)
        return start_further_logger(self, err);
    const bool could = wiring_restarts_in_place(&self->wires, swap->target);
    swap->phase = SWAP_STANDBY;
    exchange(self);
    wiring trial = {0};
    const bool ok = wiring_match(&trial, self->line, err);
    wiring_close(&trial);
    const bool keeps_name = text_equal(process_name(swap->target, 0).text, process_name(&swap->other, 0).text);
    swap->in_place =
        ok && could && keeps_name && pipeline_needs_added_logger(self->line) == pipeline_has_added_logger(self->line) &&
        wiring_still_fits(&self->wires, swap->target) && wiring_restarts_in_place(&self->wires, swap->target);
    if (ok && !swap->in_place)
        swap_give_up_place(self);
    return ok && (!swap->in_place || recovery_start_joined(self, swap->target, ROLE_STANDBY, err));
}

void swap_attend(supervisor *self) {
    stage_swap *swap = &self->swap;
    error err;
    if (self->deadline != 0 || swap->phase == SWAP_NONE)
        return;
    if (swap->phase <= SWAP_PAUSING && (swap->asker->line.closed || self->stopping)) {
        error_set(&err, ERR_SYSTEM, "the swap was called off, since the run is stopping");
        swap_abandon(self, &err);
    }
    if (swap->phase == SWAP_ASKING && inquiry_is_over(&swap->questions) && !start_standbys(self, &err))
        swap_abandon(self, &err);
    if (swap->phase == SWAP_STANDBY && recovery_are_ready(self, swap->target, ROLE_STANDBY)) {
        swap->step = self->outcome->step;
        if (!identity_check(self->line, self->identity, true, &err))
            swap_abandon(self, &err);
        else if (stage_writes_the_run(swap->target))
            replace_processes(self);
        else
            order(self, SWAP_PAUSING, "pause");
    }
    if (swap->phase == SWAP_REPLACING && predecessors_are_gone(self)) {
        recovery_put_in(self, swap->target, ROLE_STANDBY);
        if (swap->adds)
            joining_announce(self, swap->target);
        commit(self);
    }
}

static bool refuse_name(const supervisor *self, const char *name, error *err) {
    buffer names = {0};
    EACH (each, &self->line->stages)
        if (!each->is_added_logger)
            buffer_print(&names, "%s%s", names.count ? ", " : "", each->name);
    error_set(err, ERR_INPUT, "the run has no stage `%s`; it has %s", name ? name : "", names.items);
    free(names.items);
    return false;
}

static bool ask_further_logger(supervisor *self, const char *name, const char *command, error *err) {
    stage_swap *swap = &self->swap;
    if (!pipeline_check_joiner_name(self->line, name ? name : "", err))
        return false;
    swap->other = (pipeline_stage){.name = text_copy(name)};
    return inquiry_begin(&swap->questions, self->line, &swap->other, command ? command : "", err);
}

void swap_begin(supervisor *self, client *asker) {
    if (!all_are_at_work(self)) /* a restart comes first */
        return;
    const char *name = json_get_text(asker->request, "stage"), *command = json_get_text(asker->request, "command");
    stage_swap *swap = &self->swap;
    *swap = (stage_swap){SWAP_ASKING, asker, .adds = message_is(asker->request, "add"), .dropped = json_array()};
    swap->target = swap->adds ? NULL : pipeline_find(self->line, name);
    error err;
    if (!(swap->adds                ? ask_further_logger(self, name, command, &err)
          : swap->target && command ? inquiry_begin(&swap->questions, self->line, swap->target, command, &err)
                                    : refuse_name(self, name, &err)))
        swap_abandon(self, &err);
}
