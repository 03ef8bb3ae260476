#include "steering.h"

#include "base/clock.h"

static const double FIRST_RETRY_SECONDS = 1, LONGEST_RETRY_SECONDS = 300;

steering steering_new(stage *owner, const run_state *run, snapshots *saves) {
    return (steering){owner,
                      run,
                      saves,
                      .saved_step = run->step,
                      .to_save = json_array(),
                      .saving = json_array(),
                      .to_evaluate = json_array(),
                      .to_pause = json_array()};
}

/* Takes over the fields. */
static void answer(const steering *self, const json_t *order, json_t *fields) {
    json_object_set(fields, "ticket", json_object_get(order, "ticket"));
    if (json_object_get(order, "ticket"))
        stage_tell(self->stage, message_new("did", self->run->step, fields));
    else
        json_decref(fields);
}

static void answer_all(const steering *self, json_t *orders, json_t *fields) {
    for (size_t i = 0; i < json_array_size(orders); i++)
        answer(self, json_array_get(orders, i), json_copy(fields));
    json_array_clear(orders);
    json_decref(fields);
}

void steering_follow_save(steering *self) {
    if (!self->save_begun || snapshots_in_flight(self->snapshots))
        return;
    self->save_begun = false;
    const char *failure = snapshots_failure(self->snapshots);
    self->retry_seconds = failure ? MIN(MAX(2 * self->retry_seconds, FIRST_RETRY_SECONDS), LONGEST_RETRY_SECONDS) : 0;
    self->retry_time = failure ? clock_seconds() + self->retry_seconds : 0;
    answer_all(self, self->saving, json_build("{ss* s{sI}}", "cause", failure, "report", "step", self->saved_step));
}

void steering_begin_save(steering *self) {
    json_array_extend(self->saving, self->to_save);
    json_array_clear(self->to_save);
    self->save_begun = true;
    self->saved_step = self->run->step;
    self->retry_time = 0;
}

static void take_orders(steering *self) {
    for (json_t *order; (order = stage_take_order(self->stage)); json_decref(order)) {
        if (self->stage->rank > 0)
            continue;
        if (message_is(order, "save"))
            json_array_append(self->to_save, order);
        if (message_is(order, "evaluate"))
            json_array_append(self->to_evaluate, order);
        if (message_is(order, "finish_run")) {
            json_decref(self->to_finish);
            self->to_finish = json_incref(order);
        }
        if (message_is(order, "pause")) {
            self->pausing = true;
            json_array_append(self->to_pause, order);
        }
        if (message_is(order, "continue")) {
            self->pausing = false;
            answer_all(self, self->to_pause, json_build("{ss}", "cause", "the run was told to continue first"));
            answer(self, order, json_build("{sb}", "paused", false));
        }
    }
}

bool steering_save_is_asked(steering *self) {
    take_orders(self);
    return json_array_size(self->to_save) > 0;
}

static bool retry_is_due(const steering *self) {
    return self->stage->rank == 0 && self->stage->host_rank == 0 && self->retry_time > 0 &&
           clock_seconds() >= self->retry_time;
}

step_votes steering_vote(steering *self, int64_t step, step_votes due) {
    stage_attend(self->stage);
    take_orders(self);
    steering_follow_save(self);
    const bool asked = json_array_size(self->to_save) > 0;
    const bool finish = self->to_finish && step >= message_step(self->to_finish);
    return (step_votes){.save = due.save || asked || retry_is_due(self),
                        .save_was_asked = asked,
                        .evaluate = due.evaluate || json_array_size(self->to_evaluate) > 0,
                        .evaluation_was_due = due.evaluate,
                        .stop = self->stage->stop_requested || finish,
                        .finish = finish,
                        .pause = self->pausing};
}

void steering_evaluated(steering *self, bool possible) {
    if (json_array_size(self->to_evaluate))
        answer_all(self, self->to_evaluate,
                   possible
                       ? json_build("{s{so}}", "report", "loss", json_figure(self->run->valid_loss))
                       : json_build("{ss}", "cause",
                                    "there is nothing to evaluate on; the run has no loader.split or loader.valid"));
}

void steering_finishes(steering *self) {
    answer(self, self->to_finish, json_object());
}

const char *steering_finish_cause(const steering *self) {
    const char *cause = json_get_text(self->to_finish, "cause");
    return cause ? cause : "it was told to before it was interrupted";
}

void steering_await_order(steering *self) {
    stage *owner = self->stage;
    stage_progress(owner, self->run->step, "paused");
    steering_follow_save(self);
    answer_all(self, self->to_pause, json_build("{sb}", "paused", true));
    while (owner->rank == 0 && owner->host_rank == 0 && !owner->stop_requested && !json_array_size(owner->orders) &&
           !retry_is_due(self))
        stage_wait(owner, NULL, -1, self->retry_time > 0 ? FIRST_RETRY_SECONDS : -1);
}
