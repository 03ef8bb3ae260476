/* One step. Every replica takes it alike: whatever depends on a clock or a signal is put to the vote, and comes back
 * with the verdict. */
#include "base/clock.h"
#include "base/random.h"
#include "inspect.h"
#include "nn/tracking.h"
#include "records.h"
#include "trainer.h"
#include "wire/events.h"

void trainer_record(trainer *self, const char *event, json_t *fields) {
    if (self->layout.speaks)
        self->logger_wait += event_send(self->stage, event, fields);
    else
        json_decref(fields);
}

static bool is_due(interval every, int64_t before, int64_t step, const fed_batch *batch, double last_time) {
    switch (every.unit) {
    case EVERY_STEPS:
        return step / (int64_t)every.length > before / (int64_t)every.length;
    case EVERY_EPOCHS:
        return batch->ends_epoch && batch->epoch % (int64_t)every.length == 0;
    case EVERY_SECONDS:
        return clock_seconds() - last_time >= every.length;
    default:
        return false;
    }
}

step_orders step_find_due(trainer *t, int64_t before, int64_t step, const fed_batch *batch) {
    if (!t->layout.speaks)
        return (step_orders){0};
    const bool may_slip = t->save_every.unit == EVERY_SECONDS && snapshots_in_flight(t->snapshots);
    return (step_orders){.save = !may_slip && is_due(t->save_every, before, step, batch, t->saved_time),
                         .evaluate = is_due(t->settings.eval_every, before, step, batch, t->evaluated_time)};
}

bool step_inspects(const trainer *t, int64_t step, const fed_batch *batch) {
    return t->layout.speaks && is_due(t->settings.inspect_every, step - 1, step, batch, t->inspected_time);
}

static void add_votes(trainer *t, json_t *sums, int64_t step, const fed_batch *batch) {
    if (step_inspects(t, step, batch))
        json_object_set_new(sums, "inspect", json_integer(1));
    steering_vote(&t->steering, step_find_due(t, step - 1, step, batch), sums);
}

/* The peers of a swarm have masks of their own. */
static batch_place place_of(const trainer *t, const fed_batch *batch, int64_t step) {
    const uint64_t key = random_bits(random_key(t->settings.seed, "dropout"), (uint64_t)step);
    return (batch_place){t->feed.seat ? random_bits(~key, (uint64_t)t->feed.seat) : key,
                         t->member.first_row + batch->first_row};
}

/* Forward, backward and the sum over replicas. Nothing that lasts changes before the verdict. */
json_t *step_reach_verdict(trainer *t, const fed_batch *batch, step_facts *facts) {
    const engine_job job = {t->micro_rows,
                            true,
                            facts->loss_scale > 0 ? facts->loss_scale : 1,
                            place_of(t, batch, facts->step),
                            reducer_begin(&t->reducer, facts->step),
                            t->settings.label_smoothing};
    engine_run(t->engine, &batch->tokens, &job);
    reducer_end(&t->reducer);
    engine_collect(t->engine, &batch->tokens);
    tracking_pool(&t->engine->model->parameters, t->layout.peers, batch->tokens.row_count);
    facts->own = engine_take_tally(t->engine);
    json_t *summary = summary_from_tally(&facts->own), *sums = json_object_get(summary, "sums");
    tasks_add_sums(&t->tasks, t->engine, &batch->tokens, sums);
    layout_count_once(&t->layout, sums);
    add_votes(t, sums, facts->step, batch);
    remote_vote(&t->remote, sums);
    return reducer_verdict(&t->reducer, summary, t->settings.optimizer.clip);
}

void step_inspect(trainer *t, double targets, const float *gradient, int64_t step) {
    json_t *tensors =
        inspect_tensors(&t->engine->model->parameters, t->layout.everyone, gradient, targets, &t->frozen_figures);
    trainer_record(t, "inspect", json_build("{sI so}", "step", step, "tensors", tensors));
    t->inspected_time = clock_seconds();
}

/* Whether the update is to be skipped for one. */
static bool report_spikes(trainer *t, const json_t *sums, const fed_batch *batch, int64_t step) {
    json_t *spikes = tasks_find_spikes(&t->tasks, sums, t->state.run.task_losses), *spike;
    const bool skips = json_array_size(spikes) > 0 && t->settings.on_spike == SPIKE_SKIP;
    size_t index;
    json_array_foreach (spikes, index, spike) {
        tasks_blame_records(&t->tasks, &t->reducer, &batch->tokens, spike);
        json_t *fields = json_build("{sI sb}", "step", step, "skipped", skips);
        json_object_update(fields, spike);
        trainer_record(t, "spike", fields);
    }
    json_decref(spikes);
    return skips;
}

/* Why the update is not applied; NULL if it is. Keeps the counts that follow from that. */
const char *step_judge(trainer *t, const json_t *verdict, const fed_batch *batch, int64_t step) {
    run_state *run = &t->state.run;
    const json_t *sums = json_object_get(verdict, "sums");
    const bool spiked = report_spikes(t, sums, batch, step), finite = json_get_flag(verdict, "apply");
    if (!finite && !(json_get_figure(sums, "targets") > 0))
        return "no row has a target";
    const bool rescaled = run->scaling.scale > 0 && loss_scale_advance(&t->settings.loss_scale, &run->scaling, !finite);
    if (finite) {
        run->failed_in_a_row = 0;
        return spiked ? "the loss spiked" : NULL;
    }
    const bool loss_is_finite = isfinite(json_get_figure(sums, "loss"));
    if (rescaled && loss_is_finite) /* the scale's search for its level, which is no failure */
        return "the gradient overflowed fp16, so the loss scale is halved";
    run->failed_in_a_row++;
    return "the loss or the gradient is not finite";
}

/* The one place where the state changes. */
static void update(trainer *t, const json_t *verdict, const fed_batch *batch, step_facts *facts) {
    run_state *run = &t->state.run;
    if (t->snapshots)
        facts->checkpointer_wait = snapshots_await_copy(t->snapshots);
    const char *skipped = step_judge(t, verdict, batch, facts->step);
    run->updates += !skipped;
    run->skipped += skipped != NULL;
    const optimizer_step step = {facts->lr, json_get_figure(verdict, "scale"), run->updates,
                                 .gradient = reducer_gradient(&t->reducer)};
    engine_update(t->engine, &t->settings.optimizer, skipped ? NULL : &step);
    if (skipped)
        trainer_record(t, "skip",
                       json_build("{sI ss sI}", "step", facts->step, "reason", skipped, "total", run->skipped));
    run->step = facts->step;
    json_decref(run->cursor);
    run->cursor = json_incref(batch->cursor);
    const engine_tally updating = engine_take_tally(t->engine);
    facts->own.seconds[PHASE_OPTIMIZER] += updating.seconds[PHASE_OPTIMIZER];
    facts->own.peak_bytes[PHASE_OPTIMIZER] = updating.peak_bytes[PHASE_OPTIMIZER];
}

static void pass_on_notices(trainer *t) {
    device *on = t->engine->device;
    for (char *notice; on->gpu && (notice = on->gpu->take_notice(on)); free(notice))
        if (t->layout.speaks)
            event_warn(t->stage, "%s", notice);
        else
            text_print_line(stderr, "%s", notice);
}

static double take(double *seconds) {
    double taken = *seconds;
    *seconds = 0;
    return taken;
}

step_facts step_begin(const trainer *t, int64_t step, int64_t epoch) {
    return (step_facts){step,
                        epoch,
                        schedule_rate(&t->settings.schedule, step, t->steps),
                        .loss_scale = t->state.run.scaling.scale,
                        .row_tokens = t->feed.longest_row,
                        .classifies = t->config.classes != NULL};
}

json_t *step_record(trainer *t, step_facts *facts, const json_t *verdict, double start_time) {
    pass_on_notices(t);
    if (t->engine->device->settings.precision != DTYPE_F32)
        facts->peak_flops =
            gpu_peak_flops(t->placement.gpu.name) * t->stage->hosts * t->stage->processes / t->placement.sharers;
    facts->loader_wait = take(&t->feed.waited_seconds);
    facts->averager_wait = take(&t->reducer.waited_seconds);
    facts->trainers_wait = t->layout.peers ? layout_take_waited_seconds(&t->layout) : -1;
    facts->logger_wait = take(&t->logger_wait);
    const double earlier_save_wait = take(&t->checkpointer_wait);
    facts->checkpointer_wait += earlier_save_wait;
    facts->seconds = clock_seconds() - start_time + facts->logger_wait + earlier_save_wait;
    json_t *record = record_of_step(facts, verdict, tasks_losses(&t->tasks, json_object_get(verdict, "sums")));
    json_object_set_new(record, "host_bytes",
                        json_integer(json_get_integer(record, "host_bytes", 0) / t->stage->hosts));
    remote_add_figures(&t->remote, record);
    if (t->settings.speed_warmup != OPTION_UNSET)
        speed_note(&t->speed, record, t->settings.speed_warmup);
    return record;
}

step_orders trainer_step(trainer *t) {
    const double start = clock_seconds();
    const int64_t step = t->state.run.step + 1;
    const fed_batch batch = feed_take(&t->feed, SPLIT_TRAIN, t->feed.done + 1);
    step_facts facts = step_begin(t, step, batch.epoch);
    json_t *verdict = step_reach_verdict(t, &batch, &facts), *sums = json_object_get(verdict, "sums");
    if (remote_read_votes(&t->remote, sums)) {
        json_decref(verdict);
        return (step_orders){.stop = true};
    }
    if (json_get_figure(sums, "inspect") > 0 && layout_holds_state(&t->layout))
        step_inspect(t, json_get_figure(sums, "targets"), reducer_gradient(&t->reducer), step);
    update(t, verdict, &batch, &facts);
    feed_release(&t->feed, &batch);
    json_t *record = step_record(t, &facts, verdict, start);
    if (t->member.settings)
        member_note_step(t, record, verdict, &batch);
    else
        trainer_record(t, "step", record);
    stage_progress(t->stage, step, "training");
    const step_orders given = steering_read_verdict(verdict);
    json_decref(verdict);
    return given;
}
