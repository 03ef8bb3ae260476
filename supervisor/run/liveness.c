/* Tells a slow process from a stuck one by its heartbeat. For a process that has no heartbeat, the kernel is asked
 * instead. */
#include <stdio.h>
#include <unistd.h>

#include "base/system/proc.h"
#include "supervisor.h"

static const double FIRST_NOTICE_SECONDS = 10, NOTICE_SECONDS = 60;

/* More than one tick of the kernel's clock, which a process that only waits may also be charged. */
static const double WORK_SECONDS = 0.015;

static void probe_silent(supervisor *self, double timeout) {
    if (self->now < self->probe_time + MIN(timeout / 5, 5))
        return;
    self->probe_time = self->now;
    EACH (at, &self->processes) {
        process *each = *at;
        if (!each->alive || each->beats)
            continue;
        proc_group_usage state = {.group = each->child.pid};
        proc_sum_groups(&state, 1);
        if (state.processor_seconds - each->processor_seconds > WORK_SECONDS)
            self->work_time = self->now;
        each->processor_seconds = state.processor_seconds;
        each->stop_time = !state.stopped ? 0 : each->stop_time > 0 ? each->stop_time : self->now;
    }
}

static void kill_frozen(process *frozen, const char *how, double timeout) {
    if (!frozen->frozen_note)
        frozen->frozen_note =
            text_format("%s for %s (run.stall_timeout), and was killed", how, figure_seconds(timeout).text);
    process_kill(frozen);
}

/* Follows the waits to a process that waits for nobody, or once round a circle. */
static process *end_of_waits(const supervisor *self, process *from) {
    for (size_t hops = 0; hops < self->processes.count && processes_find(&self->processes, from->waits_for); hops++)
        from = processes_find(&self->processes, from->waits_for);
    return from;
}

static process *longest_waiter(const supervisor *self) {
    process *longest = NULL;
    EACH (each, &self->processes)
        if ((*each)->alive && (*each)->waits_for && (!longest || (*each)->waited > longest->waited))
            longest = *each;
    return longest;
}

/* The last resort, when every process waits or is silent. */
static process *find_culprit(const supervisor *self) {
    process *waiter = longest_waiter(self), *culprit = waiter ? end_of_waits(self, waiter) : NULL;
    EACH (each, &self->processes)
        if ((*each)->alive && !(*each)->beats && (!(*each)->ready || (*each)->may_exit))
            return *each;
    /* A user's stage may wait for a fact that waits for its own. With several hosts, it may wait for one of those. */
    EACH (each, &self->processes)
        if (!culprit && !self->group && (*each)->alive && (*each)->command && !(*each)->ready)
            culprit = *each;
    return culprit;
}

static void say_who_is_awaited(supervisor *self, double timeout) {
    process *waiter = longest_waiter(self);
    if (!waiter || waiter->waited < MIN(timeout, FIRST_NOTICE_SECONDS) ||
        (waiter->noticed_time > 0 && self->now < waiter->noticed_time + NOTICE_SECONDS))
        return;
    waiter->noticed_time = self->now;
    const process *awaited = end_of_waits(self, waiter);
    const char *doing = awaited == waiter ? NULL : awaited->doing;
    supervisor_notice(self, "%s has been waiting %s for %s%s%s", waiter->name, figure_seconds(waiter->waited).text,
                      awaited == waiter ? waiter->waits_for : awaited->name, doing ? ": " : "", doing ? doing : "");
}

void liveness_attend(supervisor *self) {
    const double timeout = self->line->settings.stall_timeout.length;
    if (text_equal(self->command, "data")) /* its loader may be writing to a pager */
        return;
    probe_silent(self, timeout);
    EACH (at, &self->processes) {
        process *each = *at;
        const double silence = self->now - each->heard_time;
        if (each->alive && each->beats && silence > timeout)
            kill_frozen(each, "showed no sign of life", timeout);
        else if (each->alive && each->stop_time > 0 && self->now - each->stop_time > timeout)
            kill_frozen(each, "was stopped", timeout);
        if (!each->alive ? each->replaced
                         : each->frozen_note || each->stop_time > 0 || (each->beats && silence > timeout / 2))
            self->work_time = self->now; /* the others wait for something that is being dealt with */
    }
    if (self->paused && self->going) {
        self->work_time = self->now;
        return;
    }
    say_who_is_awaited(self, timeout);
    process *culprit = self->now - self->work_time > timeout ? find_culprit(self) : NULL;
    if (culprit)
        kill_frozen(culprit, "held up the run without a sign of work", timeout);
}
