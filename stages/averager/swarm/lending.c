/* Serving those who are behind: from the log, and from one copy of the trainers' state, the *loan*, which stays as it
 * is while the log holds every commit after it. */
#include "state.h"

enum { MOST_COMMITS = 64, FEWEST_COMMITS = 4, LEAST_LOG_BYTES = 256 << 20 };

/* How much of the log the commits after `step` fill; 1 is all. */
static double fullness(const swarm *self, int64_t step) {
    double commits = 0, bytes = 0;
    EACH (each, &self->chain.log) {
        commits += each->head.step > step;
        bytes += each->head.step > step ? (double)each->bytes : 0;
    }
    const double most_bytes = (double)MAX((int64_t)LEAST_LOG_BYTES, 2 * self->settings.state_bytes);
    return MAX(commits / MOST_COMMITS, MIN(commits / FEWEST_COMMITS, bytes / most_bytes));
}

static int64_t trainers_step(const swarm *self) {
    return self->behind.adopted || self->trainer.doing == TRAINER_ADOPTING ? -1 : self->trainer.at.step;
}

bool lending_log_is_full(const swarm *self) {
    return fullness(self, trainers_step(self)) >= 1;
}

void lending_begin(swarm *self, const char *state, json_t *about) {
    lending_end(self);
    self->loan.state = state;
    self->loan.about = json_build("{so sO?}", "head", head_write(self->trainer.at), "state", about);
    self->loan.step = self->trainer.at.step;
    self->loan.used_time = self->now;
    self->loan.number++;
}

void lending_end(swarm *self) {
    json_decref(self->loan.about);
    self->loan.about = NULL;
    self->loan.state = NULL;
    self->loan.is_wanted = false;
}

static supply cut_piece(const char *blob, int64_t bytes, json_t *about, const offer *asked) {
    const int64_t size = MIN(MIN(bytes, asked->end) - asked->next, (int64_t)PIECE_BYTES);
    return size > 0 ? (supply){blob + asked->next, size, .about = asked->next ? NULL : about} : (supply){0};
}

supply lending_supply(swarm *self, peer *to, blob_kind kind, const offer *asked) {
    if (kind == BLOB_COMMIT) {
        const commit *found = chain_after(&self->chain, asked->key);
        return found ? cut_piece(found->result, found->bytes, found->plan.written, asked) : (supply){.is_gone = true};
    }
    if (asked->end != self->settings.state_bytes)
        return (supply){.is_misshapen = true};
    if (to->borrowed_key != asked->key) {
        self->loan.is_wanted = !self->loan.state;
        if (!self->loan.state || asked->next > 0)
            return (supply){.is_gone = asked->next > 0};
        to->borrowed_key = asked->key;
        to->borrowed_loan = self->loan.number;
    }
    if (!self->loan.state || to->borrowed_loan != self->loan.number)
        return (supply){.is_gone = true};
    self->loan.used_time = self->now;
    return cut_piece(self->loan.state, self->settings.state_bytes, self->loan.about, asked);
}

void lending_attend(swarm *self) {
    bool is_borrowed = false;
    EACH_LINKED (each, self)
        is_borrowed |= each->said.donor == self->settings.id;
    self->loan.used_time = is_borrowed ? self->now : self->loan.used_time;
    const double filled = self->loan.state ? fullness(self, self->loan.step) : 0;
    if (self->loan.state && (filled > 1 || self->behind.has_drifted || (!is_borrowed && filled > 0.5) ||
                             self->now > self->loan.used_time + patience_seconds(self)))
        lending_end(self);
    self->own.log_is_full = self->loan.state && is_borrowed && filled >= 0.75;

    const bool is_of_use = self->peers.count > 0;
    chain *own = &self->chain;
    while (own->log.count && own->log.items[0].head.step <= trainers_step(self) &&
           (!is_of_use || fullness(self, -1) > 1))
        chain_forget_oldest(own);
    self->own.oldest_step = own->log.count ? own->log.items[0].plan.step - MAX(self->settings.local_steps, 1) : 0;
    self->own.oldest_step = own->log.count ? MAX(self->own.oldest_step, 0) : own->head.step;
    self->own.lends = self->behind.has_drifted || trainers_step(self) < 0 ? LENDS_NOT
                      : self->trainer.is_late                             ? LENDS_LATE
                                                                          : LENDS_AT_ONCE;
}
