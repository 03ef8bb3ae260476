/* The training loop. Every replica runs it in step: whatever depends on a clock or a signal is put to the vote, and
 * comes back with the verdict. */
#include <math.h>

#include "base/clock.h"
#include "base/hash.h"
#include "records.h"
#include "trainer.h"
#include "wire/events.h"

enum { MOST_FAILED_IN_A_ROW = 20 };

typedef struct {
    trainer *trainer;
    double saved_time, evaluated_time;
    double logger_wait; /* since the last step's record */
} loop;

typedef struct {
    bool save, evaluate, stop;
} orders;

static void record(loop *self, const char *event, json_t *fields) {
    if (self->trainer->stage->rank == 0)
        self->logger_wait += event_send(self->trainer->stage, event, fields);
    else
        json_decref(fields);
}

static json_t *evaluate(trainer *t, data_split split) {
    int64_t batches = t->held_out_batches[split], step = t->state.run.step;
    feed_start_held_out(&t->feed, split, batches);
    for (int64_t number = 0; number < batches; number++) {
        stage_progress(t->stage, step, "evaluating batch %" PRId64 " of %" PRId64, number + 1, batches);
        fed_batch batch = feed_take(&t->feed, split, number);
        engine_run(t->engine, &batch.tokens, t->micro_rows, NULL);
        feed_release(&t->feed, &batch);
    }
    engine_tally tally = engine_take_tally(t->engine);
    json_t *total = reducer_total(&t->reducer, step, split_names[split], summary_from_tally(&tally));
    json_t *fields = record_of_evaluation(step, split, total);
    json_decref(total);
    t->feed.waited_seconds = t->reducer.waited_seconds = 0; /* not a step's */
    return fields;
}

void trainer_evaluate_only(trainer *self) {
    json_t *report = evaluate(self, SPLIT_VALID);
    json_object_del(report, "step");
    json_object_del(report, "split");
    stage_tell(self->stage, message_new("end", 0, json_build("{ss so}", "outcome", "finished", "report", report)));
}

/* Returns whether the loss is the best of any trained step so far. */
static bool validate(loop *self, bool trained) {
    trainer *t = self->trainer;
    run_state *run = &t->state.run;
    if (!t->held_out_batches[SPLIT_VALID] || run->valid_step == run->step)
        return false;
    json_t *fields = evaluate(t, SPLIT_VALID);
    run->valid_step = run->step;
    run->valid_loss = json_get_figure(fields, "loss");
    record(self, "eval", fields);
    self->evaluated_time = clock_seconds();
    bool best = trained && isfinite(run->valid_loss) && !(run->valid_loss >= run->best_loss);
    if (best)
        run->best_loss = run->valid_loss;
    return best;
}

static bool is_due(interval every, int64_t step, const fed_batch *batch, double last_time) {
    switch (every.unit) {
    case EVERY_STEPS:
        return step % (int64_t)every.length == 0;
    case EVERY_EPOCHS:
        return batch->ends_epoch && batch->epoch % (int64_t)every.length == 0;
    case EVERY_SECONDS:
        return clock_seconds() - last_time >= every.length;
    default:
        return false;
    }
}

static void add_votes(loop *self, json_t *summary, int64_t step, const fed_batch *batch) {
    trainer *t = self->trainer;
    stage_attend(t->stage);
    bool leads = t->stage->rank == 0, save = false;
    if (leads) {
        bool may_slip = t->save_every.unit == EVERY_SECONDS && snapshots_in_flight(t->snapshots);
        save = t->stage->save_requested || (!may_slip && is_due(t->save_every, step, batch, self->saved_time));
        t->stage->save_requested = false;
    }
    json_object_update_new(json_object_get(summary, "sums"),
                           json_build("{si si si}", "save", save, "stop", t->stage->stop_requested, "evaluate",
                                      leads && is_due(t->settings.eval_every, step, batch, self->evaluated_time)));
}

/* The one place where the state changes. */
static void update(loop *self, const json_t *verdict, const fed_batch *batch, step_facts *facts) {
    trainer *t = self->trainer;
    run_state *run = &t->state.run;
    parameter_store *store = &t->engine->model->parameters;
    if (t->snapshots)
        facts->checkpointer_wait = snapshots_await_copy(t->snapshots);
    double start = clock_seconds();
    if (json_get_flag(verdict, "apply")) {
        const optimizer_step step = {facts->lr, json_get_figure(verdict, "scale"), ++run->updates,
                                     reducer_gradient(&t->reducer)};
        optimizer_update(&t->settings.optimizer, store, &step);
        run->failed_in_a_row = 0;
    } else {
        bool had_targets = json_get_figure(json_object_get(verdict, "sums"), "targets") > 0;
        parameters_clear(store, PLANE_GRADIENT);
        run->failed_in_a_row += had_targets;
        record(self, "skip",
               json_build("{sI ss}", "step", facts->step, "reason",
                          had_targets ? "the loss or the gradient is not finite" : "no row has a target"));
    }
    run->step = facts->step;
    json_decref(run->cursor);
    run->cursor = json_incref(batch->cursor);
    facts->optimizer_seconds = clock_seconds() - start;
    facts->optimizer_bytes = t->engine->device->used_bytes;
}

static double take(double *seconds) {
    double taken = *seconds;
    *seconds = 0;
    return taken;
}

static orders train_step(loop *self) {
    trainer *t = self->trainer;
    double start = clock_seconds();
    int64_t step = t->state.run.step + 1;
    fed_batch batch = feed_take(&t->feed, SPLIT_TRAIN, step);
    step_facts facts = {step, batch.epoch, .lr = schedule_rate(&t->settings.schedule, step, t->steps)};

    gradient_listener listener = reducer_begin(&t->reducer, step);
    engine_run(t->engine, &batch.tokens, t->micro_rows, &listener);
    engine_tally tally = engine_take_tally(t->engine);
    json_t *summary = summary_from_tally(&tally);
    add_votes(self, summary, step, &batch);
    json_t *verdict = reducer_verdict(&t->reducer, summary, t->settings.optimizer.clip);
    update(self, verdict, &batch, &facts);
    feed_release(&t->feed, &batch);

    facts.loader_wait = take(&t->feed.waited_seconds);
    facts.averager_wait = take(&t->reducer.waited_seconds);
    facts.logger_wait = take(&self->logger_wait);
    facts.seconds = clock_seconds() - start + facts.logger_wait;
    record(self, "step", record_of_step(&facts, &tally, verdict));
    stage_progress(t->stage, step, "training");
    orders given = {json_get_flag(verdict, "save"), json_get_flag(verdict, "evaluate"), json_get_flag(verdict, "stop")};
    json_decref(verdict);
    return given;
}

static void save_and_end(loop *self, bool finished) {
    trainer *t = self->trainer;
    int64_t step = t->state.run.step;
    if (t->snapshots) {
        figure hash = hash_hex(parameters_hash(&t->engine->model->parameters));
        snapshots_await_copy(t->snapshots);
        snapshots_begin(t->snapshots,
                        (snapshot_request){finished ? "final" : "stop", finished && t->save_every.unit == EVERY_NEVER,
                                           .last = true},
                        hash.text);
        snapshots_await_saved(t->snapshots);
        record(self, finished ? "done" : "stopped", json_build("{sI ss}", "step", step, "weights_hash", hash.text));
    }
    stage_tell(t->stage, message_new("end", step, json_build("{ss}", "outcome", finished ? "finished" : "stopped")));
}

static void finish(loop *self) {
    trainer *t = self->trainer;
    run_state *run = &t->state.run;
    if (run->failed_in_a_row && t->stage->rank == 0)
        event_warn(t->stage, "the last %" PRId64 " steps were not finite and were skipped; the run may have diverged",
                   run->failed_in_a_row);
    validate(self, true);
    if (t->held_out_batches[SPLIT_TEST] && run->test_step != run->step) {
        record(self, "eval", evaluate(t, SPLIT_TEST));
        run->test_step = run->step;
    }
    save_and_end(self, true);
}

static void announce(loop *self) {
    const trainer *t = self->trainer;
    const device *on = t->engine->device;
    record(self, "start",
           json_build("{sI sI sI si si ss}", "step", t->state.run.step, "steps", t->steps, "parameters",
                      parameters_count(&t->engine->model->parameters), "replicas", t->stage->processes, "threads",
                      on->threads, "kernels", on->table_name));
}

static bool diverged(trainer *t, error *err) {
    /* Any replica's failure ends the run at once, so all wait until the last good checkpoint is on disk. */
    if (t->snapshots)
        snapshots_await_saved(t->snapshots);
    events_flush(t->stage, -1);
    json_decref(reducer_total(&t->reducer, t->state.run.step, "end", json_build("{s{}}", "sums")));
    return fail(err, ERR_SYSTEM,
                "the loss or the gradient was not finite for %d steps in a row, up to step %" PRId64
                "; the run has diverged, so try a lower trainer.lr in another run.dir, with run.from for an "
                "early checkpoint",
                MOST_FAILED_IN_A_ROW, t->state.run.step);
}

bool trainer_train(trainer *t, error *err) {
    loop self = {t, clock_seconds(), .evaluated_time = clock_seconds()};
    const run_state *run = &t->state.run;
    announce(&self);
    feed_start_training(&t->feed, run->step, run->cursor, t->steps);
    if (run->valid_step < 0)
        validate(&self, false);
    while (run->step < t->steps) {
        orders given = train_step(&self);
        if (run->failed_in_a_row >= MOST_FAILED_IN_A_ROW)
            return diverged(t, err);
        if (run->step == t->steps)
            break;
        bool best = given.evaluate && validate(&self, true);
        if (given.stop) {
            save_and_end(&self, false);
            return true;
        }
        /* While updates fail the weights stand still, and saving them would only push older checkpoints out. */
        given.save &= run->failed_in_a_row == 0;
        if (t->snapshots && (given.save || (best && t->save_every.unit != EVERY_NEVER)))
            snapshots_begin(t->snapshots, (snapshot_request){.reason = given.save ? "scheduled" : "best"}, NULL);
        if (given.save)
            self.saved_time = clock_seconds();
    }
    finish(&self);
    return true;
}
