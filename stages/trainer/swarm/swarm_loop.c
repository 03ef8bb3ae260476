/* A swarm's training loop: it asks the averager for an order, carries it out, and asks again. */
#include "swarm_client.h"

#include "base/clock.h"
#include "stages/trainer/loop/step.h"
#include "stages/trainer/records/reporting.h"
#include "wire/events.h"

static int64_t local_steps(const trainer *t) {
    return t->state.run.step - t->swarm->shared.step;
}

static void start(trainer *t) {
    swarm_client *self = t->swarm;
    run_state *run = &t->state.run;
    run->swarm = run->swarm ? run->swarm : json_object();
    t->feed.data_rank = json_get_integer(run->swarm, "seat", 0);
    self->own = tasks_new_summary(&t->tasks);
    self->recorded_step = run->step;
    self->shared.keeps_copy = self->is_diloco;
    shared_state_note_weights(&self->shared, &t->state);
    json_t *described = shared_state_describe_layout(&t->state);
    json_object_update_new(described, json_build("{sO so}", "batch", json_object_get(t->feed.schema.data, "batch"),
                                                 "terms", swarm_client_terms(t)));
    self->results.layout = described;
    t->reducer.leaves_sum = !self->is_diloco;
    feed_start_training(&t->feed, run->step, run->cursor, MOST_STEPS); /* a step takes any number of batches */
}

static void take_inner_step(trainer *t, open_step *step) {
    step_reach_verdict(t, step);
    swarm_client_hold_record(t, step_commit(t, step));
    stage_progress(t->stage, step->facts.step, "training");
    if (step->verdict.apply)
        summary_merge(&t->swarm->own, &step->verdict.total);
}

static step_summary copy_of(const step_summary *summary) {
    step_summary copy = summary_new(summary->task_count);
    summary_merge(&copy, summary);
    return copy;
}

/* The averager has this batch's gradient by the verdict, and accumulates it when the next question arrives. */
static void contribute(trainer *t, open_step *step) {
    swarm_client *self = t->swarm;
    t->reducer.norms_its_own = self->peer_count == 1 && t->stage->processes == 1;
    step_reach_verdict(t, step);
    const step_summary *total = &step->verdict.total;
    const char *left_out = step_judge(t, step);
    left_out = total->targets > 0 ? left_out : NULL;
    engine_update(t->engine, &t->settings.optimizer, NULL);
    const engine_tally clearing = engine_take_tally(t->engine);
    engine_tally_add_costs(&self->facts.own, &step->facts.own);
    engine_tally_add_costs(&self->facts.own, &clearing);
    self->facts.epoch = step->batch.epoch;
    if (!left_out) {
        summary_merge(&self->own, total);
        self->own.host_bytes = total->host_bytes; /* memory does not add up over batches */
    }
    self->results.contribution = (swarm_contribution){.kind = CONTRIBUTES_GRADIENT,
                                                      .sums = copy_of(total),
                                                      .square_sum = step->verdict.square_sum,
                                                      .ends_epoch = step->batch.ends_epoch,
                                                      .left_out = left_out};
    feed_release(&t->feed, &step->batch);
}

static void compute(trainer *t, const swarm_order *order) {
    swarm_client *self = t->swarm;
    const int64_t data_rank = order->data_rank;
    json_object_set_new(t->state.run.swarm, "seat", json_integer(data_rank));
    feed_set_data_rank(&t->feed, data_rank);
    if (!self->facts.epoch) { /* the first order: the wait to join is no part of a step */
        self->seconds = self->facts.averager_wait = t->averager_client.waited_seconds = 0;
        self->facts.epoch = 1;
    }
    swarm_client_send_held_record(t);
    if (self->is_diloco)
        t->averager_client.waited_seconds = 0; /* this wait goes into the `round` record */
    open_step step = step_open(t);
    step.batch.first_row += order->first_row; /* its place among this peer's rows keys dropout */
    (self->is_diloco ? take_inner_step : contribute)(t, &step);
    self->epoch_end = step.batch.ends_epoch ? step.batch : self->epoch_end;
    summary_free(&step.verdict.total);
}

static void hand_over(trainer *t, const swarm_order *order) {
    (void)order;
    swarm_client *self = t->swarm;
    if (t->stage->rank == 0)
        self->results.contribution =
            (swarm_contribution){.kind = CONTRIBUTES_CHANGE,
                                 .sums = copy_of(&self->own),
                                 .change_at = shared_state_hand_over(&self->shared, t->stage, &t->state)};
}

static void lend(trainer *t, const swarm_order *order) {
    (void)order;
    swarm_client *self = t->swarm;
    const run_state *run = &t->state.run;
    self->results.has_lent = t->stage->rank == 0;
    if (self->results.has_lent)
        self->results.lent =
            (lent_state){shared_state_lend(&self->shared, t->stage, &t->state), run->updates, run->skipped};
}

/* Call it once the weights are those of the order's head. */
static void move_to_head(trainer *t, const swarm_order *order) {
    swarm_client *self = t->swarm;
    run_state *run = &t->state.run;
    const int64_t before = self->shared.step;
    run->step = order->step;
    json_object_set(run->swarm, "head", order->head);
    json_decref(run->cursor);
    run->cursor = json_incref(t->feed.cursor ? t->feed.cursor : json_null());
    shared_state_note_weights(&self->shared, &t->state);
    const step_votes due = step_find_due(t, before, run->step, &self->epoch_end);
    self->due.save |= due.save;
    self->due.evaluate |= due.evaluate;
    stage_progress(t->stage, run->step, "training");
}

static void open_next_round(swarm_client *self) {
    const size_t task_count = self->own.task_count;
    summary_free(&self->own);
    self->own = summary_new(task_count);
    self->facts = (step_facts){.epoch = self->facts.epoch};
    self->seconds = 0;
    self->epoch_end.ends_epoch = false;
}

/* Saves the state that the swarm's is about to replace, since it may hold work that the swarm never had. */
static void save_replaced(trainer *t) {
    if (!t->snapshots || t->swarm->shared.step == 0 || (!t->saves_at_end && t->saving.every.unit == EVERY_NEVER))
        return;
    snapshots_await_saved(t->snapshots);
    steering_follow_save(&t->steering);
    if (local_steps(t) > 0)
        shared_state_revert_weights(&t->swarm->shared, &t->state);
    snapshots_begin(t->snapshots, (snapshot_request){.reason = "replaced"}, NULL);
}

static void adopt(trainer *t, const swarm_order *order) {
    run_state *run = &t->state.run;
    const float *tensors = segment_view(&averager_client_port(&t->averager_client)->peers[0].memory, order->state.at,
                                        shared_state_bytes(&t->state));
    if (!tensors)
        message_reject(order->message, "the state lies outside its segment");
    swarm_client_send_held_record(t);
    save_replaced(t);
    snapshots_await_copy(t->snapshots);
    shared_state_adopt(&t->state, tensors);
    engine_gather_weights(t->engine);
    run->updates = order->state.updates;
    run->skipped = order->state.skipped;
    move_to_head(t, order);
    run->valid_step = MIN(run->valid_step, run->step - 1); /* the last validation was of other weights */
    json_object_clear(run->task_losses);
    json_object_del(run->swarm, "drifted");
    open_next_round(t->swarm);
}

static void apply(trainer *t, const swarm_order *order) {
    swarm_client *self = t->swarm;
    const step_verdict *verdict = &order->verdict;
    const int64_t step = order->step;
    step_facts facts = step_first_facts(t, step, MAX(self->facts.epoch, 1));
    facts.checkpointer_wait = snapshots_await_copy(t->snapshots);
    const optimizer_step update = {facts.lr, verdict->scale, .gradient = reducer_take_sum(&t->reducer),
                                   .is_outer = self->is_diloco};
    if (self->is_diloco)
        shared_state_revert_weights(&self->shared, &t->state);
    else if (step_inspects(t, step, &self->epoch_end))
        report_tensors(t, step, update.gradient, verdict->total.targets);
    step_update(t, update, verdict->apply ? NULL : "the swarm's sum has no target, or is not finite", &facts);
    move_to_head(t, order);
    swarm_client_record_update(t, order, &facts);
    open_next_round(self);
    self->order_time = clock_seconds();
}

/* Only the weights that all peers share are saved or evaluated, and after the last step the run does both anyway. */
static step_votes vote(trainer *t) {
    step_votes votes = steering_vote(&t->steering, t->swarm->shared.step, t->swarm->due);
    const bool is_at_end = t->swarm->shared.step == t->steps;
    if (local_steps(t) > 0 || is_at_end)
        votes.save = votes.save_was_asked = votes.evaluate = votes.evaluation_was_due = false;
    if (is_at_end) { /* it is about to finish, once the peers have compared their weights */
        votes.finish = false;
        votes.stop = t->stage->stop_requested;
    }
    votes.pause &= !is_at_end;
    return votes;
}

static swarm_order ask(trainer *t) {
    swarm_client *self = t->swarm;
    const step_votes votes = vote(t);
    const swarm_question question = {.step = self->shared.step,
                                     .weights_hash = self->shared.weights_hash,
                                     .local_steps = local_steps(t),
                                     .saved = t->state.run.swarm,
                                     .clip = self->is_diloco ? 0 : t->settings.optimizer.clip,
                                     .votes = votes,
                                     .task_count = self->own.task_count};
    device_wait(t->engine->device, STREAM_MAIN); /* the answer may overwrite the last sum */
    return swarm_order_ask(&t->averager_client, &question, &self->results);
}

static void carry_out(trainer *t, const swarm_order *order) {
    static void (*const handlers[ORDER_KINDS])(trainer *, const swarm_order *) = {[ORDER_COMPUTE] = compute,
                                                                                  [ORDER_APPLY] = apply,
                                                                                  [ORDER_HAND_OVER] = hand_over,
                                                                                  [ORDER_LEND] = lend,
                                                                                  [ORDER_ADOPT] = adopt};
    t->swarm->peer_count = order->peers;
    if (!order->keeps_loan)
        shared_state_end_loan(&t->swarm->shared, &t->state);
    if (handlers[order->kind])
        handlers[order->kind](t, order);
}

/* Whether this peer was stopped at the last step, with weights that differ from the swarm's. */
static bool has_drifted(const trainer *t) {
    return json_get_flag(t->state.run.swarm, "drifted");
}

/* Only the order `end` says that the last weights were compared with the others'. */
static void judge_last_weights(trainer *t, const swarm_order *order, bool stops) {
    const bool was_drifted = has_drifted(t), ends = order->kind == ORDER_END;
    const char *doubt = NULL;
    if (ends) {
        json_object_del(t->state.run.swarm, "drifted");
        doubt = was_drifted ? "were not the swarm's, and it has found no others to take; it keeps its own" : NULL;
    } else if (stops && (was_drifted || order->drifted)) {
        json_object_set_new(t->state.run.swarm, "drifted", json_true());
        doubt = "are not the swarm's, so it has not finished; start it again to take those";
    } else if (stops && t->swarm->peer_count > 1) {
        doubt = "are unconfirmed, since it was stopped before all had compared them";
    }
    if (doubt && t->layout.is_lead)
        event_warn(t->stage, "this peer's last weights %s", doubt);
}

void swarm_client_return_to_shared_weights(trainer *t) {
    swarm_client_send_held_record(t);
    if (local_steps(t) > 0) {
        snapshots_await_copy(t->snapshots);
        shared_state_revert_weights(&t->swarm->shared, &t->state);
        open_next_round(t->swarm);
    }
}

static step_votes follow_orders(trainer *t) {
    swarm_client *self = t->swarm;
    step_votes voted = {0};
    for (bool ends = false; !ends && !voted.save && !voted.evaluate && !voted.stop && !voted.pause;) {
        self->order_time = clock_seconds();
        swarm_order order = ask(t);
        voted = order.votes;
        carry_out(t, &order);
        ends = order.kind == ORDER_END || t->state.run.failed_in_a_row >= MOST_FAILED_IN_A_ROW;
        if (self->shared.step == t->steps)
            judge_last_weights(t, &order, voted.stop);
        swarm_order_free(&order);
        self->seconds += clock_seconds() - self->order_time;
        self->facts.averager_wait += t->averager_client.waited_seconds;
        t->averager_client.waited_seconds = 0;
    }
    self->due = voted.save || voted.evaluate ? (step_votes){0} : self->due;
    swarm_client_return_to_shared_weights(t);
    return voted;
}

static bool is_finished(const trainer *t) {
    return t->state.run.step >= t->steps && !has_drifted(t);
}

const training_loop swarm_loop = {start, follow_orders, is_finished};
