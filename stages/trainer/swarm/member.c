/* Asking the averager for orders, and carrying them out. */
#include "member.h"

#include "base/clock.h"
#include "parallel/verdict.h"
#include "stages/trainer/loop/step.h"
#include "stages/trainer/records/reporting.h"
#include "wire/events.h"

static int64_t local_steps(const trainer *t) {
    return t->state.run.step - t->member->step;
}

static void add_news(swarm_member *self, json_t *fields) {
    json_object_update_new(self->news, fields);
}

static void start(trainer *t) {
    swarm_member *self = t->member;
    run_state *run = &t->state.run;
    run->swarm = run->swarm ? run->swarm : json_object();
    t->feed.seat = json_get_integer(run->swarm, "seat", 0);
    self->own = json_object();
    self->recorded_step = run->step;
    member_note_weights(self, &t->state);
    json_t *described = member_describe_layout(&t->state);
    json_object_update_new(
        described, json_build("{sO so}", "batch", json_object_get(t->feed.data, "batch"), "terms", member_terms(t)));
    self->news = json_build("{so}", "layout", described);
    t->reducer.leaves_sum = !self->is_diloco;
    feed_start_training(&t->feed, run->step, run->cursor, MOST_STEPS); /* a step takes any number of batches */
}

static void take_inner_step(trainer *t, open_step *step) {
    step_reach_verdict(t, step);
    member_hold_record(t, step_commit(t, step));
    stage_progress(t->stage, step->facts.step, "training");
    if (json_get_flag(step->verdict, "apply"))
        summary_merge(t->member->own, step->verdict);
}

/* The averager has the gradient by the verdict, and adds it to its own at the next question. */
static void contribute(trainer *t, open_step *step) {
    swarm_member *self = t->member;
    t->reducer.norms_its_own = self->peers == 1 && t->stage->processes == 1;
    step_reach_verdict(t, step);
    json_t *sums = json_object_get(step->verdict, "sums");
    const char *left_out = step_judge(t, step);
    left_out = json_get_figure(sums, "targets") > 0 ? left_out : NULL;
    engine_update(t->engine, &t->settings.optimizer, NULL);
    const engine_tally clearing = engine_take_tally(t->engine);
    engine_tally_add_costs(&self->facts.own, &step->facts.own);
    engine_tally_add_costs(&self->facts.own, &clearing);
    self->facts.epoch = step->batch.epoch;
    if (!left_out) {
        json_object_del(json_object_get(self->own, "sums"), "host_bytes"); /* the last one's counts */
        summary_merge(self->own, step->verdict);
    }
    json_object_update_new(
        sums, json_build("{si sO?}", "batches", 1, "square_sum", json_object_get(step->verdict, "square_sum")));
    add_news(self, json_build("{s{sO sb ss*}}", "contribution", "sums", sums, "ends_epoch", step->batch.ends_epoch,
                              "left_out", left_out));
    feed_release(&t->feed, &step->batch);
}

static void compute(trainer *t, const json_t *order) {
    swarm_member *self = t->member;
    const int64_t seat = json_get_integer(order, "seat", 0);
    json_object_set_new(t->state.run.swarm, "seat", json_integer(seat));
    feed_take_seat(&t->feed, seat);
    if (!self->facts.epoch) { /* the wait to join is no step's */
        self->seconds = self->facts.averager_wait = t->averager_client.waited_seconds = 0;
        self->facts.epoch = 1;
    }
    member_send_held_record(t);
    if (self->is_diloco)
        t->averager_client.waited_seconds = 0; /* the round's record has that */
    open_step step = step_open(t);
    step.batch.first_row += json_get_integer(order, "first_row", 0); /* among this peer's, which keys dropout */
    (self->is_diloco ? take_inner_step : contribute)(t, &step);
    self->epoch_end = step.batch.ends_epoch ? step.batch : self->epoch_end;
    json_decref(step.verdict);
}

static void hand_over(trainer *t, const json_t *order) {
    (void)order;
    swarm_member *self = t->member;
    json_t *sums = json_object_get(self->own, "sums");
    if (t->stage->rank == 0)
        add_news(self, json_build("{s{so} sI}", "contribution", "sums", sums ? json_copy(sums) : json_object(),
                                  "change_at", member_hand_over(self, t->stage, &t->state)));
}

static void lend(trainer *t, const json_t *order) {
    (void)order;
    const run_state *run = &t->state.run;
    if (t->stage->rank == 0)
        add_news(t->member, json_build("{s{sI sI} sI}", "lent", "updates", run->updates, "skipped", run->skipped,
                                       "lent_at", member_lend(t->member, t->stage, &t->state)));
}

/* The weights are now those of the order's head. */
static void arrive(trainer *t, const json_t *order) {
    swarm_member *self = t->member;
    run_state *run = &t->state.run;
    const int64_t before = self->step;
    message_take(order, "{s{sI}}", "head", "step", &run->step);
    json_object_set(run->swarm, "head", json_object_get(order, "head"));
    json_decref(run->cursor);
    run->cursor = json_incref(t->feed.cursor ? t->feed.cursor : json_null());
    member_note_weights(self, &t->state);
    const step_orders due = step_find_due(t, before, run->step, &self->epoch_end);
    self->due.save |= due.save;
    self->due.evaluate |= due.evaluate;
    stage_progress(t->stage, run->step, "training");
}

static void open_next_round(swarm_member *self) {
    json_object_clear(self->own);
    self->facts = (step_facts){.epoch = self->facts.epoch};
    self->seconds = 0;
    self->epoch_end.ends_epoch = false;
}

/* What gives way to the swarm's state may hold work that the swarm never had. */
static void save_replaced(trainer *t) {
    if (!t->snapshots || t->member->step == 0 || (!t->saves_at_end && t->saving.every.unit == EVERY_NEVER))
        return;
    snapshots_await_saved(t->snapshots);
    steering_follow_save(&t->steering);
    if (local_steps(t) > 0)
        member_revert_weights(t->member, &t->state);
    snapshots_begin(t->snapshots, (snapshot_request){.reason = "replaced"}, NULL);
}

static void adopt(trainer *t, const json_t *order) {
    run_state *run = &t->state.run;
    const float *tensors = segment_view(&averager_client_port(&t->averager_client)->peers[0].memory,
                                        json_get_integer(order, "state_at", -1), member_state_bytes(&t->state));
    if (!tensors)
        message_reject(order, "the state lies outside its segment");
    member_send_held_record(t);
    save_replaced(t);
    snapshots_await_copy(t->snapshots);
    member_adopt(&t->state, tensors);
    engine_spread_weights(t->engine);
    run->updates = MAX(json_get_integer(json_object_get(order, "state"), "updates", 0), 0);
    run->skipped = MAX(json_get_integer(json_object_get(order, "state"), "skipped", 0), 0);
    arrive(t, order);
    run->valid_step = MIN(run->valid_step, run->step - 1); /* that was of other weights */
    json_object_clear(run->task_losses);
    json_object_del(run->swarm, "drifted");
    open_next_round(t->member);
}

static void apply(trainer *t, const json_t *order) {
    swarm_member *self = t->member;
    json_t *verdict;
    int64_t step;
    message_take(order, "{so s{sI}}", "verdict", &verdict, "head", "step", &step);
    step_facts facts = step_first_facts(t, step, MAX(self->facts.epoch, 1));
    facts.checkpointer_wait = snapshots_await_copy(t->snapshots);
    const optimizer_step update = {facts.lr, json_get_figure(verdict, "scale"),
                                   .gradient = reducer_take_sum(&t->reducer), .is_outer = self->is_diloco};
    if (self->is_diloco)
        member_revert_weights(self, &t->state);
    else if (step_inspects(t, step, &self->epoch_end))
        report_tensors(t, step, update.gradient, json_get_figure(json_object_get(verdict, "sums"), "targets"));
    step_update(t, update, json_get_flag(verdict, "apply") ? NULL : "the swarm's sum has no target, or is not finite",
                &facts);
    arrive(t, order);
    member_record_update(t, order, &facts);
    open_next_round(self);
    self->turn_time = clock_seconds();
}

/* Only the weights that all peers share are saved or evaluated, and after the last step the run does both anyway. */
static json_t *ask(trainer *t) {
    swarm_member *self = t->member;
    json_t *question = self->news, *sums = json_object();
    self->news = json_object();
    steering_vote(&t->steering, self->due, sums);
    if (local_steps(t) > 0 || self->step == t->steps)
        json_object_update_new(sums, json_build("{si si si}", "save", 0, "save_was_asked", 0, "evaluate", 0));
    if (self->step == t->steps)
        json_object_set_new(sums, "pause", json_integer(0));
    json_object_update(question, t->state.run.swarm);
    json_object_update_new(question, json_build("{so ss sI sf}", "sums", sums, "weights_hash", self->weights_hash.text,
                                                "local_steps", local_steps(t), "clip",
                                                self->is_diloco ? 0 : t->settings.optimizer.clip));
    device_wait(t->engine->device, STREAM_MAIN); /* the answer may overwrite the last sum */
    return averager_client_ask_sums(&t->averager_client, "next", "order", self->step, question);
}

/* Returns whether the run is over. */
static bool obey(trainer *t, const json_t *order) {
    static const struct {
        const char *name;
        void (*carry_out)(trainer *, const json_t *);
    } orders[] = {{"compute", compute}, {"apply", apply}, {"hand_over", hand_over}, {"lend", lend}, {"adopt", adopt}};
    t->member->peers = json_get_integer(order, "peers", 1);
    if (!json_get_flag(order, "keeps_loan"))
        member_end_loan(t->member, &t->state);
    for (size_t i = 0; i < COUNT(orders); i++)
        if (text_equal(json_get_text(order, "order"), orders[i].name))
            orders[i].carry_out(t, order);
    return text_equal(json_get_text(order, "order"), "end");
}

/* It was stopped at the last step with other weights than the swarm's. */
static bool has_drifted(const trainer *t) {
    return json_get_flag(t->state.run.swarm, "drifted");
}

/* Only the order `end` says that the last weights were compared with the others'. */
static void judge_last_weights(trainer *t, const json_t *order, bool stops) {
    const bool was_drifted = has_drifted(t), ends = text_equal(json_get_text(order, "order"), "end");
    const char *doubt = NULL;
    if (ends) {
        json_object_del(t->state.run.swarm, "drifted");
        doubt = was_drifted ? "were not the swarm's, and it has found no others to take; it keeps its own" : NULL;
    } else if (stops && (was_drifted || json_get_flag(order, "drifted"))) {
        json_object_set_new(t->state.run.swarm, "drifted", json_true());
        doubt = "are not the swarm's, so it has not finished; start it again to take those";
    } else if (stops && t->member->peers > 1) {
        doubt = "are unconfirmed, since it was stopped before all had compared them";
    }
    if (doubt && t->layout.speaks)
        event_warn(t->stage, "this peer's last weights %s", doubt);
}

void member_return_to_shared_weights(trainer *t) {
    member_send_held_record(t);
    if (local_steps(t) > 0) {
        snapshots_await_copy(t->snapshots);
        member_revert_weights(t->member, &t->state);
        open_next_round(t->member);
    }
}

static step_orders work(trainer *t) {
    swarm_member *self = t->member;
    step_orders given = {0};
    for (bool ends = false; !ends && !given.save && !given.evaluate && !given.stop && !given.pause;) {
        self->turn_time = clock_seconds();
        json_t *order = ask(t);
        given = steering_read_votes(json_object_get(order, "sums"));
        ends = obey(t, order) || t->state.run.failed_in_a_row >= MOST_FAILED_IN_A_ROW;
        if (self->step == t->steps)
            judge_last_weights(t, order, given.stop);
        json_decref(order);
        self->seconds += clock_seconds() - self->turn_time;
        self->facts.averager_wait += t->averager_client.waited_seconds;
        t->averager_client.waited_seconds = 0;
    }
    self->due = given.save || given.evaluate ? (step_orders){0} : self->due;
    member_return_to_shared_weights(t);
    return given;
}

static bool is_finished(const trainer *t) {
    return t->state.run.step >= t->steps && !has_drifted(t);
}

const training_loop swarm_loop = {start, work, is_finished};
