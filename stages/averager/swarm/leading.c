/* Calling a round. The leader is whoever ranks first among the peers at the head; it holds nothing that the statuses do
 * not, so any other can take over at any moment. */
#include "parallel/summary_json.h"
#include "state.h"

/* This peer, or one that it is linked with. */
typedef struct {
    int64_t id;
    const peer_status *status;
    peer *remote; /* NULL for this one */
} participant;

typedef struct {
    participant items[MOST_PEERS];
    size_t count;
} participant_list;

static void list_participants(const swarm *self, participant_list *all) {
    all->count = 0;
    all->items[all->count++] = (participant){self->settings.id, &self->own, NULL};
    EACH_LINKED (each, self)
        all->items[all->count++] = (participant){each->id, &each->status, each};
}

#define EACH_PARTICIPANT(each, all) \
    for (const participant *each = (all)->items; each < (all)->items + (all)->count; each++)

static bool takes_part(const peer_status *status) {
    return status->phase == PEER_CURRENT || status->phase == PEER_GATHERING;
}

/* Whether the peer is still finishing the round that made this peer's head. */
static bool is_finishing(const swarm *self, const peer_status *status) {
    const commit *last = chain_made_by(&self->chain, self->chain.made_by);
    return status->phase == PEER_CURRENT && last && last->plan.parent == status->head.hash;
}

void leading_elect(swarm *self) {
    if (self->round.plan.id)
        return;
    participant_list all;
    list_participants(self, &all);
    const participant *first = NULL;
    EACH_PARTICIPANT (each, &all)
        if (takes_part(each->status) && (is_at_head(self, each->status) || is_finishing(self, each->status)) &&
            (!first ||
             (each->status->reachable != first->status->reachable ? each->status->reachable : each->id < first->id)))
            first = each;
    self->own.leader = first && takes_part(&self->own) ? first->id : 0;
}

static bool leads(const swarm *self) {
    return self->own.leader == self->settings.id;
}

const peer_status *leading_status(const swarm *self) {
    const peer *leader = peers_linked(self, self->own.leader);
    return leads(self) ? &self->own : leader && is_at_head(self, &leader->status) ? &leader->status : NULL;
}

static int64_t weights_of(const swarm *self, const participant *it) {
    return is_at_head(self, it->status) ? it->status->weights : 0;
}

int64_t leading_agreed_weights(const swarm *self) {
    participant_list all;
    list_participants(self, &all);
    int64_t agreed = 0, most_votes = 0;
    EACH_PARTICIPANT (each, &all) {
        const int64_t weights = weights_of(self, each);
        int64_t votes = 0;
        if (!weights || weights == agreed)
            continue;
        EACH_PARTICIPANT (other, &all)
            votes += weights_of(self, other) == weights;
        if (votes > most_votes || (votes == most_votes && weights < agreed)) {
            agreed = weights;
            most_votes = votes;
        }
    }
    return agreed;
}

static bool follows(const swarm *self, const peer_status *status) {
    return status->phase == PEER_CURRENT && is_at_head(self, status) && status->leader == self->settings.id;
}

static bool is_ready(const swarm *self, const peer_status *status) {
    return follows(self, status) && status->held && !status->attempt;
}

static int64_t rows_of(const swarm *self, const peer_status *status, int64_t rows) {
    return status->fills ? self->settings.target_rows : rows;
}

/* What a round would have now. Here and below, those whose weights have drifted count for nothing. */
static int64_t count_ready_rows(const swarm *self, const participant_list *all) {
    const int64_t agreed = leading_agreed_weights(self);
    int64_t rows = 0;
    EACH_PARTICIPANT (each, all)
        if (is_ready(self, each->status) && each->status->weights == agreed)
            rows += rows_of(self, each->status, each->status->rows);
    return rows;
}

/* With the rows that are worth waiting for, and a batch from each peer that is about to follow. */
static int64_t count_coming_rows(const swarm *self, const participant_list *all) {
    const int64_t agreed = leading_agreed_weights(self);
    int64_t rows = 0;
    EACH_PARTICIPANT (each, all) {
        const peer_status *status = each->status;
        if (is_finishing(self, status) || (takes_part(status) && is_at_head(self, status) && !follows(self, status)))
            rows += status->batch;
        if (follows(self, status) && (!status->weights || status->weights == agreed))
            rows += rows_of(self, status, status->brings);
    }
    return rows;
}

static void grant_data_rank(swarm *self, const participant *to) {
    if (to->remote && to->remote->grant)
        return;
    self->own.data_ranks = MIN(self->own.data_ranks + 1, MOST_ROWS);
    *(to->remote ? &to->remote->grant : &self->own.data_rank) = self->own.data_ranks;
}

void leading_call(swarm *self) {
    participant_list all;
    list_participants(self, &all);
    bool any_holds = false;
    EACH_PARTICIPANT (each, &all) {
        if (each->remote && (!leads(self) || each->remote->grant == each->status->data_rank))
            each->remote->grant = 0;
        if (leads(self) && each->status->leader == self->settings.id && !each->status->data_rank)
            grant_data_rank(self, each);
        any_holds |= each->remote && is_ready(self, each->status);
    }
    if (!leads(self) || self->own.phase != PEER_CURRENT)
        self->own.call = LEADER_OPEN;
    else if (self->round.plan.id || count_coming_rows(self, &all) >= self->settings.target_rows)
        self->own.call = LEADER_CLOSING;
    else
        self->own.call = any_holds || self->own.call != LEADER_OPEN ? LEADER_SHORT : LEADER_OPEN;
}

/* Whether no round may start without this peer, because that would be a second round at this head or have too few
 * peers. */
static bool forbids_round(const swarm *self, const peer *it) {
    const peer_status *status = &it->status;
    return is_at_head(self, status) &&
           (status->phase == PEER_GATHERING || (status->phase == PEER_CURRENT && !follows(self, status)));
}

static bool is_worth_waiting_for(const swarm *self, const peer *it) {
    const peer *donor = peers_linked(self, it->status.donor);
    if (it->status.phase == PEER_DOWNLOADING)
        return it->status.donor == self->settings.id ? self->own.log_is_full : donor && donor->status.log_is_full;
    return it->status.phase != PEER_RESTING && !is_ready(self, &it->status);
}

static bool is_awaited(const swarm *self, const peer *it) {
    const double own_grace = follows(self, &it->status) ? self->share.deadline - self->share.open_time : 0;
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
static bool can_own(const participant *it, const participant_list *members) {
    EACH_PARTICIPANT (other, members)
        if (it->remote && other->remote && other != it &&
            !(lists(it->remote->links, other->id) && lists(other->remote->links, it->id)))
            return false;
    return true;
}

/* Two peers can have the same data rank after a partition, in which both leaders gave it out. */
static bool shares_data_rank(const participant *it, const participant_list *members) {
    EACH_PARTICIPANT (other, members)
        if (other->status->data_rank == it->status->data_rank && other->id < it->id)
            return true;
    return false;
}

/* The figures that a plan passes on to every peer's records. Those on work, memory and the data's tasks are not passed
 * on. */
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

static json_t *write_plan(swarm *self, const participant_list *members) {
    const int64_t agreed = leading_agreed_weights(self), step = self->chain.head.step;
    json_t *listed = json_array();
    shared_sums total = {0};
    EACH_PARTICIPANT (each, members) {
        const bool counts = each->status->weights == agreed && each->status->rows > 0;
        json_array_append_new(listed, json_build("[IIIIb]", each->id, counts ? each->status->rows : 0,
                                                 counts ? each->status->targets : 0, each->status->speed,
                                                 can_own(each, members)));
        if (counts)
            add_sums(&total, each->remote ? each->remote->sums : self->share.sums);
        if (shares_data_rank(each, members))
            grant_data_rank(self, each);
        if (each->remote)
            each->remote->waited_seconds = 0;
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
    /* A peer that has lost all others was probably cut off itself, and may be back in a moment. */
    const bool hesitates = peers_count(self) == 1 && self->now < self->cut_off_time + 2 * heartbeat_seconds(self);
    participant_list all, members = {.count = 0};
    list_participants(self, &all);
    if (hesitates || leading_awaited(self) || count_ready_rows(self, &all) < self->settings.target_rows)
        return;
    EACH_PARTICIPANT (each, &all)
        if (is_ready(self, each->status))
            members.items[members.count++] = *each;
    json_t *plan = write_plan(self, &members);
    round_begin(self, NULL, plan);
    json_decref(plan);
}
