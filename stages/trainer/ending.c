#include "ending.h"

#include <unistd.h>

#include "base/hash.h"
#include "evaluation.h"
#include "reporting.h"
#include "wire/events.h"

/* The last attempt may not fail: the checkpointer then ends the run with its cause. */
static void save_last(trainer *t, bool finished, const char *weights_hash) {
    enum { ATTEMPTS = 3 };
    snapshot_request request = {finished ? "final" : "stop", finished && t->saving.every.unit == EVERY_NEVER,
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

static void meet_at_end(trainer *t) {
    json_decref(dialogue_total(&t->dialogue, t->state.run.step, "end", json_build("{s{}}", "sums")));
}

static void save_and_end(trainer *t, bool finished) {
    int64_t step = t->state.run.step;
    const uint64_t term = layout_holds_state(&t->layout) ? parameters_hash(&t->engine->model->parameters) : 0;
    const figure hash = hash_hex(layout_sum_bits(&t->layout, term));
    if (t->snapshots)
        save_last(t, finished, hash.text);
    /* Should the checkpointer die now, a rank that has not had its answer needs the others to be there. */
    if (snapshots_are_sharded(&t->config))
        meet_at_end(t);
    if (t->layout.speaks)
        event_send_once(t->stage, finished ? "done" : "stopped",
                        json_build("{sI ss}", "step", step, "weights_hash", hash.text), EVENT_LAST);
    reducer_leave(&t->reducer);
    error err;
    if (!events_confirm(t->stage, &err))
        stage_fail(t->stage, &err);
    stage_tell(t->stage, message_new("end", step, json_build("{ss}", "outcome", finished ? "finished" : "stopped")));
}

/* Any replica's failure ends the run at once, so all wait until the last good checkpoint is on disk. */
static void prepare_to_fail(trainer *t) {
    snapshots_await_saved(t->snapshots);
    events_flush(t->stage, -1);
    meet_at_end(t);
}

/* Nothing changes before a verdict, so the steps that are done can be saved. */
static bool lost_its_servers(trainer *t, error *err) {
    if (t->snapshots && t->state.run.step > 0)
        save_last(t, false, NULL);
    prepare_to_fail(t);
    return remote_check_outcome(&t->remote, err);
}

bool ending_diverge(trainer *t, error *err) {
    prepare_to_fail(t);
    return fail(err, ERR_SYSTEM,
                "the loss or the gradient was not finite for %d steps in a row, up to step %" PRId64
                "; the run has diverged, so try a lower trainer.lr in another run.dir, with run.from for an "
                "early checkpoint%s",
                MOST_FAILED_IN_A_ROW, t->state.run.step,
                t->state.run.scaling.scale > 0 ? "; or the model may pass fp16's range, which bf16 would hold" : "");
}

static void take_last_measures(trainer *t) {
    const int64_t failed = t->state.run.failed_in_a_row;
    if (failed && t->layout.speaks)
        event_warn(t->stage, "the last %" PRId64 " steps were not finite and were skipped; the run may have diverged",
                   failed);
    evaluation_validate(t, true);
    evaluation_test(t);
    if (!t->remote.abandoned)
        report_speed(t);
}

bool ending_conclude(trainer *t, bool stops, error *err) {
    if (!stops)
        take_last_measures(t);
    if (t->remote.timed_out)
        return lost_its_servers(t, err);
    save_and_end(t, !stops && !t->remote.abandoned);
    return true;
}
