/* Waiting for trips, and what becomes of a wait for layers that nobody serves, or for room at a server. */
#include "base/clock.h"
#include "relay.h"

/* A gap is not reported before this, since a server that was lost is often back at once. */
static const double QUIET_SECONDS = 0.5;
/* A busy server turns calls away now and then. */
static const double BUSY_SECONDS = 10;
enum { MOST_NAMED = 3 };

static void add_causes(const directory *servers, server_status of, const char *joint, buffer *text, int *named) {
    EACH (each, &servers->servers)
        if ((*each)->status == of && (*named)++ < MOST_NAMED)
            buffer_print(text, "; %s%s%s", (*each)->endpoint, joint, (*each)->cause);
}

/* Nothing but a change of settings would help. */
static bool all_are_refused(const directory *servers) {
    EACH (each, &servers->servers)
        if ((*each)->status != SERVER_REFUSED)
            return false;
    return true;
}

static void give_up(relay *self, const char *gaps, bool is_hopeless) {
    buffer causes = {0};
    int named = 0;
    buffer_print(&causes, "%s", "");
    add_causes(&self->servers, SERVER_REFUSED, " ", &causes, &named);
    add_causes(&self->servers, SERVER_ABSENT, ": ", &causes, &named);
    if (is_hopeless)
        error_set(&self->cause, ERR_INPUT, "no server suits this run%s", causes.items);
    else
        error_set(&self->cause, ERR_SYSTEM, "no server has had layers %s for %s (trainer.remote_wait)%s", gaps,
                  figure_seconds(self->settings.wait_seconds).text, causes.items);
    error_set_key(&self->cause, is_hopeless ? "remote" : "");
    free(causes.items);
    self->gave_up = self->timed_out = true;
}

/* Under the lock. Returns the layers that trips are stranded for, to be freed; or NULL. */
static char *check_gaps(relay *self) {
    holder_list serving = directory_holders(&self->servers, SERVER_SERVING);
    char *gaps = self->stranded_time > 0 ? route_gaps(&serving, self->settings.layers) : NULL;
    free(serving.items);
    const double waited = clock_seconds() - self->stranded_time;
    if (!gaps)
        return NULL;
    const bool is_hopeless = !self->has_arrived && all_are_refused(&self->servers);
    const bool is_settled = directory_is_settled(&self->servers);
    if (is_hopeless || waited > self->settings.wait_seconds + (is_settled ? 0 : DIRECTORY_GREETING_SECONDS)) {
        give_up(self, gaps, is_hopeless);
    } else if (waited > QUIET_SECONDS && self->warned_time != self->stranded_time && is_settled) {
        io_thread_warn(&self->thread, "no server has layers %s; waiting up to %s for one (trainer.remote_wait)", gaps,
                       figure_seconds(self->settings.wait_seconds).text);
        self->warned_time = self->stranded_time;
    }
    self->gave_up |= self->thread.owner->stop_requested && waited > QUIET_SECONDS;
    return gaps;
}

/* Under the lock. Time counts up to the last refusal only: a call that was let in may wait long for its answer. */
static void check_refusals(relay *self) {
    const double most = self->settings.wait_seconds;
    double waited = 0;
    EACH (each, &self->trips)
        if ((*each)->refuser)
            waited = MAX(waited, (*each)->last_refusal_time - (*each)->first_refusal_time);
    const bool is_long = waited > MIN(BUSY_SECONDS, most / 10);
    if (is_long && !self->warned_of_refusals)
        io_thread_warn(&self->thread, "calls are turned away by %s; trying for up to %s (trainer.remote_wait)",
                       self->refusal.text, figure_seconds(most).text);
    self->warned_of_refusals = is_long;
    if (waited > most) {
        error_set(&self->cause, ERR_SYSTEM, "calls have been turned away for %s (trainer.remote_wait); %s",
                  figure_seconds(most).text, self->refusal.text);
        self->gave_up = self->timed_out = true;
    }
    self->gave_up |= self->thread.owner->stop_requested && waited > QUIET_SECONDS;
}

trip *relay_await(relay *self, trip *one, trip *other) {
    stage *owner = self->thread.owner;
    const double start = clock_seconds();
    for (double seconds = 0;; seconds = IO_THREAD_TICK_SECONDS) {
        io_thread_wait(&self->thread, seconds);
        io_thread_lock(&self->thread);
        trip *arrived = one && !one->travels ? one : other && !other->travels ? other : NULL;
        char *gaps = arrived || self->gave_up ? NULL : check_gaps(self);
        if (!arrived && !self->gave_up)
            check_refusals(self);
        const double left = self->stranded_time + self->settings.wait_seconds - clock_seconds();
        if (self->gave_up)
            self->trips.count = 0;
        if (arrived || self->gave_up)
            self->tally.waited_seconds += clock_seconds() - start;
        io_thread_unlock(&self->thread, false);
        if (gaps)
            stage_progress(owner, owner->progress_step, "waiting for a server of layers %s; %s left", gaps,
                           figure_seconds(MAX(left, 0)).text);
        else if (clock_seconds() - start > 1) /* the servers show signs of life, and that counts for this run */
            stage_progress(owner, owner->progress_step, "waiting for the servers' answers");
        free(gaps);
        self->has_arrived |= arrived != NULL;
        if (arrived || self->gave_up)
            return arrived;
    }
}
