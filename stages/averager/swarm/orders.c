/* This peer's own part: what its trainers do next, and how long the others should wait for them.
 *
 * Once a round has rows enough, a batch that is under way gets a *grace* to arrive in. Each peer judges that for
 * itself, from the pace of its own batches. In DiLoCo a peer that is too slow hands over what it has by then. */
#include <math.h>

#include "base/hash.h"
#include "parallel/summary_json.h"
#include "state.h"

static const double LONGEST_ANSWER_SECONDS = 0.2; /* so that the trainers can vote while they wait */

static bool is_diloco(const swarm *self) {
    return self->settings.local_steps > 0;
}

static bool trainers_are_at_head(const swarm *self) {
    return self->trainer.at.hash == self->chain.head.hash && !self->behind.adopted && !self->behind.has_drifted &&
           self->trainer.doing != TRAINER_ADOPTING;
}

static void report_left_out(swarm *self, int64_t rows, const char *reason) {
    if (rows > 0)
        view_record(self, "left_out", json_build("{sI ss}", "rows", rows, "reason", reason),
                    "left out %" PRId64 " rows of this peer's: %s", rows, reason);
}

void orders_leave_out(swarm *self, const char *reason) {
    report_left_out(self, self->own.rows, reason);
    accumulator_empty(&self->accumulator);
    json_object_clear(self->share.sums);
    self->own.rows = self->own.targets = self->own.fills = 0;
}

void orders_open_round(swarm *self, bool counted) {
    self->own.rows = counted ? 0 : self->own.rows;
    orders_leave_out(self, "they are stale, since the swarm has moved on");
    self->share.tried = self->share.gave_up = false;
    self->share.open_time = self->share.deadline = 0;
    self->own.call = LEADER_OPEN;
    self->own.head = self->chain.head;
    self->own.weights = self->own.held = 0;
}

static int64_t count_of(const json_t *sums, const char *name) {
    const double count = json_get_figure(sums, name);
    return count > 0 && count < (double)MOST_ROWS ? (int64_t)count : 0;
}

/* An epoch's last step may be short, as in ordinary training, but only for a peer that has always been alone. A peer
 * with little data would otherwise outrun a swarm that it is cut off from. */
static bool epoch_may_end_short(const swarm *self) {
    const swarm_settings *own = &self->settings;
    return !self->has_met && !own->seeds.count && !own->remembered.count &&
           (own->batch >= own->target_rows || !own->endpoint);
}

static void take_contribution(swarm *self, json_t *given, const float *change) {
    const json_t *sums = json_object_get(given, "sums");
    const int64_t rows = count_of(sums, "rows"), targets = count_of(sums, "targets");
    if (!trainers_are_at_head(self) || self->round.plan.id || self->share.gave_up) {
        report_left_out(self, rows,
                        is_diloco(self) ? "they are stale, since the round did not wait for them"
                                        : "they are stale, since the round did not wait for them; a smaller "
                                          "loader.batch would arrive in time");
        return;
    }
    self->share.tried = true;
    self->own.fills |= change || (json_get_flag(given, "ends_epoch") && epoch_may_end_short(self));
    if (json_get_text(given, "left_out") || (change && !accumulator_is_finite(&self->accumulator, change))) {
        self->own.fills = change != NULL;
        report_left_out(self, rows, change ? "their change is not finite" : json_get_text(given, "left_out"));
        return;
    }
    accumulator_add(&self->accumulator, change ? change : self->settings.flat, change ? (float)targets : 1);
    json_t *total = json_build("{sO}", "sums", self->share.sums);
    summary_merge_json(total, given);
    json_decref(total);
    self->own.rows += rows;
    self->own.targets += targets;
}

static void time_batch(swarm *self) {
    const double seconds = fmax(self->now - self->trainer.order_time, 1e-6), pace = self->trainer.pace;
    /* One delay must not make this peer look slow for long. */
    self->trainer.pace = pace == 0 || seconds < pace ? seconds : fmin(seconds, 2 * pace);
    const double speed = 1000 * (double)self->settings.batch / seconds, before = (double)self->own.speed;
    self->own.speed = (int64_t)fmin(before > 0 ? 1 / (0.8 / before + 0.2 / speed) : speed, (double)MOST_ROWS);
}

void swarm_ask(swarm *self, json_t *question, const char *lent, const float *change, double now) {
    swarm_set_time(self, now);
    const char *weights = json_get_text(question, "weights_hash");
    const bool is_first = !self->chain.head.hash;
    self->trainer.weights = swarm_id(hash_text(0, weights ? weights : ""));
    if (!head_read(json_object_get(question, "head"), &self->trainer.at))
        self->trainer.at = (chain_head){json_get_integer(question, "step", 0), 0, self->trainer.weights};
    if (is_first) {
        chain_restart(&self->chain, self->trainer.at);
        self->own.head = self->chain.head;
        history_start(self, json_object_get(question, "head"));
        self->own.data_ranks = self->own.data_rank = json_get_integer(question, "seat", -1) + 1;
    }
    if (self->trainer.doing == TRAINER_COMPUTING)
        time_batch(self);
    self->trainer.doing = TRAINER_ELSEWHERE;
    self->trainer.is_late = json_get_flag(question, "rests");
    self->trainer.local_steps = json_get_integer(question, "local_steps", 0);
    self->trainer.order_time = now;
    if (lent)
        donor_keep_snapshot(self, lent, json_object_get(question, "lent"));
    if (json_object_get(question, "contribution") && is_first) /* its sum was an earlier process's */
        report_left_out(self, self->settings.batch, "the averager was restarted");
    else if (json_object_get(question, "contribution"))
        take_contribution(self, json_object_get(question, "contribution"), change);
    json_decref(self->trainer.question);
    self->trainer.question = json_incref(question);
}

json_t *swarm_take_order(swarm *self) {
    json_t *order = self->trainer.order;
    self->trainer.order = NULL;
    return order;
}

/* Whether the round has enough rows. A peer need not wait for the leader to say so, since each other peer brings a
 * batch. */
static bool has_enough(const swarm *self) {
    const peer_status *leader = leading_status(self);
    int64_t rows = self->own.rows;
    if (self->round.plan.id || self->own.fills || (leader && leader->call == LEADER_CLOSING))
        return true;
    if (rows > 0 && leader != &self->own && !(leader && leader->call == LEADER_SHORT))
        rows += MAX(self->own.all_batches, leader ? leader->all_batches : 0) - self->own.batch;
    return rows >= self->settings.target_rows;
}

static double grace_seconds(const swarm *self) {
    const double open_seconds = self->share.open_time > 0 ? self->now - self->share.open_time : 0;
    const double half_a_batch = fmin(self->trainer.pace / 2, open_seconds);
    return fmax(fmax(heartbeat_seconds(self), half_a_batch), open_seconds / (is_diloco(self) ? 2 : 4));
}

/* How many batches the trainers have to finish before this peer has something for the round. */
static int batches_to_go(const swarm *self) {
    if (self->trainer.doing == TRAINER_COMPUTING)
        return trainers_are_at_head(self) ? 1 : 2; /* the one under way is stale */
    return self->trainer.doing == TRAINER_HANDING_OVER || self->trainer.local_steps ? 0 : 1;
}

/* Whether what the trainers compute now, or else their first batch, will come in time. */
static bool is_timely(const swarm *self) {
    const double begun = self->trainer.doing == TRAINER_COMPUTING ? self->trainer.order_time : self->now;
    const double deadline = self->share.deadline > 0 ? self->share.deadline : self->now + grace_seconds(self);
    return !self->trainer.is_late && begun + batches_to_go(self) * self->trainer.pace <= deadline;
}

/* For a batch that takes a little longer than the last. */
static double own_slack(const swarm *self) {
    return self->trainer.doing == TRAINER_COMPUTING ? self->trainer.pace / 4 : 0;
}

void orders_update_status(swarm *self) {
    peer_status *own = &self->own;
    const bool takes_part = own->phase == PEER_CURRENT && own->head.step < self->settings.steps;
    const bool enough = takes_part && has_enough(self);
    if (!enough) {
        self->share.deadline = 0;
        self->share.gave_up = false;
    } else if (self->share.deadline == 0) {
        self->share.deadline = self->now + grace_seconds(self);
    }
    const bool owes = !self->share.tried || (!is_diloco(self) && self->trainer.doing == TRAINER_COMPUTING);
    const bool is_over = enough && self->now > self->share.deadline + own_slack(self);
    const bool comes = owes && !is_over && !self->share.gave_up && !self->round.plan.id && is_timely(self);
    if (enough && owes && !comes && !self->share.gave_up) {
        self->share.gave_up = true;
        self->trainer.is_late |= is_over && !self->trainer.question;
    }
    own->weights = trainers_are_at_head(self) ? self->trainer.weights : 0;
    own->batch = self->trainer.is_late || self->trainer.pace > heartbeat_seconds(self) ? 0 : self->settings.batch;
    own->all_batches = own->batch;
    EACH_LINKED (each, self)
        if (each->status.phase == PEER_CURRENT || each->status.phase == PEER_GATHERING)
            own->all_batches = MIN(own->all_batches + each->status.batch, MOST_ROWS);
    own->brings = own->rows + (comes && takes_part ? self->settings.batch : 0);
    own->held = enough && !comes;
}

/* Takes over the fields. */
static void give(swarm *self, const char *order, json_t *fields) {
    self->trainer.order = fields ? fields : json_object();
    json_object_update_new(self->trainer.order, json_build("{ss sb sI}", "order", order, "keeps_loan",
                                                           self->snapshot.state != NULL, "peers", peers_count(self)));
    if (json_object_get(self->trainer.order, "head"))
        history_mark(self, json_object_get(self->trainer.order, "head"));
    json_decref(self->trainer.question);
    self->trainer.question = NULL;
    self->trainer.order_time = self->now;
}

static void order_update(swarm *self, const commit *next) {
    const plan_member *own = plan_find(&next->plan, self->settings.id);
    json_t *total =
        json_build("{so s{}}", "sums", json_deep_copy(json_object_get(next->plan.written, "sums")), "peaks");
    int64_t rows = 0;
    EACH (each, &next->plan.members)
        rows += each->rows;
    json_object_update_new(json_object_get(total, "sums"),
                           json_build("{sI sI}", "rows", rows, "targets", next->plan.targets));
    double square_sum = accumulator_unpack(&self->accumulator, next->plan.format, next->result, self->settings.flat);
    const json_t *sums = json_object_get(total, "sums");
    if (next->plan.members.count == 1 && json_get_figure(sums, "batches") == 1) /* as ordinary training rounds it */
        square_sum = json_get_figure(sums, "square_sum");
    give(self, "apply",
         json_build("{so so sI sI}", "verdict",
                    verdict_decide_json(total, square_sum, json_get_figure(self->trainer.question, "clip")), "head",
                    head_write(next->head), "members", (int64_t)next->plan.members.count, "own_rows",
                    own ? own->rows : 0));
    json_decref(total);
}

/* Brings the trainers up to the chain's head. Returns whether they are busy with that, or must wait for it. */
static bool bring_to_head(swarm *self) {
    if (self->behind.adopted) {
        give(self, "adopt", json_deep_copy(self->behind.adopted));
        json_decref(self->behind.adopted);
        self->behind.adopted = NULL;
        self->trainer.doing = TRAINER_ADOPTING;
        return true;
    }
    const commit *next = chain_after(&self->chain, self->trainer.at.hash);
    const bool ends = !next && self->chain.head.step == self->settings.steps;
    const int64_t agreed = next ? next->plan.weights : ends ? leading_agreed_weights(self) : 0;
    const bool differs = agreed && agreed != self->trainer.weights;
    if (self->own.phase == PEER_DOWNLOADING || ((differs || self->behind.has_drifted) && catch_up_on_drift(self)))
        return true;
    if (next && self->trainer.local_steps && !self->share.handed_over)
        report_left_out(self, self->trainer.local_steps * self->settings.batch,
                        "they are stale, since the round did not wait for them");
    self->share.handed_over &= !next;
    if (next)
        order_update(self, next);
    return next;
}

/* A finished peer stays while others may still need its commits or its state. */
static bool may_end(swarm *self) {
    self->trainer.end_time = self->trainer.end_time > 0 ? self->trainer.end_time : self->now;
    if (self->now > fmax(self->trainer.end_time, self->served_time) + patience_seconds(self))
        return true;
    EACH_LINKED (each, self)
        if (!is_at_head(self, &each->status) || each->status.weights != self->trainer.weights)
            return false;
    return true;
}

static bool may_compute(const swarm *self) {
    EACH_LINKED (each, self)
        if (each->status.phase == PEER_GATHERING && is_at_head(self, &each->status))
            return false;
    if (self->own.phase != PEER_CURRENT || !self->own.data_rank || self->own.held)
        return false;
    return !self->share.tried || (!is_diloco(self) && !has_enough(self));
}

static void order_work(swarm *self) {
    const int64_t step = self->chain.head.step, done = self->trainer.local_steps;
    const bool is_pressed = self->share.deadline > 0 && self->now + 2 * self->trainer.pace > self->share.deadline;
    if (done > 0 && (step + done >= round_next_step(self, step) || is_pressed)) {
        give(self, "hand_over", NULL);
        self->trainer.doing = TRAINER_HANDING_OVER;
        self->share.handed_over = true;
        return;
    }
    give(self, "compute", json_build("{sI sI}", "seat", self->own.data_rank - 1, "first_row", self->own.rows));
    self->trainer.doing = TRAINER_COMPUTING;
    self->share.open_time = self->share.open_time > 0 ? self->share.open_time : self->now;
}

static bool is_known_to_drift(const swarm *self) {
    const bool is_last = self->chain.head.step == self->settings.steps && trainers_are_at_head(self);
    return self->behind.has_drifted || (is_last && leading_agreed_weights(self) != self->trainer.weights);
}

static void order_end(swarm *self) {
    catch_up_warn_if_apart(self);
    give(self, "end", NULL);
}

void orders_decide(swarm *self) {
    if (!self->trainer.question)
        return;
    if (json_get_flag(self->trainer.question, "votes")) {
        give(self, "none", json_build("{sb}", "drifted", is_known_to_drift(self)));
    } else if (!bring_to_head(self)) {
        if (self->snapshot.is_wanted)
            give(self, "lend", NULL);
        else if (self->chain.head.step == self->settings.steps && self->own.phase == PEER_CURRENT && may_end(self))
            order_end(self);
        else if (self->chain.head.step < self->settings.steps && may_compute(self))
            order_work(self);
    }
    if (self->trainer.question && self->now > self->trainer.order_time + LONGEST_ANSWER_SECONDS)
        give(self, "none", NULL);
}
