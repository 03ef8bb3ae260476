/* Before a run fails or rolls back, the trainers that still live get the chance to save their last finished step. They,
 * the checkpointer and the loggers are spared until then. All others are killed, so that no further verdict comes. */
#include "supervisor/hosts/hosts.h"

/* How long a stop waits for a batch, or for a stage that has fallen silent. */
static const double STOP_PATIENCE_SECONDS = 2;
/* A following host waits longer, so that host 0, which saves, acts first. */
static const double FOLLOWERS_PATIENCE_SECONDS = 10;
/* When all who are left only wait for each other for this long, nothing will be saved. */
static const double DEADLOCK_SECONDS = 5;

static bool is_trainer(const process *each) {
    return stage_declared_port(each->owner, "snapshots", "out");
}

static bool is_needed(const process *each) {
    return is_trainer(each) || stage_writes_the_run(each->owner);
}

static bool is_at_work(const process *each) {
    return each->alive && each->going && !each->dismissed && !each->may_exit;
}

static bool is_possible(const supervisor *self) {
    if (!self->is_run || !self->going || self->rolling_back || self->concluded || self->interrupts > 1 ||
        self->swap.phase == SWAP_RESTARTING || (self->group && self->line->settings.shard_across_hosts))
        return false;
    bool trainer = false, checkpointer = hosts_follows(self);
    EACH (each, &self->processes) {
        trainer |= is_at_work(*each) && (*each)->rank == 0 && stage_declares((*each)->owner, "orders", "rescue");
        checkpointer |= is_at_work(*each) && stage_takes_snapshots((*each)->owner);
    }
    return trainer && checkpointer;
}

/* Says it again whenever another of those who were spared has died. */
static void tell_who_is_left(supervisor *self) {
    json_t *left = json_array();
    EACH (each, &self->processes)
        if ((*each)->alive && (*each)->spared)
            json_array_append_new(left, json_string((*each)->name));
    const bool is_news = json_array_size(left) != self->rescue.left;
    self->rescue.left = json_array_size(left);
    json_t *message =
        message_new("rescue", 0, json_build("{so sb}", "left", left, "stops", self->stopping && !self->failed));
    EACH (each, &self->processes)
        if (is_news && (*each)->spared)
            process_tell(*each, json_incref(message));
    json_decref(message);
}

void rescue_begin(supervisor *self) {
    if (hosts_follows(self) || !is_possible(self))
        return;
    self->rescue = (rescue_state){.is_on = true, .work_time = self->now};
    EACH (each, &self->processes) {
        (*each)->spared = is_at_work(*each) && is_needed(*each);
        if (!(*each)->spared)
            process_kill(*each);
    }
    tell_who_is_left(self);
}

void rescue_end(supervisor *self) {
    if (!self->rescue.is_on)
        return;
    self->rescue.is_on = false;
    EACH (each, &self->processes) {
        if (self->failed && !process_is_logger(*each))
            process_kill(*each);
        (*each)->spared = false;
    }
    self->deadline = MAX(self->deadline, self->now + FAILED_FINISH_SECONDS);
}

void rescue_on_message(supervisor *self, const process *from, const json_t *message) {
    if (!(message_is(message, "alive") && json_get_flag(message, "idle")))
        self->rescue.work_time = self->now;
    if (message_is(message, "end") && is_trainer(from) && from->rank == 0) {
        self->rescue.has_saved = true;
        self->outcome->step = message_step(message);
        self->outcome->unsaved = false;
    }
}

/* One that has fallen silent may be in a long fsync, and is left to liveness.c. */
static bool may_still_save(supervisor *self) {
    bool trainer = false, checkpointer = false;
    double patience = DEADLOCK_SECONDS;
    EACH (at, &self->processes) {
        const process *each = *at;
        if (!each->alive || !each->spared)
            continue;
        trainer |= is_trainer(each) && each->rank == 0;
        checkpointer |= stage_takes_snapshots(each->owner);
        if (!each->beats)
            patience = MAX(patience, self->line->settings.stall_timeout.length);
        else if (self->now - each->heard_time > 1)
            self->rescue.work_time = self->now;
    }
    return trainer && checkpointer && self->now - self->rescue.work_time < patience;
}

/* The step under way cannot be finished, and a scheduler that has sent SIGTERM will not wait for long. */
static bool stop_is_held_up(const supervisor *self) {
    const double patience = hosts_follows(self) ? FOLLOWERS_PATIENCE_SECONDS : STOP_PATIENCE_SECONDS;
    EACH (each, &self->processes) {
        if (!is_at_work(*each) || !is_trainer(*each) || (*each)->waited < patience)
            continue;
        const process *awaited = processes_find(&self->processes, (*each)->waits_for);
        if (awaited && !is_needed(awaited) &&
            (stage_declared_port(awaited->owner, "batches", "out") || !awaited->going ||
             (awaited->beats && self->now - awaited->heard_time > patience)))
            return true;
    }
    return false;
}

void rescue_attend(supervisor *self) {
    if (self->rescue.is_on && may_still_save(self))
        tell_who_is_left(self);
    else if (self->rescue.is_on)
        rescue_end(self);
    else if (self->stopping && self->deadline == 0 && stop_is_held_up(self) && is_possible(self))
        recovery_roll_back(self, 0);
}
