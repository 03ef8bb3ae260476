#include "loop.h"

#include "ending.h"
#include "evaluation.h"
#include "patience.h"
#include "rescue.h"
#include "stages/trainer/records/reporting.h"
#include "step.h"

void loop_save(trainer *t, const char *reason) {
    if (!t->snapshots)
        return;
    /* If the user asked for the last save, wait for its result, so that the order can be answered. */
    t->reporter.checkpointer_wait +=
        json_array_size(t->steering.saving) ? snapshots_await_saved(t->snapshots) : snapshots_await_copy(t->snapshots);
    steering_follow_save(&t->steering);
    snapshots_begin(t->snapshots, (snapshot_request){.reason = reason}, NULL);
    steering_begin_save(&t->steering);
}

static bool finishes_early(const trainer *t) {
    return t->state.run.told_to_finish || patience_has_run_out(t);
}

/* Evaluates and saves as voted. Stopping and pausing are left to the caller. */
static void carry_out(trainer *t, step_votes voted) {
    run_state *run = &t->state.run;
    run->owes_evaluation = voted.evaluate; /* for a checkpoint that is taken in the middle of it */
    run->patience.owed |= voted.evaluation_was_due;
    run->told_to_finish |= voted.finish;
    if (voted.finish)
        steering_finishes(&t->steering);
    const bool best = voted.evaluate && evaluation_validate(t, true);
    patience_count_validation(run);
    run->owes_evaluation = voted.evaluate && t->remote.abandoned;
    steering_evaluated(&t->steering, t->held_out_batches[SPLIT_VALID] > 0 || t->samples.shape.count > 0);
    if (voted.stop || finishes_early(t)) /* the ending saves */
        return;
    /* While updates fail the weights stand still, and saving them would only push older checkpoints out. */
    voted.save &= run->failed_in_a_row == 0 || voted.save_was_asked;
    if (voted.save || (best && t->saving.every.unit != EVERY_NEVER))
        loop_save(t, voted.save ? "scheduled" : "best");
    if (voted.save)
        interval_timer_restart(&t->saving);
}

static step_votes vote_without_a_step(trainer *t) {
    const step_votes own = steering_vote(&t->steering, t->state.run.step, (step_votes){0});
    const step_votes voted = averager_client_vote(&t->averager_client, t->state.run.step, own);
    t->averager_client.waited_seconds = 0; /* this wait is no part of a step */
    return voted;
}

static bool calls_for_a_stop(step_votes voted) {
    return voted.stop && !voted.finish;
}

/* Returns whether the run is to stop. The other replicas wait for rank 0's next vote. */
static bool pause_here(trainer *t) {
    step_votes voted = {.pause = true};
    report_at_step(&t->reporter, "pause", t->state.run.step);
    while (voted.pause && !voted.stop) {
        snapshots_await_saved(t->snapshots);
        steering_await_order(&t->steering);
        rescue_if_asked(t);
        voted = vote_without_a_step(t);
        carry_out(t, voted);
    }
    if (!voted.stop)
        report_at_step(&t->reporter, "continue", t->state.run.step);
    return calls_for_a_stop(voted);
}

/* A run that was paused or finishing when it rolled back is so still. Returns whether it is to stop. */
static bool take_standing_orders(trainer *t) {
    const step_votes voted = vote_without_a_step(t);
    if (voted.finish)
        carry_out(t, voted);
    return voted.pause && !finishes_early(t) && pause_here(t);
}

bool loop_train(trainer *t, const training_loop *loop, error *err) {
    run_state *run = &t->state.run;
    interval_timer_restart(&t->saving);
    interval_timer_restart(&t->evaluating);
    interval_timer_restart(&t->inspecting);
    interval_timer_restart(&t->profiling.asked);
    t->steering = steering_new(t->stage, run, t->snapshots);
    t->reporter = (reporter){.stage = t->stage, .is_lead = t->layout.is_lead};
    report_start(t);
    loop->start(t);
    rescue_prepare(t);
    reducer_join(&t->reducer);
    if (run->valid_step < 0)
        evaluation_validate(t, false);
    if (run->owes_evaluation)
        carry_out(t, (step_votes){.evaluate = true});
    bool stops = run->step < t->steps && take_standing_orders(t);
    while (!stops && !loop->is_finished(t) && !finishes_early(t)) {
        const step_votes voted = loop->advance(t);
        if (run->failed_in_a_row >= MOST_FAILED_IN_A_ROW)
            return ending_diverge(t, err);
        if (loop->is_finished(t)) { /* the ending evaluates and saves anyway */
            run->patience.owed |= voted.evaluation_was_due;
            break;
        }
        carry_out(t, voted);
        rescue_if_asked(t);
        stops = calls_for_a_stop(voted) || (voted.pause && !finishes_early(t) && pause_here(t));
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
