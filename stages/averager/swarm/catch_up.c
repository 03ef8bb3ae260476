/* Following a better chain: commit by commit from a peer's log, or, where that does not reach or the chains have
 * forked, by its whole state first. */
#include "base/random.h"
#include "state.h"

enum { MOST_FUTILE_DOWNLOADS = 2 };

static bool is_ahead(const swarm *self, const peer *it) {
    return head_is_better(it->status.head, self->chain.head);
}

static bool can_replay(const swarm *self, const peer *it) {
    const bool lacks = self->behind.lacking.parent == self->chain.head.hash &&
                       (self->behind.lacking.twice || self->behind.lacking.peer == it->id);
    return !lacks && it->status.head.step > self->chain.head.step && it->status.oldest_step <= self->chain.head.step;
}

static bool can_donate(const swarm *self, const peer *it) {
    return it->status.donates != DONATES_NOT &&
           (is_ahead(self, it) || (self->behind.has_drifted && is_at_head(self, &it->status)));
}

/* Between equally good donors each peer chooses at random, so that no donor serves all who are behind. */
static bool serves_better(const swarm *self, const peer *one, const peer *other) {
    if (one->status.donates != other->status.donates)
        return one->status.donates > other->status.donates;
    if (one->status.head.hash != other->status.head.hash)
        return head_is_better(one->status.head, other->status.head);
    const uint64_t key = (uint64_t)self->settings.id;
    return random_bits(key, (uint64_t)one->id) < random_bits(key, (uint64_t)other->id);
}

static peer *choose(const swarm *self, bool (*suits)(const swarm *, const peer *)) {
    peer *best = NULL;
    EACH_LINKED (each, self)
        if (suits(self, each) && (!best || serves_better(self, each, best)))
            best = each;
    return best;
}

static void cancel(swarm *self, blob_kind kind) {
    EACH (each, &self->peers)
        (*each)->fetches[kind].key = 0;
}

static void drop_coming(swarm *self) {
    plan_free(&self->behind.coming.plan);
    free(self->behind.coming.result);
    self->behind.coming = (commit){0};
}

static bool replay(swarm *self) {
    peer *source = peers_linked(self, self->behind.source);
    if (source && source->fetches[BLOB_COMMIT].key == self->chain.head.hash)
        return true;
    cancel(self, BLOB_COMMIT);
    source = choose(self, can_replay);
    if (!source)
        return false;
    self->behind.source = source->id;
    transfer_begin(self, &source->fetches[BLOB_COMMIT], self->chain.head.hash, 0,
                   self->accumulator.blocks * codec_block_bytes(CODEC_NONE));
    return true;
}

static bool take_commit(swarm *self, peer *from, json_t *about, const char *bytes, int64_t size) {
    fetch *it = &from->fetches[BLOB_COMMIT];
    commit *coming = &self->behind.coming;
    if (it->have == 0) {
        drop_coming(self);
        if (!plan_read(about, self->accumulator.blocks, &coming->plan) ||
            coming->plan.parent != self->chain.head.hash ||
            coming->plan.step != round_next_step(self, self->chain.head.step))
            return false;
        it->end = coming->bytes = self->accumulator.blocks * codec_block_bytes(coming->plan.format);
        coming->result = NEW_ARRAY(char, coming->bytes);
    }
    if (size > it->end - it->have)
        return false;
    memcpy(coming->result + it->have, bytes, (size_t)size);
    if (it->have + size < it->end)
        return true;
    history_take(self, from);
    round_commit(self, *coming);
    *coming = (commit){0};
    self->behind.commits++;
    return true;
}

static void end_download(swarm *self, bool is_whole) {
    self->behind.donor = 0;
    self->behind.download_seconds = self->now - self->behind.download_time;
    self->behind.futile += is_whole || self->behind.futile || self->behind.download_seconds > patience_seconds(self);
}

static void give_up_downloading(swarm *self) {
    const double megabits = 8e-6 * (double)self->settings.state_bytes;
    if (self->behind.download_seconds <= patience_seconds(self)) {
        swarm_give_up(
            self, ERR_SYSTEM, "",
            "cannot catch up: the swarm's state comes at %.3g Mbit/s, but the swarm has twice moved on faster "
            "than this peer could replay its rounds; it needs a faster link or device, or all peers longer "
            "rounds or a greater averager.peer_timeout",
            8e-6 * (double)self->behind.have / self->behind.download_seconds);
        return;
    }
    swarm_give_up(self, ERR_SYSTEM, "",
                  "cannot catch up: the swarm's state of %s comes at %.3g Mbit/s, and the swarm has twice moved on "
                  "before it was here; %.3g Mbit/s would be enough, or a greater averager.peer_timeout on all peers",
                  figure_bytes(self->settings.state_bytes).text,
                  8e-6 * (double)self->behind.have / self->behind.download_seconds, megabits / patience_seconds(self));
}

/* An interrupted download goes on from where it was, if its donor is back. */
static bool download(swarm *self) {
    peer *donor = peers_linked(self, self->behind.donor);
    if (!donor || !can_donate(self, donor))
        donor = choose(self, can_donate);
    if (!donor || donor->fetches[BLOB_STATE].key)
        return donor;
    cancel(self, BLOB_STATE);
    if (self->behind.futile >= MOST_FUTILE_DOWNLOADS) {
        give_up_downloading(self);
        return false;
    }
    if (donor->id != self->behind.donor) {
        self->behind.donor = donor->id;
        self->behind.key = swarm_draw_id(self);
        self->behind.have = 0;
        self->behind.download_time = self->now;
        view_record(self, "waiting", NULL, "downloading %s of state from %s",
                    figure_bytes(self->settings.state_bytes).text, view_name(donor).text);
    }
    self->behind.room = self->behind.room ? self->behind.room : self->io.make_room(self->io.context, true);
    transfer_begin(self, &donor->fetches[BLOB_STATE], self->behind.key, self->behind.have, self->settings.state_bytes);
    return true;
}

static void adopt(swarm *self, const peer *from, chain_head head) {
    const chain_head own = self->chain.head;
    const char *why = self->behind.has_drifted ? "its weights_hash was not the swarm's"
                      : !self->own.running     ? "it has just joined"
                                               : "it was behind, or on the losing side of a partition";
    view_record(self, "resync",
                json_build("{sI sI ss ss}", "step", head.step, "from_step", own.step, "peer", view_id(from->id).text,
                           "took", "state"),
                "took the state of step %" PRId64 " from %s (%s in %s), in place of its own of step %" PRId64 ": %s",
                head.step, view_name(from).text, figure_bytes(self->settings.state_bytes).text,
                figure_seconds(self->now - self->behind.download_time).text, own.step, why);
    donor_drop_snapshot(self);
    chain_restart(&self->chain, head);
    history_take(self, from);
    self->behind.adopted = self->behind.about;
    self->behind.about = NULL;
    self->behind.has_drifted = false;
    end_download(self, true);
    self->behind.commits = self->behind.lacking.parent = 0;
    self->behind.from_step = head.step;
    orders_open_round(self, false);
}

static bool take_state(swarm *self, peer *from, json_t *about, const char *bytes, int64_t size) {
    chain_head head;
    if (self->behind.have == 0) {
        json_decref(self->behind.about);
        self->behind.about = json_incref(about);
    }
    if (!head_read(json_object_get(self->behind.about, "head"), &head) || head.step > self->settings.steps)
        return false;
    memcpy(self->behind.room + self->behind.have, bytes, (size_t)size);
    self->behind.have += size;
    if (self->behind.have == self->settings.state_bytes)
        adopt(self, from, head);
    return true;
}

bool catch_up_take(swarm *self, peer *from, blob_kind kind, json_t *about, const char *bytes, int64_t size) {
    if ((kind == BLOB_COMMIT ? take_commit : take_state)(self, from, about, bytes, size))
        return true;
    peers_refuse(self, from, "it sent a %s of the wrong shape", kind == BLOB_COMMIT ? "commit" : "state");
    return false;
}

void catch_up_receive_gone(swarm *self, peer *from, blob_kind kind) {
    if (kind == BLOB_STATE) {
        end_download(self, false);
        return;
    }
    self->behind.lacking.twice = self->behind.lacking.parent == self->chain.head.hash;
    self->behind.lacking.parent = self->chain.head.hash;
    self->behind.lacking.peer = from->id;
}

bool catch_up_on_drift(swarm *self) {
    const bool is_news = !self->behind.has_drifted;
    self->behind.has_drifted = true;
    EACH_LINKED (each, self) {
        const bool is_stuck = each->status.phase == PEER_RESTING && head_is_better(self->chain.head, each->status.head);
        if (each->status.donates == DONATES_NOT || is_stuck)
            continue;
        if (is_news)
            view_record(self, "warning", NULL,
                        "this peer's weights_hash at step %" PRId64 " is not the swarm's, so it resynchronises",
                        self->trainer.at.step);
        return true;
    }
    view_record(self, "warning", NULL,
                "this peer's weights_hash at step %" PRId64 " is not the swarm's, and no peer is left that has those "
                "weights; it goes on with its own",
                self->trainer.at.step);
    return self->behind.has_drifted = false;
}

/* With nothing left to catch up with. */
static peer_phase settle_in(swarm *self) {
    if (self->behind.commits)
        view_record(self, "resync", json_build("{sI ss}", "from_step", self->behind.from_step, "took", "commits"),
                    "caught up from step %" PRId64 " by the %" PRId64 " commit%s that it had missed",
                    self->behind.from_step, self->behind.commits, self->behind.commits == 1 ? "" : "s");
    self->behind.commits = self->behind.futile = 0;
    self->behind.from_step = -1;
    int64_t count = 1, known = 0;
    EACH_LINKED (each, self) {
        count += is_at_head(self, &each->status);
        known = MAX(known, is_at_head(self, &each->status) ? each->status.count : 0);
        self->gathered |= each->status.running;
    }
    if (!self->joined && peers_count(self) == 1) {
        if (!joining_may_found(self))
            return PEER_JOINING;
        if (self->settings.remembered.count && self->settings.min_peers == 1)
            view_record(self, "warning", NULL, "none of the peers that it knew answers, so this peer goes on alone");
    }
    self->joined = true;
    self->gathered |= self->settings.was_member && self->chain.head.step > 0;
    self->gathered |= MAX(count, known) >= self->settings.min_peers;
    self->own.count = self->own.running ? 0 : count;
    return self->gathered ? PEER_CURRENT : PEER_GATHERING;
}

static peer_phase find_phase(swarm *self) {
    if (self->round.plan.id)
        return PEER_CURRENT;
    bool is_behind = false;
    EACH_LINKED (each, self)
        is_behind |= is_ahead(self, each);
    const bool trainers_need_room = self->behind.adopted || self->trainer.doing == TRAINER_ADOPTING;
    const bool goes_on_downloading = self->own.phase == PEER_DOWNLOADING && self->behind.donor;
    if ((self->behind.has_drifted || goes_on_downloading) && !trainers_need_room && download(self))
        return PEER_DOWNLOADING;
    const bool is_full = donor_log_is_full(self); /* even at the head, or it would grow while the trainers pause */
    if (!is_behind && !is_full)
        return settle_in(self);
    self->behind.from_step = self->behind.from_step < 0 ? self->chain.head.step : self->behind.from_step;
    if (is_full)
        return PEER_RESTING;
    if (replay(self))
        return PEER_REPLAYING;
    return !trainers_need_room && download(self) ? PEER_DOWNLOADING : PEER_RESTING;
}

static void note_unreached(swarm *self) {
    chain_head *best = &self->behind.unreached;
    EACH_LINKED (each, self)
        if (is_ahead(self, each) && head_is_better(each->status.head, *best))
            *best = each->status.head;
    if (best->hash == self->chain.head.hash)
        *best = (chain_head){0};
}

void catch_up_warn_if_apart(swarm *self) {
    if (self->behind.unreached.hash)
        view_record(self, "warning", NULL,
                    "this peer's final weights may not be the swarm's: it never caught up with a peer that was ahead, "
                    "at step %" PRId64,
                    self->behind.unreached.step);
    else if (self->is_cut_off)
        view_record(self, "warning", NULL,
                    "this peer's final weights may not be the swarm's: it lost the others, who may have gone on");
}

void catch_up_attend(swarm *self) {
    note_unreached(self);
    const peer_phase phase = find_phase(self);
    if (phase != PEER_REPLAYING) {
        cancel(self, BLOB_COMMIT);
        drop_coming(self);
    }
    if (phase != PEER_DOWNLOADING)
        cancel(self, BLOB_STATE);
    const bool may_resume = self->behind.donor && phase == PEER_JOINING;
    if (self->behind.room && phase != PEER_DOWNLOADING && !may_resume && !self->behind.adopted &&
        self->trainer.doing != TRAINER_ADOPTING) {
        self->io.make_room(self->io.context, false);
        self->behind.room = NULL;
        self->behind.donor = 0;
    }
    self->own.phase = phase;
    self->own.head = self->chain.head;
    self->own.made_by = self->chain.made_by;
    self->own.donor = phase == PEER_DOWNLOADING ? self->behind.donor : 0;
}
