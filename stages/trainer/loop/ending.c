#include "ending.h"

#include <unistd.h>

#include "base/hash.h"
#include "evaluation.h"
#include "patience.h"
#include "stages/trainer/records/reporting.h"
#include "stages/trainer/swarm/swarm_client.h"
#include "wire/events.h"

/* If the last attempt fails too, the checkpointer ends the run with the cause. */
static void save_last(trainer *t, bool finished, const char *weights_hash) {
    enum { ATTEMPTS = 3 };
    /* A run that finishes early may yet be continued, so it gets a checkpoint, as one that is stopped does. */
    const bool weights_only = finished && t->saving.every.unit == EVERY_NEVER && t->state.run.step >= t->steps;
    snapshot_request request = {finished ? "final" : "stop", weights_only, .last = true};
    t->steering.saved_step = t->state.run.step; /* so that a rescue does not save it again */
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

void ending_rescue(trainer *t) {
    const int64_t step = t->state.run.step;
    snapshots_await_saved(t->snapshots);
    if (step != t->steering.saved_step || snapshots_failure(t->snapshots))
        save_last(t, false, NULL);
    if (t->layout.is_lead && json_get_flag(t->stage->rescue, "stops")) {
        const bool is_whole = !snapshots_are_sharded(&t->model_layout);
        const figure hash = hash_hex(is_whole ? parameters_hash(&t->engine->model->parameters) : 0);
        event_send_once(t->stage, "stopped",
                        json_build("{sI ss?}", "step", step, "weights_hash", is_whole ? hash.text : NULL), EVENT_LAST);
    }
    events_flush(t->stage, -1);
    stage_tell(t->stage, message_new("end", step, json_build("{ss}", "outcome", "stopped")));
}

static void meet_at_end(trainer *t) {
    averager_client_barrier(&t->averager_client, t->state.run.step, "end");
}

static void save_and_end(trainer *t, bool finished) {
    int64_t step = t->state.run.step;
    const uint64_t term = layout_holds_state(&t->layout) ? parameters_hash(&t->engine->model->parameters) : 0;
    const figure hash = hash_hex(layout_sum_bits(&t->layout, term));
    if (t->snapshots)
        save_last(t, finished, hash.text);
    /* Should the checkpointer die now, a rank that has not had its answer needs the others to be there. */
    if (snapshots_are_sharded(&t->model_layout))
        meet_at_end(t);
    error err;
    if (finished && t->saves_at_end && !evaluation_test_best(t, &err))
        stage_fail(t->stage, &err);
    if (t->layout.is_lead)
        event_send_once(t->stage, finished ? "done" : "stopped",
                        json_build("{sI ss}", "step", step, "weights_hash", hash.text), EVENT_LAST);
    reducer_leave(&t->reducer);
    if (!events_confirm(t->stage, &err))
        stage_fail(t->stage, &err);
    stage_tell(t->stage, message_new("end", step, json_build("{ss}", "outcome", finished ? "finished" : "stopped")));
}

/* Any replica's failure ends the run at once, so all wait until the last good checkpoint is on disk. */
static void prepare_to_fail(trainer *t) {
    t->stage->on_wait = NULL;
    snapshots_await_saved(t->snapshots);
    events_flush(t->stage, -1);
    meet_at_end(t);
}

/* The state changes only after a verdict, so the last finished step can still be saved. */
static bool lost_its_servers(trainer *t, error *err) {
    if (t->snapshots && t->state.run.step > 0)
        save_last(t, false, NULL);
    prepare_to_fail(t);
    return remote_check_outcome(&t->remote, err);
}

/* `steps` says which were not finite. */
static bool fail_as_diverged(trainer *t, const char *steps, error *err) {
    prepare_to_fail(t);
    return fail(err, ERR_SYSTEM,
                "the loss or the gradient was not finite for %s, up to step %" PRId64
                "; the run has diverged, so try a lower trainer.lr in another run.dir, with run.from for an "
                "early checkpoint%s",
                steps, t->state.run.step,
                t->state.run.scaling.scale > 0 ? "; or the model may pass fp16's range, which bf16 would hold" : "");
}

bool ending_diverge(trainer *t, error *err) {
    return fail_as_diverged(t, path_format("%d steps in a row", MOST_FAILED_IN_A_ROW).text, err);
}

/* One failed step at the end may be the fault of its rows. After more, the weights must not count as trained. */
static bool check_last_steps(trainer *t, error *err) {
    const run_state *run = &t->state.run;
    const int64_t failed = __builtin_popcountll((uint64_t)run->recent_failures),
                  recent = MAX(MIN(run->step, RECENT_STEPS), failed);
    /* A swarm leaves such a batch out, and takes its step with other rows. */
    if ((t->swarm && !t->swarm->is_diloco) || (run->failed_in_a_row < 2 && 2 * failed <= recent))
        return true;
    return fail_as_diverged(t, path_format("%" PRId64 " of the last %" PRId64 " steps", failed, recent).text, err);
}

static void evaluate_at_end(trainer *t) {
    if (t->state.run.failed_in_a_row && t->layout.is_lead)
        event_warn(t->stage, "the last step was not finite and was skipped; the run may have diverged");
    evaluation_validate(t, true);
    patience_count_validation(&t->state.run);
    evaluation_test(t);
    if (!t->remote.abandoned)
        report_speed(&t->reporter, t->state.run.step);
}

static void report_early_finish(trainer *t) {
    const run_state *run = &t->state.run;
    const file_path of_patience = patience_describe(run);
    const char *cause = run->told_to_finish ? steering_finish_cause(&t->steering) : of_patience.text;
    report(&t->reporter, "finish", json_build("{sI so}", "step", run->step, "cause", json_text(cause)));
}

bool ending_conclude(trainer *t, bool stops, error *err) {
    if (!stops && !check_last_steps(t, err))
        return false;
    if (!stops && t->state.run.step < t->steps)
        report_early_finish(t);
    if (!stops)
        evaluate_at_end(t);
    if (t->remote.timed_out)
        return lost_its_servers(t, err);
    save_and_end(t, !stops && !t->remote.abandoned);
    return true;
}
