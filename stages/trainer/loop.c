/* The training loop: evaluation, saving and ending, between the steps. Every replica runs it alike. */
#include <math.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "records.h"
#include "trainer.h"
#include "wire/events.h"

/* NULL if it was abandoned. */
static json_t *evaluate(trainer *t, data_split split) {
    int64_t batches = t->held_out_batches[split], step = t->state.run.step;
    json_t *of_tasks = json_object();
    feed_start_held_out(&t->feed, split, batches);
    for (int64_t number = 0; number < batches; number++) {
        stage_progress(t->stage, step, "evaluating batch %" PRId64 " of %" PRId64, number + 1, batches);
        fed_batch batch = feed_take(&t->feed, split, number);
        layout_meet(&t->layout);
        engine_run(t->engine, &batch.tokens, &(engine_job){t->micro_rows, .loss_scale = 1});
        layout_await(&t->layout);
        engine_collect(t->engine, &batch.tokens);
        tasks_add_sums(&t->tasks, t->engine, &batch.tokens, of_tasks);
        feed_release(&t->feed, &batch);
    }
    engine_tally tally = engine_take_tally(t->engine);
    json_t *summary = summary_from_tally(&tally);
    json_object_update_new(json_object_get(summary, "sums"), of_tasks);
    layout_count_once(&t->layout, json_object_get(summary, "sums"));
    remote_vote(&t->remote, json_object_get(summary, "sums"));
    remote_drop_figures(&t->remote);
    json_t *total = reducer_total(&t->reducer, step, split_names[split], summary);
    json_t *fields = remote_read_votes(&t->remote, json_object_get(total, "sums"))
                         ? NULL
                         : record_of_evaluation(step, split, total, t->config.classes != NULL,
                                                tasks_losses(&t->tasks, json_object_get(total, "sums")));
    json_decref(total);
    t->feed.waited_seconds = t->reducer.waited_seconds = 0; /* not a step's */
    layout_take_waited_seconds(&t->layout);
    return fields;
}

bool trainer_evaluate_only(trainer *self, error *err) {
    if (self->layout.shape.tensor.size > 1) /* no step is asked for, but the loader learns whose rows these are */
        feed_start_training(&self->feed, 0, NULL, 0);
    json_t *report = evaluate(self, SPLIT_VALID);
    if (!remote_check_outcome(&self->remote, err))
        return false;
    json_object_del(report, "step");
    json_object_del(report, "split");
    stage_tell(self->stage, message_new("end", 0, json_build("{ss so}", "outcome", "finished", "report", report)));
    return true;
}

/* Returns whether the loss is the best of any trained step so far. */
static bool validate(trainer *t, bool trained) {
    run_state *run = &t->state.run;
    if (!t->held_out_batches[SPLIT_VALID] || run->valid_step == run->step)
        return false;
    json_t *fields = evaluate(t, SPLIT_VALID);
    if (!fields)
        return false;
    run->valid_step = run->step;
    run->valid_loss = json_get_figure(fields, "loss");
    trainer_record(t, "eval", fields);
    t->evaluated_time = clock_seconds();
    bool best = trained && isfinite(run->valid_loss) && !(run->valid_loss >= run->best_loss);
    if (best)
        run->best_loss = run->valid_loss;
    return best;
}

/* The last attempt may not fail: the checkpointer then ends the run with its cause. */
static void save_last(trainer *t, bool finished, const char *weights_hash) {
    enum { ATTEMPTS = 3 };
    snapshot_request request = {finished ? "final" : "stop", finished && t->save_every.unit == EVERY_NEVER,
                                .last = true};
    if (!t->saves_at_end)
        snapshots_await_saved(t->snapshots);
    for (int attempt = 1; t->saves_at_end && (attempt == 1 || snapshots_failure(t->snapshots)); attempt++) {
        request.must_succeed = attempt == ATTEMPTS;
        if (request.must_succeed) /* a moment for a passing fault */
            usleep(500000);
        snapshots_await_copy(t->snapshots);
        snapshots_begin(t->snapshots, request, weights_hash);
        snapshots_await_saved(t->snapshots);
    }
}

static void save_and_end(trainer *t, bool finished) {
    int64_t step = t->state.run.step;
    const uint64_t term = layout_holds_state(&t->layout) ? parameters_hash(&t->engine->model->parameters) : 0;
    const figure hash = hash_hex(layout_sum_bits(&t->layout, term));
    if (t->snapshots)
        save_last(t, finished, hash.text);
    /* Should the checkpointer die now, a rank that has not had its answer needs the others to be there. */
    if (snapshots_are_sharded(&t->config))
        json_decref(reducer_total(&t->reducer, t->state.run.step, "end", json_build("{s{}}", "sums")));
    if (t->layout.speaks)
        event_send_once(t->stage, finished ? "done" : "stopped",
                        json_build("{sI ss}", "step", step, "weights_hash", hash.text), EVENT_LAST);
    reducer_leave(&t->reducer);
    error err;
    if (!events_confirm(t->stage, &err))
        stage_fail(t->stage, &err);
    stage_tell(t->stage, message_new("end", step, json_build("{ss}", "outcome", finished ? "finished" : "stopped")));
}

static void report_speed(trainer *t) {
    json_t *record = speed_record(&t->speed, t->state.run.step);
    if (record)
        trainer_record(t, "speed", record);
    else if (t->speed.steps_seen && t->layout.speaks)
        event_warn(t->stage, "no speed is reported: the %" PRId64 " steps since the run resumed were all warm-up",
                   t->speed.steps_seen);
}

static void take_last_measures(trainer *t) {
    run_state *run = &t->state.run;
    if (run->failed_in_a_row && t->layout.speaks)
        event_warn(t->stage, "the last %" PRId64 " steps were not finite and were skipped; the run may have diverged",
                   run->failed_in_a_row);
    validate(t, true);
    json_t *test = t->held_out_batches[SPLIT_TEST] && run->test_step != run->step ? evaluate(t, SPLIT_TEST) : NULL;
    if (test) {
        trainer_record(t, "eval", test);
        run->test_step = run->step;
    }
    if (!t->remote.abandoned)
        report_speed(t);
}

static void announce(trainer *t) {
    const device_settings *on = &t->engine->device->settings;
    const parameter_store *store = &t->engine->model->parameters;
    const layout_shape *shape = &t->layout.shape;
    json_t *fields =
        json_build("{sI sI sI sI si si ss ss so}", "step", t->state.run.step, "steps", t->steps, "parameters",
                   parameters_count(store, true), "trainable", parameters_count(store, false), "replicas",
                   layout_replica_in_run(&t->layout).size, "threads", on->threads, "kernels", on->table, "precision",
                   dtype_name(on->precision), "device", json_text(placement_describe(&t->placement).text));
    json_object_update_new(fields, layout_describe(shape));
    if (t->stage->hosts > 1)
        json_object_set_new(fields, "hosts", json_integer(t->stage->hosts));
    trainer_record(t, "start", fields);
}

/* Any replica's failure ends the run at once, so all wait until the last good checkpoint is on disk. */
static void prepare_to_fail(trainer *t) {
    if (t->snapshots)
        snapshots_await_saved(t->snapshots);
    events_flush(t->stage, -1);
    json_decref(reducer_total(&t->reducer, t->state.run.step, "end", json_build("{s{}}", "sums")));
}

/* Nothing changes before a verdict, so the steps that are done can be saved. */
static bool lost_its_servers(trainer *t, error *err) {
    if (t->snapshots && t->state.run.step > 0)
        save_last(t, false, NULL);
    prepare_to_fail(t);
    return remote_check_outcome(&t->remote, err);
}

static bool diverged(trainer *t, error *err) {
    prepare_to_fail(t);
    return fail(err, ERR_SYSTEM,
                "the loss or the gradient was not finite for %d steps in a row, up to step %" PRId64
                "; the run has diverged, so try a lower trainer.lr in another run.dir, with run.from for an "
                "early checkpoint%s",
                MOST_FAILED_IN_A_ROW, t->state.run.step,
                t->state.run.scaling.scale > 0 ? "; or the model may pass fp16's range, which bf16 would hold" : "");
}

static void save(trainer *t, const char *reason) {
    if (!t->snapshots)
        return;
    /* Whoever asked for the last one is waiting to hear how it went. */
    t->checkpointer_wait +=
        json_array_size(t->steering.saving) ? snapshots_await_saved(t->snapshots) : snapshots_await_copy(t->snapshots);
    steering_follow_save(&t->steering);
    snapshots_begin(t->snapshots, (snapshot_request){.reason = reason}, NULL);
    steering_begin_save(&t->steering);
}

/* All but stopping and pausing. */
static void carry_out(trainer *t, step_orders given) {
    const run_state *run = &t->state.run;
    const bool best = given.evaluate && validate(t, true);
    steering_evaluated(&t->steering, t->held_out_batches[SPLIT_VALID] > 0);
    if (given.stop)
        return;
    /* While updates fail the weights stand still, and saving them would only push older checkpoints out. */
    given.save &= run->failed_in_a_row == 0 || given.save_was_asked;
    if (given.save || (best && t->save_every.unit != EVERY_NEVER))
        save(t, given.save ? "scheduled" : "best");
    if (given.save)
        t->saved_time = clock_seconds();
}

static step_orders vote_without_a_step(trainer *t) {
    json_t *sums = json_object();
    steering_vote(&t->steering, (step_orders){0}, sums);
    json_t *total = reducer_total(&t->reducer, t->state.run.step, "pause", json_build("{so}", "sums", sums));
    const step_orders given = steering_read_votes(json_object_get(total, "sums"));
    json_decref(total);
    t->reducer.waited_seconds = 0; /* not a step's */
    return given;
}

/* Returns whether the run is to stop. The other replicas wait for rank 0's next vote. */
static bool pause_here(trainer *t) {
    const int64_t step = t->state.run.step;
    step_orders given = {.pause = true};
    trainer_record(t, "pause", json_build("{sI}", "step", step));
    while (given.pause && !given.stop) {
        if (t->snapshots)
            snapshots_await_saved(t->snapshots);
        steering_await_order(&t->steering);
        given = vote_without_a_step(t);
        carry_out(t, given);
    }
    if (!given.stop)
        trainer_record(t, "continue", json_build("{sI}", "step", step));
    return given.stop;
}

bool trainer_train(trainer *t, error *err) {
    t->saved_time = t->evaluated_time = t->inspected_time = clock_seconds();
    const run_state *run = &t->state.run;
    t->steering = steering_new(t->stage, run, t->snapshots);
    announce(t);
    if (t->member.settings)
        member_start(t);
    feed_start_training(&t->feed, run->step, run->cursor, t->member.settings ? INT64_MAX / 2 : t->steps);
    reducer_join(&t->reducer);
    if (run->valid_step < 0)
        validate(t, false);
    /* A run that was paused when it rolled back is paused still. */
    bool stops = run->step < t->steps && vote_without_a_step(t).pause && pause_here(t);
    while (!stops && (run->step < t->steps || member_has_drifted(t))) {
        const step_orders given = t->member.settings ? member_work(t) : trainer_step(t);
        if (run->failed_in_a_row >= MOST_FAILED_IN_A_ROW)
            return diverged(t, err);
        if (run->step == t->steps && !member_has_drifted(t))
            break;
        carry_out(t, given);
        stops = given.stop || (given.pause && pause_here(t));
    }
    if (!stops)
        take_last_measures(t);
    if (t->remote.timed_out)
        return lost_its_servers(t, err);
    save_and_end(t, !stops && !t->remote.abandoned);
    return true;
}
