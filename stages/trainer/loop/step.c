#include "step.h"

#include "base/clock.h"
#include "base/random.h"
#include "nn/store/tracking.h"
#include "stages/trainer/records/reporting.h"

step_orders step_take(trainer *t) {
    open_step step = step_open(t);
    step_reach_verdict(t, &step);
    step_orders given = {.stop = true};
    if (!remote_read_votes(&t->remote, json_object_get(step.verdict, "sums"))) {
        report(t, "step", step_commit(t, &step));
        stage_progress(t->stage, step.facts.step, "training");
        given = steering_read_verdict(step.verdict);
    }
    json_decref(step.verdict);
    return given;
}

step_facts step_first_facts(const trainer *t, int64_t step, int64_t epoch) {
    return (step_facts){step,
                        epoch,
                        schedule_rate(&t->settings.schedule, step, t->steps),
                        .loss_scale = t->state.run.scaling.scale,
                        .row_tokens = t->feed.longest_row,
                        .classifies = t->tuning.classes != NULL};
}

open_step step_open(trainer *t) {
    open_step step = {.start_time = clock_seconds()};
    step.batch = feed_take(&t->feed, SPLIT_TRAIN, t->feed.done + 1);
    step.facts = step_first_facts(t, t->state.run.step + 1, step.batch.epoch);
    return step;
}

/* ---- Up to the verdict ---- */

/* Each seat has rows of its own, and so masks of its own. */
static batch_place dropout_place(const trainer *t, const open_step *step) {
    const uint64_t key = random_bits(random_key(t->settings.seed, "dropout"), (uint64_t)step->facts.step);
    return (batch_place){t->feed.seat ? random_bits(~key, (uint64_t)t->feed.seat) : key, step->batch.first_row};
}

static void compute_gradient(trainer *t, open_step *step) {
    const token_batch *rows = &step->batch.tokens;
    const engine_job job = {.micro_rows = t->micro_rows,
                            .trains = true,
                            .loss_scale = step->facts.loss_scale > 0 ? step->facts.loss_scale : 1,
                            .place = dropout_place(t, step),
                            .listener = reducer_begin(&t->reducer, step->facts.step),
                            .label_smoothing = t->settings.label_smoothing};
    if (t->layout.speaks)
        profiling_begin(&t->profiling, t->engine->device, step->facts.step, &step->batch);
    engine_run(t->engine, rows, &job);
    reducer_end(&t->reducer);
    engine_collect(t->engine, rows);
    tracking_pool(&t->engine->model->parameters, t->layout.peers, rows->row_count);
    step->facts.own = engine_take_tally(t->engine);
}

step_orders step_find_due(const trainer *t, int64_t before, int64_t step, const fed_batch *batch) {
    if (!t->layout.speaks)
        return (step_orders){0};
    const bool is_put_off = t->saving.every.unit == EVERY_SECONDS && snapshots_in_flight(t->snapshots);
    return (step_orders){.save = !is_put_off && periodic_task_is_due(&t->saving, before, step, batch),
                         .evaluate = periodic_task_is_due(&t->evaluating, before, step, batch)};
}

bool step_inspects(const trainer *t, int64_t step, const fed_batch *batch) {
    return t->layout.speaks && periodic_task_is_due(&t->inspecting, step - 1, step, batch);
}

static void add_votes(trainer *t, const open_step *step, json_t *sums) {
    const int64_t number = step->facts.step;
    if (step_inspects(t, number, &step->batch))
        json_object_set_new(sums, "inspect", json_integer(1));
    steering_vote(&t->steering, step_find_due(t, number - 1, number, &step->batch), sums);
    remote_vote(&t->remote, sums);
}

void step_reach_verdict(trainer *t, open_step *step) {
    compute_gradient(t, step);
    json_t *summary = summary_from_tally(&step->facts.own), *sums = json_object_get(summary, "sums");
    tasks_add_sums(&t->tasks, t->engine, &step->batch.tokens, sums);
    layout_count_once(&t->layout, sums);
    add_votes(t, step, sums);
    step->verdict = reducer_verdict(&t->reducer, summary, t->settings.optimizer.clip);
}

/* ---- After it: only here does the state change ---- */

/* Returns whether the update is to be skipped for one. */
static bool report_spikes(trainer *t, const open_step *step) {
    json_t *spikes = tasks_find_spikes(&t->tasks, json_object_get(step->verdict, "sums"), t->state.run.task_losses);
    const bool skips = json_array_size(spikes) > 0 && t->settings.on_spike == SPIKE_SKIP;
    for (size_t i = 0; i < json_array_size(spikes); i++) {
        json_t *fields = json_build("{sI sb}", "step", step->facts.step, "skipped", skips);
        json_object_update(fields, json_array_get(spikes, i));
        tasks_blame_records(&t->tasks, t->engine, &step->batch.tokens, &t->averager_client, fields);
        report(t, "spike", fields);
    }
    json_decref(spikes);
    return skips;
}

const char *step_judge(trainer *t, const open_step *step) {
    run_state *run = &t->state.run;
    const json_t *sums = json_object_get(step->verdict, "sums");
    const bool spiked = report_spikes(t, step), finite = json_get_flag(step->verdict, "apply");
    if (!finite && !(json_get_figure(sums, "targets") > 0))
        return "no row has a target";
    const bool rescaled = run->scaling.scale > 0 && loss_scale_advance(&t->settings.loss_scale, &run->scaling, !finite);
    if (finite) {
        state_note_step(run, false);
        return spiked ? "the loss spiked" : NULL;
    }
    const bool loss_is_finite = isfinite(json_get_figure(sums, "loss"));
    if (rescaled && loss_is_finite) /* the scale's search for its level, which is no failure */
        return "the gradient overflowed fp16, so the loss scale is halved";
    state_note_step(run, true);
    return "the loss or the gradient is not finite";
}

void step_update(trainer *t, optimizer_step update, const char *skipped, step_facts *facts) {
    run_state *run = &t->state.run;
    run->updates += !skipped && !update.is_outer;
    run->skipped += skipped != NULL;
    update.number = run->updates;
    engine_update(t->engine, &t->settings.optimizer, skipped ? NULL : &update);
    const engine_tally updating = engine_take_tally(t->engine);
    engine_tally_add_costs(&facts->own, &updating);
    if (skipped)
        report(t, "skip", json_build("{sI ss sI}", "step", facts->step, "reason", skipped, "total", run->skipped));
}

json_t *step_commit(trainer *t, open_step *step) {
    run_state *run = &t->state.run;
    step_facts *facts = &step->facts;
    t->state_is_changing = true;
    const json_t *sums = json_object_get(step->verdict, "sums");
    const optimizer_step update = {facts->lr, json_get_figure(step->verdict, "scale"),
                                   .gradient = reducer_gradient(&t->reducer)};
    if (json_get_figure(sums, "inspect") > 0 && layout_holds_state(&t->layout))
        report_tensors(t, facts->step, update.gradient, json_get_figure(sums, "targets"));
    facts->checkpointer_wait = snapshots_await_copy(t->snapshots);
    step_update(t, update, step_judge(t, step), facts);
    run->step = facts->step;
    json_decref(run->cursor);
    run->cursor = json_incref(step->batch.cursor);
    feed_release(&t->feed, &step->batch);
    json_t *fields = report_step_fields(t, facts, step->verdict, step->start_time);
    t->state_is_changing = false;
    return fields;
}
