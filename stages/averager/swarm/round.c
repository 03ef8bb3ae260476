/* One attempt at a round. Each owner fetches its part of every contribution and sums it; every member fetches each part
 * from its owner, piece by piece as the sums become complete. Whoever has them all commits. Nothing changes before
 * that, so an attempt can be abandoned at any point. */
#include "state.h"

int64_t round_next_step(const swarm *self, int64_t step) {
    const int64_t length = MAX(self->settings.local_steps, 1);
    return MIN((step / length + 1) * length, self->settings.steps);
}

static const plan_member *own_place(const swarm *self) {
    return plan_find(&self->round.plan, self->settings.id);
}

static int64_t unit_bytes(const swarm *self) {
    return codec_block_bytes(self->round.plan.format);
}

static void ask_for(swarm *self, peer *from, blob_kind kind, block_range range) {
    if (range.count)
        transfer_begin(self, &from->fetches[kind], self->round.plan.id, range.first * unit_bytes(self),
                       (range.first + range.count) * unit_bytes(self));
}

/* False if this peer cannot do its part of the plan. */
static bool take_up(swarm *self) {
    const round_plan *plan = &self->round.plan;
    const plan_member *own = own_place(self);
    if (!own || (own->rows && (own->rows != self->own.rows || plan->weights != self->own.weights)))
        return false;
    EACH (each, &plan->members) {
        peer *other = peers_linked(self, each->id);
        if (each != own && !other && (each->part.count || (each->rows && own->part.count)))
            return false;
        if (other && each->rows)
            ask_for(self, other, BLOB_PART, own->part);
        if (other)
            ask_for(self, other, BLOB_RESULT, each->part);
    }
    if (!own->rows) /* whatever it has comes too late, or from weights that have drifted */
        orders_leave_out(self, "they were not in the round");
    accumulator_own(&self->accumulator, own->part);
    self->round.result = allocate((size_t)self->accumulator.blocks, (size_t)unit_bytes(self));
    self->round.summed = 0;
    return true;
}

void round_begin(swarm *self, peer *leader, json_t *plan) {
    const int64_t id = json_get_integer(plan, "id", 0);
    if (id == self->round.plan.id || id == self->own.failed ||
        json_get_integer(plan, "parent", 0) != self->chain.head.hash)
        return;
    round_plan read;
    if (!plan_read(plan, self->accumulator.blocks, &read) ||
        read.step != round_next_step(self, self->chain.head.step) ||
        read.leader != (leader ? leader->id : self->settings.id)) {
        plan_free(&read);
        CHECK(leader);
        peers_refuse(self, leader, "it sent a plan of the wrong shape");
        return;
    }
    if (read.leader != self->own.leader || self->own.phase != PEER_CURRENT) {
        plan_free(&read);
        return;
    }
    round_abandon(self);
    self->round.plan = read;
    self->own.attempt = id;
    if (!take_up(self))
        round_abandon(self);
}

void round_abandon(swarm *self) {
    if (!self->round.plan.id)
        return;
    EACH (each, &self->peers)
        (*each)->fetches[BLOB_PART].key = (*each)->fetches[BLOB_RESULT].key = 0;
    self->own.failed = self->round.plan.id;
    self->own.attempt = 0;
    plan_free(&self->round.plan);
    free(self->round.result);
    self->round.result = NULL;
}

void round_lose(swarm *self, const peer *lost) {
    const bool is_needed = lost->fetches[BLOB_PART].key || lost->fetches[BLOB_RESULT].key;
    if (!is_needed && !(lost->id == self->round.plan.leader && !lost->has_left))
        return;
    view_record(self, "redo", json_build("{ss}", "peer", view_id(lost->id).text),
                "the round for step %" PRId64 " has lost %s, and is done again", self->round.plan.step,
                view_name(lost).text);
    round_abandon(self);
}

blob_piece round_next_piece(swarm *self, blob_kind kind, const offer *asked) {
    const commit *done = kind == BLOB_RESULT ? chain_made_by(&self->chain, asked->key) : NULL;
    if (!done && asked->key != self->round.plan.id)
        return (blob_piece){0};
    const round_plan *plan = done ? &done->plan : &self->round.plan;
    const int64_t unit = codec_block_bytes(plan->format);
    block_range range = {asked->next / unit, MIN(asked->end - asked->next, (int64_t)PIECE_BYTES) / unit};
    if (asked->next % unit || asked->end % unit || asked->end > self->accumulator.blocks * unit)
        return (blob_piece){.is_misshapen = true};
    if (kind == BLOB_PART) {
        accumulator_encode(&self->accumulator, plan->format, range, self->scratch);
        return (blob_piece){self->scratch, .size = range.count * unit};
    }
    if (!done)
        range.count = MAX(0, MIN(range.count, self->accumulator.owned.first + self->round.summed - range.first));
    return (blob_piece){(done ? done->result : self->round.result) + asked->next, .size = range.count * unit};
}

bool round_take(swarm *self, peer *from, blob_kind kind, int64_t offset, const char *bytes, int64_t size) {
    const int64_t unit = unit_bytes(self);
    if (size % unit) {
        peers_refuse(self, from, "it sent a piece of the wrong shape");
        return false;
    }
    if (kind == BLOB_RESULT) {
        memcpy(self->round.result + offset, bytes, (size_t)size);
        return true;
    }
    if (accumulator_add_to_part(&self->accumulator, self->round.plan.format, (block_range){offset / unit, size / unit},
                                bytes))
        return true;
    peers_refuse(self, from, "its contribution is not finite");
    return false;
}

void round_commit(swarm *self, commit made) {
    const plan_member *own = plan_find(&made.plan, self->settings.id);
    const bool counted = own && own->rows;
    view_count_commit(self, &made.plan);
    chain_extend(&self->chain, made);
    history_begin(self);
    self->own.running = true;
    EACH (each, &self->peers) /* more than the statuses of a round can cost */
        (*each)->credit += 100 + 64 * (double)self->peers.count;
    orders_open_round(self, counted);
}

/* Whether the round is abandoned: by the leader, by any member if this peer is the leader, or because another round has
 * overtaken it. */
static bool is_off(const swarm *self) {
    const round_plan *plan = &self->round.plan;
    const bool leads = plan->leader == self->settings.id;
    EACH_LINKED (each, self) {
        const peer_status *status = &each->status;
        if (head_is_better(status->head, self->chain.head) && status->made_by != plan->id)
            return true;
        if (is_at_head(self, status) && each->id == plan->leader && status->attempt != plan->id)
            return true;
        if (leads && is_at_head(self, status) && plan_find(plan, each->id) &&
            (status->failed == plan->id || status->leader != plan->leader))
            return true;
    }
    return false;
}

void round_attend(swarm *self) {
    if (!self->round.plan.id)
        return;
    const block_range owned = self->accumulator.owned;
    int64_t end = owned.first + owned.count;
    bool awaits_parts = false;
    EACH_LINKED (each, self) {
        if (each->fetches[BLOB_PART].key)
            end = MIN(end, each->fetches[BLOB_PART].have / unit_bytes(self));
        awaits_parts |= each->fetches[BLOB_PART].key || each->fetches[BLOB_RESULT].key;
    }
    const int64_t first = owned.first + self->round.summed;
    accumulator_encode_part(&self->accumulator, self->round.plan.format, (block_range){first, end - first},
                            self->round.result + first * unit_bytes(self));
    self->round.summed = end - owned.first;
    if (awaits_parts) {
        if (is_off(self))
            round_abandon(self);
        return;
    }
    const commit made = {self->round.plan, self->round.result, .bytes = self->accumulator.blocks * unit_bytes(self)};
    accumulator_settle(&self->accumulator, made.plan.format, made.result);
    memset(&self->round, 0, sizeof self->round);
    self->own.attempt = 0;
    round_commit(self, made);
}
