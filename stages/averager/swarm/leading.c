/* Calling a round. The leader is whoever ranks first among the peers at the head; it holds nothing that the beacons do
 * not, so any other can take over at any moment. */
#include "parallel/summary_json.h"
#include "state.h"

/* This peer and those that it is linked with, alike. */
typedef struct {
    int64_t id;
    const beacon *said;
    peer *record; /* NULL for this one */
} voice;

typedef struct {
    voice items[MOST_PEERS];
    size_t count;
} voices;

static void gather_voices(const swarm *self, voices *all) {
    all->count = 0;
    all->items[all->count++] = (voice){self->settings.id, &self->own, NULL};
    EACH_LINKED (each, self)
        all->items[all->count++] = (voice){each->id, &each->said, each};
}

#define EACH_VOICE(each, all) for (const voice *each = (all)->items; each < (all)->items + (all)->count; each++)

static bool takes_part(const beacon *said) {
    return said->phase == PEER_CURRENT || said->phase == PEER_GATHERING;
}

/* It is a moment behind, in the round that made this head. */
static bool is_finishing(const swarm *self, const beacon *said) {
    const commit *last = chain_made_by(&self->chain, self->chain.made_by);
    return said->phase == PEER_CURRENT && last && last->plan.parent == said->head.hash;
}

void leading_elect(swarm *self) {
    if (self->round.plan.id)
        return;
    voices all;
    gather_voices(self, &all);
    const voice *first = NULL;
    EACH_VOICE (each, &all)
        if (takes_part(each->said) && (is_at_head(self, each->said) || is_finishing(self, each->said)) &&
            (!first ||
             (each->said->reachable != first->said->reachable ? each->said->reachable : each->id < first->id)))
            first = each;
    self->own.leader = first && takes_part(&self->own) ? first->id : 0;
}

static bool leads(const swarm *self) {
    return self->own.leader == self->settings.id;
}

const beacon *leading_beacon(const swarm *self) {
    const peer *leader = members_linked(self, self->own.leader);
    return leads(self) ? &self->own : leader && is_at_head(self, &leader->said) ? &leader->said : NULL;
}

static int64_t weights_of(const swarm *self, const voice *it) {
    return is_at_head(self, it->said) ? it->said->weights : 0;
}

int64_t leading_agreed_weights(const swarm *self) {
    voices all;
    gather_voices(self, &all);
    int64_t agreed = 0, most_votes = 0;
    EACH_VOICE (each, &all) {
        const int64_t weights = weights_of(self, each);
        int64_t votes = 0;
        if (!weights || weights == agreed)
            continue;
        EACH_VOICE (other, &all)
            votes += weights_of(self, other) == weights;
        if (votes > most_votes || (votes == most_votes && weights < agreed)) {
            agreed = weights;
            most_votes = votes;
        }
    }
    return agreed;
}

static bool follows(const swarm *self, const beacon *said) {
    return said->phase == PEER_CURRENT && is_at_head(self, said) && said->leader == self->settings.id;
}

static bool is_ready(const swarm *self, const beacon *said) {
    return follows(self, said) && said->held && !said->attempt;
}

static int64_t rows_of(const swarm *self, const beacon *said, int64_t rows) {
    return said->fills ? self->settings.target_rows : rows;
}

/* What a round would have now. Here and below, those whose weights have drifted count for nothing. */
static int64_t count_ready_rows(const swarm *self, const voices *all) {
    const int64_t agreed = leading_agreed_weights(self);
    int64_t rows = 0;
    EACH_VOICE (each, all)
        if (is_ready(self, each->said) && each->said->weights == agreed)
            rows += rows_of(self, each->said, each->said->rows);
    return rows;
}

/* With the rows that are worth waiting for, and a batch from each peer that is about to follow. */
static int64_t count_coming_rows(const swarm *self, const voices *all) {
    const int64_t agreed = leading_agreed_weights(self);
    int64_t rows = 0;
    EACH_VOICE (each, all) {
        const beacon *said = each->said;
        if (is_finishing(self, said) || (takes_part(said) && is_at_head(self, said) && !follows(self, said)))
            rows += said->batch;
        if (follows(self, said) && (!said->weights || said->weights == agreed))
            rows += rows_of(self, said, said->brings);
    }
    return rows;
}

static void grant_seat(swarm *self, const voice *to) {
    if (to->record && to->record->grant)
        return;
    self->own.seats = MIN(self->own.seats + 1, MOST_ROWS);
    *(to->record ? &to->record->grant : &self->own.seat) = self->own.seats;
}

void leading_call(swarm *self) {
    voices all;
    gather_voices(self, &all);
    bool any_holds = false;
    EACH_VOICE (each, &all) {
        if (each->record && (!leads(self) || each->record->grant == each->said->seat))
            each->record->grant = 0;
        if (leads(self) && each->said->leader == self->settings.id && !each->said->seat)
            grant_seat(self, each);
        any_holds |= each->record && is_ready(self, each->said);
    }
    if (!leads(self) || self->own.phase != PEER_CURRENT)
        self->own.call = LEADER_OPEN;
    else if (self->round.plan.id || count_coming_rows(self, &all) >= self->settings.target_rows)
        self->own.call = LEADER_CLOSING;
    else
        self->own.call = any_holds || self->own.call != LEADER_OPEN ? LEADER_SHORT : LEADER_OPEN;
}

/* A round without it would be a second one at this head, or one with too few peers. */
static bool forbids_round(const swarm *self, const peer *it) {
    const beacon *said = &it->said;
    return is_at_head(self, said) &&
           (said->phase == PEER_GATHERING || (said->phase == PEER_CURRENT && !follows(self, said)));
}

static bool is_worth_waiting_for(const swarm *self, const peer *it) {
    const peer *donor = members_linked(self, it->said.donor);
    if (it->said.phase == PEER_DOWNLOADING)
        return it->said.donor == self->settings.id ? self->own.log_is_full : donor && donor->said.log_is_full;
    return it->said.phase != PEER_RESTING && !is_ready(self, &it->said);
}

static bool is_awaited(const swarm *self, const peer *it) {
    const double own_grace = follows(self, &it->said) ? self->share.deadline - self->share.open_time : 0;
    return forbids_round(self, it) ||
           (is_worth_waiting_for(self, it) && it->waited_seconds < patience_seconds(self) + own_grace);
}

const peer *leading_awaited(const swarm *self) {
    EACH_LINKED (each, self)
        if (is_awaited(self, each))
            return each;
    return NULL;
}

static void count_waiting(swarm *self) {
    EACH_LINKED (each, self) {
        if (!is_awaited(self, each))
            continue;
        each->waited_seconds += self->now - self->attended_time;
        if (!is_awaited(self, each))
            view_record(self, "warning", NULL, "the swarm has waited %s for %s, and goes on without it",
                        figure_seconds(each->waited_seconds).text, view_name(each).text);
    }
}

static bool lists(const json_t *ids, int64_t id) {
    for (size_t i = 0; i < MIN(json_array_size(ids), (size_t)MOST_PEERS); i++)
        if (json_integer_value(json_array_get(ids, i)) == id)
            return true;
    return false;
}

/* An owner must be linked with every member, as the leader is. */
static bool can_own(const voice *it, const voices *members) {
    EACH_VOICE (other, members)
        if (it->record && other->record && other != it &&
            !(lists(it->record->links, other->id) && lists(other->record->links, it->id)))
            return false;
    return true;
}

/* As after a partition, in which both sides gave it out. */
static bool shares_seat(const voice *it, const voices *members) {
    EACH_VOICE (other, members)
        if (other->said->seat == it->said->seat && other->id < it->id)
            return true;
    return false;
}

/* The figures that a plan passes on to every peer's records. A peer's work, memory and tasks stay its own. */
typedef struct {
    double loss, tokens;
    named_sums named;
} shared_sums;

static void add_sums(shared_sums *total, const json_t *sums) {
    total->loss += json_object_get(sums, "loss") ? json_get_figure(sums, "loss") : 0;
    total->tokens += json_number_value(json_object_get(sums, "tokens"));
    named_sums_add_json(&total->named, sums);
}

static json_t *write_sums(const shared_sums *total) {
    json_t *sums = json_build("{so so}", "loss", json_figure(total->loss), "tokens", json_figure(total->tokens));
    for (const named_sum *each = total->named.items; each < total->named.items + total->named.count; each++)
        json_object_set_new(sums, each->name, json_figure(each->value));
    return sums;
}

static json_t *write_plan(swarm *self, const voices *members) {
    const int64_t agreed = leading_agreed_weights(self), step = self->chain.head.step;
    json_t *listed = json_array();
    shared_sums total = {0};
    EACH_VOICE (each, members) {
        const bool counts = each->said->weights == agreed && each->said->rows > 0;
        json_array_append_new(listed,
                              json_build("[IIIIb]", each->id, counts ? each->said->rows : 0,
                                         counts ? each->said->targets : 0, each->said->speed, can_own(each, members)));
        if (counts)
            add_sums(&total, each->record ? each->record->sums : self->share.sums);
        if (shares_seat(each, members))
            grant_seat(self, each);
        if (each->record)
            each->record->waited_seconds = 0;
    }
    return json_build("{sI sI sI sI sI si so so}", "id", swarm_draw_id(self), "leader", self->settings.id, "parent",
                      self->chain.head.hash, "step", round_next_step(self, step), "weights", agreed, "format",
                      (int)(members->count > 1 ? self->settings.format : CODEC_NONE), "members", listed, "sums",
                      write_sums(&total));
}

void leading_plan(swarm *self) {
    if (self->own.call != LEADER_CLOSING || !is_ready(self, &self->own))
        return;
    count_waiting(self);
    /* One that has lost everybody was probably cut off itself, and may be back in a moment. */
    const bool hesitates = members_count(self) == 1 && self->now < self->lonely_time + 2 * heartbeat_seconds(self);
    voices all, members = {.count = 0};
    gather_voices(self, &all);
    if (hesitates || leading_awaited(self) || count_ready_rows(self, &all) < self->settings.target_rows)
        return;
    EACH_VOICE (each, &all)
        if (is_ready(self, each->said))
            members.items[members.count++] = *each;
    json_t *plan = write_plan(self, &members);
    round_begin(self, NULL, plan);
    json_decref(plan);
}
