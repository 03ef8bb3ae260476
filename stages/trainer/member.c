#include "base/clock.h"
#include "collective/verdict.h"
#include "trainer.h"
#include "wire/events.h"

static int64_t local_steps(const trainer *t) {
    return t->state.run.step - t->member.step;
}

static void add_news(swarm_member *self, json_t *fields) {
    json_object_update_new(self->news, fields);
}

void member_start(trainer *t) {
    swarm_member *self = &t->member;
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
}

/* A peer may be taken back over steps that it has recorded. */
static void send_step_record(trainer *t, json_t *record) {
    swarm_member *self = &t->member;
    const int64_t step = json_get_integer(record, "step", 0);
    if (step > self->recorded_step)
        trainer_record(t, "step", record);
    else
        json_decref(record);
    self->recorded_step = MAX(self->recorded_step, step);
}

static void send_held_record(trainer *t) {
    if (t->member.held_record)
        send_step_record(t, t->member.held_record);
    t->member.held_record = NULL;
}

static void mark_record(const swarm_member *self, json_t *record, int64_t peers) {
    json_object_update_new(record, json_build("{sI ss}", "peers", peers, "weights_hash", self->weights_hash.text));
}

void member_note_step(trainer *t, json_t *record, const json_t *verdict, const fed_batch *batch) {
    swarm_member *self = &t->member;
    if (json_get_flag(verdict, "apply"))
        summary_merge(self->own, verdict);
    self->epoch_end = batch->ends_epoch ? *batch : self->epoch_end;
    mark_record(self, record, self->peers);
    self->held_record = record;
}

static void add_own_times(engine_tally *total, const engine_tally *more) {
    for (phase which = 0; which < PHASE_COUNT; which++) {
        total->seconds[which] += more->seconds[which];
        total->peak_bytes[which] = MAX(total->peak_bytes[which], more->peak_bytes[which]);
    }
}

/* The averager has the gradient by the verdict, and adds it to its own at the next question. */
static void contribute(trainer *t) {
    swarm_member *self = &t->member;
    const fed_batch batch = feed_take(&t->feed, SPLIT_TRAIN, t->feed.done + 1);
    step_facts facts = step_begin(t, t->state.run.step + 1, batch.epoch);
    t->reducer.is_lone = self->peers == 1 && t->stage->processes == 1;
    json_t *verdict = step_reach_verdict(t, &batch, &facts), *sums = json_object_get(verdict, "sums");
    const char *left_out = step_judge(t, verdict, &batch, facts.step);
    left_out = json_get_figure(sums, "targets") > 0 ? left_out : NULL;
    engine_update(t->engine, &t->settings.optimizer, NULL);
    const engine_tally clearing = engine_take_tally(t->engine);
    add_own_times(&self->facts.own, &facts.own);
    add_own_times(&self->facts.own, &clearing);
    self->facts.epoch = batch.epoch;
    self->epoch_end = batch.ends_epoch ? batch : self->epoch_end;
    if (!left_out) {
        json_object_del(json_object_get(self->own, "sums"), "host_bytes"); /* the last one's counts */
        summary_merge(self->own, verdict);
    }
    json_object_update_new(sums,
                           json_build("{si sO?}", "batches", 1, "square_sum", json_object_get(verdict, "square_sum")));
    add_news(self, json_build("{s{sO sb ss*}}", "contribution", "sums", sums, "ends_epoch", batch.ends_epoch,
                              "left_out", left_out));
    feed_release(&t->feed, &batch);
    json_decref(verdict);
}

static void compute(trainer *t, const json_t *order) {
    swarm_member *self = &t->member;
    const int64_t seat = json_get_integer(order, "seat", 0);
    json_object_set_new(t->state.run.swarm, "seat", json_integer(seat));
    feed_take_seat(&t->feed, seat);
    self->first_row = json_get_integer(order, "first_row", 0);
    if (!self->facts.epoch) { /* the wait to join is no step's */
        self->seconds = self->facts.averager_wait = t->reducer.waited_seconds = 0;
        self->facts.epoch = 1;
    }
    send_held_record(t);
    if (self->is_diloco) {
        t->reducer.waited_seconds = 0; /* the round's record has that */
        trainer_step(t);
    } else {
        contribute(t);
    }
}

static void hand_over(trainer *t, const json_t *order) {
    (void)order;
    swarm_member *self = &t->member;
    json_t *sums = json_object_get(self->own, "sums");
    if (t->stage->rank == 0)
        add_news(self, json_build("{s{so} sI}", "contribution", "sums", sums ? json_copy(sums) : json_object(),
                                  "change_at", member_hand_over(self, t->stage, &t->state)));
}

static void lend(trainer *t, const json_t *order) {
    (void)order;
    const run_state *run = &t->state.run;
    if (t->stage->rank == 0)
        add_news(&t->member, json_build("{s{sI sI} sI}", "lent", "updates", run->updates, "skipped", run->skipped,
                                        "lent_at", member_lend(&t->member, t->stage, &t->state)));
}

/* The weights are now those of the order's head. */
static void arrive(trainer *t, const json_t *order) {
    swarm_member *self = &t->member;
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

static double await_snapshot(trainer *t) {
    return t->snapshots ? snapshots_await_copy(t->snapshots) : 0;
}

static void adopt(trainer *t, const json_t *order) {
    run_state *run = &t->state.run;
    const float *tensors = segment_view(&stage_port(t->stage, "gradients")->peers[0].memory,
                                        json_get_integer(order, "state_at", -1), member_state_bytes(&t->state));
    if (!tensors)
        message_reject(order, "the state lies outside its segment");
    send_held_record(t);
    await_snapshot(t);
    member_adopt(&t->state, tensors);
    engine_spread_weights(t->engine);
    run->updates = MAX(json_get_integer(json_object_get(order, "state"), "updates", 0), 0);
    run->skipped = MAX(json_get_integer(json_object_get(order, "state"), "skipped", 0), 0);
    arrive(t, order);
    run->valid_step = MIN(run->valid_step, run->step - 1); /* that was of other weights */
    json_object_clear(run->task_losses);
    json_object_del(run->swarm, "drifted");
    open_next_round(&t->member);
}

/* What the swarm did stands beside what this peer's hardware did. */
static json_t *record_swarm_step(trainer *t, const json_t *verdict, step_facts *facts) {
    swarm_member *self = &t->member;
    json_t *figures = json_deep_copy(verdict), *sums = json_object_get(figures, "sums");
    json_object_update_missing(sums, json_object_get(self->own, "sums"));
    json_object_update_missing_new(sums, json_build("{si sI}", "flops", 0, "host_bytes", memory_resident_bytes()));
    json_object_update(json_object_get(figures, "peaks"), json_object_get(self->own, "peaks"));
    add_own_times(&facts->own, &self->facts.own);
    t->reducer.waited_seconds += self->facts.averager_wait;
    json_t *record = step_record(t, facts, figures, self->turn_time - self->seconds);
    json_decref(figures);
    return record;
}

static json_t *record_round(trainer *t, const json_t *verdict) {
    swarm_member *self = &t->member;
    const json_t *sums = json_object_get(verdict, "sums");
    const double targets = json_get_figure(sums, "targets");
    if (json_get_integer(self->held_record, "step", 0) == self->step)
        mark_record(self, self->held_record, self->peers);
    send_held_record(t);
    const double waited = t->reducer.waited_seconds + self->facts.averager_wait;
    return json_build("{sI so sO sO so sf}", "step", self->step, "loss",
                      json_figure(json_get_figure(sums, "loss") / targets), "rows", json_object_get(sums, "rows"),
                      "targets", json_object_get(sums, "targets"), "change_norm",
                      json_figure(json_get_figure(verdict, "grad_norm")), "waited_seconds", waited);
}

static void apply(trainer *t, const json_t *order) {
    swarm_member *self = &t->member;
    run_state *run = &t->state.run;
    json_t *verdict;
    int64_t step;
    message_take(order, "{so s{sI}}", "verdict", &verdict, "head", "step", &step);
    step_facts facts = step_begin(t, step, MAX(self->facts.epoch, 1));
    facts.checkpointer_wait = await_snapshot(t);
    reducer_take_sum(&t->reducer);
    const bool applies = json_get_flag(verdict, "apply");
    if (self->is_diloco)
        member_revert_weights(self, &t->state);
    else if (step_inspects(t, step, &self->epoch_end))
        step_inspect(t, json_get_figure(json_object_get(verdict, "sums"), "targets"), reducer_sum(&t->reducer), step);
    run->updates += applies && !self->is_diloco;
    const optimizer_step update = {facts.lr, json_get_figure(verdict, "scale"), run->updates, reducer_sum(&t->reducer),
                                   .is_outer = self->is_diloco};
    engine_update(t->engine, &t->settings.optimizer, applies ? &update : NULL);
    facts.own = engine_take_tally(t->engine);
    if (!applies)
        trainer_record(t, "skip",
                       json_build("{sI ss sI}", "step", step, "reason",
                                  "the swarm's sum has no target, or is not finite", "total", ++run->skipped));
    arrive(t, order);
    json_t *record = self->is_diloco ? record_round(t, verdict) : record_swarm_step(t, verdict, &facts);
    mark_record(self, record, json_get_integer(order, "members", 1));
    json_object_update_new(record, json_build("{sI sI}", "own_rows", json_get_integer(order, "own_rows", 0),
                                              "sent_bytes", json_get_integer(order, "sent_bytes", 0)));
    if (self->is_diloco)
        trainer_record(t, "round", record);
    else
        send_step_record(t, record);
    open_next_round(self);
    self->turn_time = clock_seconds();
}

/* Only the weights that all peers share are saved or evaluated, and after the last step the run does both anyway. */
static json_t *ask(trainer *t) {
    swarm_member *self = &t->member;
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
    return reducer_order(&t->reducer, self->step, question);
}

/* Returns whether the run is over. */
static bool obey(trainer *t, const json_t *order) {
    static const struct {
        const char *name;
        void (*carry_out)(trainer *, const json_t *);
    } orders[] = {{"compute", compute}, {"apply", apply}, {"hand_over", hand_over}, {"lend", lend}, {"adopt", adopt}};
    t->member.peers = json_get_integer(order, "peers", 1);
    if (!json_get_flag(order, "keeps_loan"))
        member_end_loan(&t->member, &t->state);
    for (size_t i = 0; i < COUNT(orders); i++)
        if (text_equal(json_get_text(order, "order"), orders[i].name))
            orders[i].carry_out(t, order);
    return text_equal(json_get_text(order, "order"), "end");
}

bool member_has_drifted(const trainer *t) {
    return t->member.settings && json_get_flag(t->state.run.swarm, "drifted");
}

/* Only the order `end` says that the last weights were compared with the others'. */
static void judge_last_weights(trainer *t, const json_t *order, bool stops) {
    const bool was_drifted = member_has_drifted(t), ends = text_equal(json_get_text(order, "order"), "end");
    const char *doubt = NULL;
    if (ends) {
        json_object_del(t->state.run.swarm, "drifted");
        doubt = was_drifted ? "were not the swarm's, and it has found no others to take; it keeps its own" : NULL;
    } else if (stops && (was_drifted || json_get_flag(order, "drifted"))) {
        json_object_set_new(t->state.run.swarm, "drifted", json_true());
        doubt = "are not the swarm's, so it has not finished; start it again to take those";
    } else if (stops && t->member.peers > 1) {
        doubt = "are unconfirmed, since it was stopped before all had compared them";
    }
    if (doubt && t->layout.speaks)
        event_warn(t->stage, "this peer's last weights %s", doubt);
}

step_orders member_work(trainer *t) {
    swarm_member *self = &t->member;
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
        self->facts.averager_wait += t->reducer.waited_seconds;
        t->reducer.waited_seconds = 0;
    }
    self->due = given.save || given.evaluate ? (step_orders){0} : self->due;
    send_held_record(t);
    if (local_steps(t) > 0) {
        await_snapshot(t);
        member_revert_weights(self, &t->state);
        open_next_round(self);
    }
    return given;
}
