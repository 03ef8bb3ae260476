/* Telling this swarm's peers from those of another experiment with the same key and terms.
 *
 * Founders agree on a number before their first commit. It names their *history*, goes into every checkpoint, and comes
 * with the commits or the state that a newcomer takes. Peers of different histories are foreign to each other, and take
 * nothing from each other. The exception is for founders who began before they had met: as long as no peer of either
 * has come from a checkpoint, neither can be an earlier experiment, so they merge as after a partition. */
#include "state.h"

enum { UNNAMED_HISTORY = 1 }; /* that of every checkpoint whose head names none */

static bool has_begun(const peer_status *it) {
    return it->history_phase >= HISTORY_BEGUN;
}

void history_start(swarm *self, const json_t *head) {
    const int64_t saved = json_is_object(head) ? json_get_integer(head, "history", UNNAMED_HISTORY) : 0;
    const int64_t remembered = self->settings.remembered_history;
    self->own.history = is_swarm_id(saved) ? saved : is_swarm_id(remembered) ? remembered : self->settings.id;
    self->own.history_phase = is_swarm_id(saved)        ? HISTORY_RESUMED
                              : is_swarm_id(remembered) ? HISTORY_REMEMBERED
                                                        : HISTORY_PROPOSED;
}

void history_take(swarm *self, const peer *from) {
    self->own.history = from->status.history;
    self->own.history_phase = from->status.history_phase;
}

void history_begin(swarm *self) {
    self->own.history_phase = MAX(self->own.history_phase, HISTORY_BEGUN);
}

void history_mark(const swarm *self, json_t *head) {
    json_object_set_new(head, "history", json_integer(has_begun(&self->own) ? self->own.history : 0));
}

int64_t swarm_history(const swarm *self) {
    return self->own.history_phase == HISTORY_PROPOSED ? 0 : self->own.history;
}

/* A peer that has no commit can still be ahead, if it started from a checkpoint of some other run. */
static bool histories_differ(const peer_status *one, const peer_status *other) {
    if (has_begun(one) != has_begun(other))
        return has_begun(one) ? head_is_better(other->head, one->head) : head_is_better(one->head, other->head);
    return has_begun(one) && one->history != other->history && one->head.hash != other->head.hash &&
           (one->history_phase == HISTORY_RESUMED || other->history_phase == HISTORY_RESUMED);
}

static bool yields_to(const peer_status *own, const peer_status *status) {
    const bool is_shared = own->history == status->history || own->head.hash == status->head.hash;
    if (has_begun(own) != has_begun(status) || (has_begun(own) && !is_shared))
        return false;
    return status->history_phase != own->history_phase ? status->history_phase > own->history_phase
                                                       : status->history < own->history;
}

static void turn_away(swarm *self, peer *it, const peer_status *status) {
    if (it->linked)
        peers_lose(self, it, "has gone over to another swarm");
    const endpoint *swarm_at = joining_sought_at(self, it);
    if (swarm_at)
        swarm_give_up(self, ERR_INPUT, "",
                      "cannot join the swarm at %s, which is at step %" PRId64 ": this run folder is at step %" PRId64
                      " of another experiment; set another run.dir to join",
                      swarm_at->text, status->head.step, self->chain.head.step);
    else if (!it->is_foreign)
        view_record(self, "warning", NULL,
                    "refused %s: it is at step %" PRId64
                    " of another experiment, so one of the two needs another run.dir",
                    view_name(it).text, status->head.step);
}

bool history_admits(swarm *self, peer *from, const peer_status *status) {
    const bool is_foreign = histories_differ(&self->own, status);
    if (is_foreign)
        turn_away(self, from, status);
    from->is_foreign = is_foreign;
    if (!is_foreign && yields_to(&self->own, status)) {
        self->own.history = status->history;
        self->own.history_phase = status->history_phase;
    }
    return !is_foreign;
}
