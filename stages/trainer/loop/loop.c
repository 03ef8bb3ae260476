#include "loop.h"

#include "ending.h"
#include "evaluation.h"
#include "rescue.h"
#include "stages/trainer/records/reporting.h"
#include "step.h"

void loop_save(trainer *t, const char *reason) {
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
    run_state *run = &t->state.run;
    run->owes_evaluation = given.evaluate; /* for a checkpoint that is taken in the middle of it */
    const bool best = given.evaluate && evaluation_validate(t, true);
    run->owes_evaluation = given.evaluate && t->remote.abandoned;
    steering_evaluated(&t->steering, t->held_out_batches[SPLIT_VALID] > 0);
    if (given.stop)
        return;
    /* While updates fail the weights stand still, and saving them would only push older checkpoints out. */
    given.save &= run->failed_in_a_row == 0 || given.save_was_asked;
    if (given.save || (best && t->saving.every.unit != EVERY_NEVER))
        loop_save(t, given.save ? "scheduled" : "best");
    if (given.save)
        periodic_task_restart(&t->saving);
}

static step_orders vote_without_a_step(trainer *t) {
    json_t *sums = json_object();
    steering_vote(&t->steering, (step_orders){0}, sums);
    json_t *total =
        averager_client_total(&t->averager_client, t->state.run.step, "pause", json_build("{so}", "sums", sums));
    const step_orders given = steering_read_votes(json_object_get(total, "sums"));
    json_decref(total);
    t->averager_client.waited_seconds = 0; /* not a step's */
    return given;
}

/* Returns whether the run is to stop. The other replicas wait for rank 0's next vote. */
static bool pause_here(trainer *t) {
    const int64_t step = t->state.run.step;
    step_orders given = {.pause = true};
    report(t, "pause", json_build("{sI}", "step", step));
    while (given.pause && !given.stop) {
        snapshots_await_saved(t->snapshots);
        steering_await_order(&t->steering);
        rescue_if_asked(t);
        given = vote_without_a_step(t);
        carry_out(t, given);
    }
    if (!given.stop)
        report(t, "continue", json_build("{sI}", "step", step));
    return given.stop;
}

bool loop_train(trainer *t, const training_loop *way, error *err) {
    const run_state *run = &t->state.run;
    periodic_task_restart(&t->saving);
    periodic_task_restart(&t->evaluating);
    periodic_task_restart(&t->inspecting);
    periodic_task_restart(&t->profiling.asked);
    t->steering = steering_new(t->stage, run, t->snapshots);
    report_start(t);
    way->start(t);
    rescue_prepare(t);
    reducer_join(&t->reducer);
    if (run->valid_step < 0)
        evaluation_validate(t, false);
    if (run->owes_evaluation)
        carry_out(t, (step_orders){.evaluate = true});
    /* A run that was paused when it rolled back is paused still. */
    bool stops = run->step < t->steps && vote_without_a_step(t).pause && pause_here(t);
    while (!stops && !way->is_finished(t)) {
        const step_orders given = way->advance(t);
        if (run->failed_in_a_row >= MOST_FAILED_IN_A_ROW)
            return ending_diverge(t, err);
        if (way->is_finished(t)) /* the ending evaluates and saves anyway */
            break;
        carry_out(t, given);
        rescue_if_asked(t);
        stops = given.stop || (given.pause && pause_here(t));
    }
    return ending_conclude(t, stops, err);
}

static void ask_for_batches(trainer *t) {
    feed_start_training(&t->feed, t->state.run.step, t->state.run.cursor, t->steps);
}

static bool took_last_step(const trainer *t) {
    return t->state.run.step >= t->steps;
}

const training_loop synchronous_loop = {ask_for_batches, step_take, took_last_step};
