/* Serves the peers that are behind. They get commits from the log, or else the *snapshot*: one copy of the trainers'
 * state, which is kept as long as the log holds every commit after it. */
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

bool donor_log_is_full(const swarm *self) {
    return fullness(self, trainers_step(self)) >= 1;
}

void donor_keep_snapshot(swarm *self, const char *state, json_t *about) {
    donor_drop_snapshot(self);
    self->snapshot.state = state;
    self->snapshot.about = json_build("{so sO?}", "head", head_write(self->trainer.at), "state", about);
    self->snapshot.step = self->trainer.at.step;
    self->snapshot.used_time = self->now;
    self->snapshot.number++;
}

void donor_drop_snapshot(swarm *self) {
    json_decref(self->snapshot.about);
    self->snapshot.about = NULL;
    self->snapshot.state = NULL;
    self->snapshot.is_wanted = false;
}

static blob_piece cut_piece(const char *blob, int64_t bytes, json_t *about, const offer *asked) {
    const int64_t size = MIN(MIN(bytes, asked->end) - asked->next, (int64_t)PIECE_BYTES);
    return size > 0 ? (blob_piece){blob + asked->next, size, .about = asked->next ? NULL : about} : (blob_piece){0};
}

blob_piece donor_next_piece(swarm *self, peer *to, blob_kind kind, const offer *asked) {
    if (kind == BLOB_COMMIT) {
        const commit *found = chain_after(&self->chain, asked->key);
        return found ? cut_piece(found->result, found->bytes, found->plan.written, asked)
                     : (blob_piece){.is_gone = true};
    }
    if (asked->end != self->settings.state_bytes)
        return (blob_piece){.is_misshapen = true};
    if (to->download_key != asked->key) {
        self->snapshot.is_wanted = !self->snapshot.state;
        if (!self->snapshot.state || asked->next > 0)
            return (blob_piece){.is_gone = asked->next > 0};
        to->download_key = asked->key;
        to->download_snapshot = self->snapshot.number;
    }
    if (!self->snapshot.state || to->download_snapshot != self->snapshot.number)
        return (blob_piece){.is_gone = true};
    self->snapshot.used_time = self->now;
    return cut_piece(self->snapshot.state, self->settings.state_bytes, self->snapshot.about, asked);
}

void donor_attend(swarm *self) {
    bool is_being_downloaded = false;
    EACH_LINKED (each, self)
        is_being_downloaded |= each->status.donor == self->settings.id;
    self->snapshot.used_time = is_being_downloaded ? self->now : self->snapshot.used_time;
    const double filled = self->snapshot.state ? fullness(self, self->snapshot.step) : 0;
    if (self->snapshot.state && (filled > 1 || self->behind.has_drifted || (!is_being_downloaded && filled > 0.5) ||
                                 self->now > self->snapshot.used_time + patience_seconds(self)))
        donor_drop_snapshot(self);
    self->own.log_is_full = self->snapshot.state && is_being_downloaded && filled >= 0.75;

    const bool is_of_use = self->peers.count > 0;
    chain *own = &self->chain;
    while (own->log.count && own->log.items[0].head.step <= trainers_step(self) &&
           (!is_of_use || fullness(self, -1) > 1))
        chain_forget_oldest(own);
    self->own.oldest_step = own->log.count ? own->log.items[0].plan.step - MAX(self->settings.local_steps, 1) : 0;
    self->own.oldest_step = own->log.count ? MAX(self->own.oldest_step, 0) : own->head.step;
    self->own.donates = self->behind.has_drifted || trainers_step(self) < 0 ? DONATES_NOT
                        : self->trainer.is_late                             ? DONATES_LATE
                                                                            : DONATES_AT_ONCE;
}
