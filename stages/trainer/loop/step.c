#include "step.h"

#include "base/clock.h"
#include "base/random.h"
#include "nn/store/tracking.h"
#include "stages/trainer/records/reporting.h"

step_votes step_take(trainer *t) {
    open_step step = step_open(t);
    step_reach_verdict(t, &step);
    const bool abandoned = remote_read_votes(&t->remote, &step.verdict.total);
    if (!abandoned) {
        report(&t->reporter, "step", step_commit(t, &step));
        stage_progress(t->stage, step.facts.step, "training");
    }
    summary_free(&step.verdict.total);
    return abandoned ? (step_votes){.stop = true} : step.verdict.votes;
}

step_facts step_first_facts(const trainer *t, int64_t step, int64_t epoch) {
    return (step_facts){step,
                        epoch,
                        schedule_rate(&t->settings.schedule, step, t->steps),
                        .loss_scale = t->state.run.scaling.scale,
                        .row_tokens = t->feed.schema.longest_row,
                        .metrics = t->engine->metrics.items,
                        .of_images = t->architecture.input == INPUT_PIXELS,
                        .classifies = t->tuning.classes != NULL};
}

open_step step_open(trainer *t) {
    open_step step = {.start_time = clock_seconds()};
    step.batch = feed_take(&t->feed, SPLIT_TRAIN, t->feed.done + 1);
    step.facts = step_first_facts(t, t->state.run.step + 1, step.batch.epoch);
    return step;
}

/* ---- Up to the verdict ---- */

/* In a swarm each data rank trains on rows of its own, so it gets dropout masks of its own. */
static batch_place dropout_place(const trainer *t, const open_step *step) {
    const uint64_t key = random_bits(random_key(t->settings.seed, "dropout"), (uint64_t)step->facts.step);
    return (batch_place){t->feed.data_rank ? random_bits(~key, (uint64_t)t->feed.data_rank) : key,
                         step->batch.first_row};
}

static void compute_gradient(trainer *t, open_step *step) {
    const data_batch *rows = &step->batch.data;
    const engine_job job = {.micro_rows = t->micro_rows,
                            .trains = true,
                            .loss_scale = step->facts.loss_scale > 0 ? step->facts.loss_scale : 1,
                            .place = dropout_place(t, step),
                            .listener = reducer_begin(&t->reducer, step->facts.step)};
    if (t->layout.is_lead)
        profiling_begin(&t->profiling, t->engine->device, step->facts.step, &step->batch);
    engine_run(t->engine, rows, &job);
    reducer_end(&t->reducer);
    engine_collect(t->engine, rows);
    tracking_pool(&t->engine->model->parameters, t->layout.all_trainers, rows->row_count);
    step->facts.own = engine_take_tally(t->engine);
}

step_votes step_find_due(const trainer *t, int64_t before, int64_t step, const fed_batch *batch) {
    if (!t->layout.is_lead)
        return (step_votes){0};
    const bool is_put_off = t->saving.every.unit == EVERY_SECONDS && snapshots_in_flight(t->snapshots);
    return (step_votes){.save = !is_put_off && interval_timer_is_due(&t->saving, before, step, batch),
                        .evaluate = interval_timer_is_due(&t->evaluating, before, step, batch)};
}

bool step_inspects(const trainer *t, int64_t step, const fed_batch *batch) {
    return t->layout.is_lead && interval_timer_is_due(&t->inspecting, step - 1, step, batch);
}

void step_summarize(const trainer *t, const engine_tally *tally, step_summary *own) {
    own->loss = tally->loss;
    own->targets = (double)tally->targets;
    own->rows = tally->rows;
    own->tokens = tally->tokens;
    named_sums_merge(&own->named, &tally->named);
    own->flops = tally->flops;
    own->host_bytes = memory_resident_bytes();
    own->forward_bytes = tally->peak_bytes[PHASE_FORWARD];
    own->backward_bytes = tally->peak_bytes[PHASE_BACKWARD];
    if (t->layout.shape.tensor.rank > 0) /* the ranks of a replica see the same rows, and the first counts them */
        summary_drop_rows(own);
    remote_vote(&t->remote, own);
}

void step_reach_verdict(trainer *t, open_step *step) {
    const int64_t number = step->facts.step;
    compute_gradient(t, step);
    step_summary own = tasks_new_summary(&t->tasks);
    tasks_add_sums(&t->tasks, t->engine, &step->batch.data, &own);
    const block_sums *of_blocks = t->engine->tape.sums;
    for (int64_t place = 0; of_blocks && place < of_blocks->count_total; place++)
        summary_add_count(&own, (size_t)place, of_blocks->host_counts[place]);
    step_summarize(t, &step->facts.own, &own);
    own.inspect = step_inspects(t, number, &step->batch);
    const step_votes votes = steering_vote(&t->steering, number, step_find_due(t, number - 1, number, &step->batch));
    step->verdict = reducer_verdict(&t->reducer, own, votes, t->settings.optimizer.clip);
}

/* ---- After the verdict: only here does the state change ---- */

const char *step_judge(trainer *t, const open_step *step) {
    run_state *run = &t->state.run;
    const step_summary *total = &step->verdict.total;
    const bool spiked = report_spikes(t, step->facts.step, &step->batch.data, total), finite = step->verdict.apply;
    if (!finite && !(total->targets > 0))
        return "no row has a target";
    const bool rescaled = run->scaling.scale > 0 && loss_scale_advance(&t->settings.loss_scale, &run->scaling, !finite);
    if (finite) {
        state_note_step(run, false);
        return spiked ? "the loss spiked" : NULL;
    }
    const bool loss_is_finite = isfinite(total->loss);
    if (rescaled && loss_is_finite) /* the loss scale is finding its level: no failure */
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
        report_skip(&t->reporter, facts->step, skipped, run->skipped);
}

json_t *step_commit(trainer *t, open_step *step) {
    run_state *run = &t->state.run;
    step_facts *facts = &step->facts;
    t->state_is_changing = true;
    const step_summary *total = &step->verdict.total;
    const optimizer_step update = {facts->lr, step->verdict.scale, .gradient = reducer_gradient(&t->reducer)};
    if (total->inspect && layout_holds_state(&t->layout))
        report_tensors(t, facts->step, update.gradient, total->targets);
    facts->checkpointer_wait = snapshots_await_copy(t->snapshots);
    step_update(t, update, step_judge(t, step), facts);
    run->step = facts->step;
    json_decref(run->cursor);
    run->cursor = json_incref(step->batch.cursor);
    feed_release(&t->feed, &step->batch);
    json_t *fields = report_step_fields(t, facts, &step->verdict, step->start_time);
    t->state_is_changing = false;
    return fields;
}
