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

static void add_votes(trainer *t, json_t *sums, int64_t step, const fed_batch *batch) {
    step_orders due = {0};
    if (t->layout.speaks) {
        const bool may_slip = t->save_every.unit == EVERY_SECONDS && snapshots_in_flight(t->snapshots);
        due.save = !may_slip && is_due(t->save_every, step, batch, t->saved_time);
        due.evaluate = is_due(t->settings.eval_every, step, batch, t->evaluated_time);
        if (is_due(t->settings.inspect_every, step, batch, t->inspected_time))
            json_object_set_new(sums, "inspect", json_integer(1));
    }
    steering_vote(&t->steering, due, sums);
}

/* Forward, backward and the sum over replicas. Nothing that lasts changes before the verdict. */
static json_t *reach_verdict(trainer *t, const fed_batch *batch, step_facts *facts) {
    const engine_job job = {
        t->micro_rows,
        true,
        facts->loss_scale > 0 ? facts->loss_scale : 1,
        {random_bits(random_key(t->settings.seed, "dropout"), (uint64_t)facts->step), batch->first_row},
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

static void inspect(trainer *t, const json_t *sums, int64_t step) {
    if (!(json_get_figure(sums, "inspect") > 0) || !layout_holds_state(&t->layout))
        return;
    json_t *tensors = inspect_tensors(&t->engine->model->parameters, t->layout.everyone, reducer_gradient(&t->reducer),
                                      json_get_figure(sums, "targets"), &t->frozen_figures);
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
static const char *judge(trainer *t, const json_t *verdict, const fed_batch *batch, int64_t step) {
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
    const char *skipped = judge(t, verdict, batch, facts->step);
    run->updates += !skipped;
    run->skipped += skipped != NULL;
    const optimizer_step step = {facts->lr, json_get_figure(verdict, "scale"), run->updates,
                                 reducer_gradient(&t->reducer)};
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

step_orders trainer_step(trainer *t) {
    const double start = clock_seconds();
    const int64_t step = t->state.run.step + 1;
    const fed_batch batch = feed_take(&t->feed, SPLIT_TRAIN, step);
    step_facts facts = {step,
                        batch.epoch,
                        schedule_rate(&t->settings.schedule, step, t->steps),
                        .loss_scale = t->state.run.scaling.scale,
                        .row_tokens = t->feed.longest_row,
                        .classifies = t->config.classes != NULL};
    json_t *verdict = reach_verdict(t, &batch, &facts), *sums = json_object_get(verdict, "sums");
    if (remote_read_votes(&t->remote, sums)) {
        json_decref(verdict);
        return (step_orders){.stop = true};
    }
    inspect(t, sums, step);
    update(t, verdict, &batch, &facts);
    feed_release(&t->feed, &batch);
    pass_on_notices(t);

    if (t->engine->device->settings.precision != DTYPE_F32)
        facts.peak_flops =
            gpu_peak_flops(t->placement.gpu.name) * t->stage->hosts * t->stage->processes / t->placement.sharers;
    facts.loader_wait = take(&t->feed.waited_seconds);
    facts.averager_wait = take(&t->reducer.waited_seconds);
    facts.trainers_wait = t->layout.peers ? layout_take_waited_seconds(&t->layout) : -1;
    facts.logger_wait = take(&t->logger_wait);
    const double earlier_save_wait = take(&t->checkpointer_wait);
    facts.checkpointer_wait += earlier_save_wait;
    facts.seconds = clock_seconds() - start + facts.logger_wait + earlier_save_wait;
    json_t *record = record_of_step(&facts, verdict, tasks_losses(&t->tasks, sums));
    json_object_set_new(record, "host_bytes",
                        json_integer(json_get_integer(record, "host_bytes", 0) / t->stage->hosts));
    remote_add_figures(&t->remote, record);
    if (t->settings.speed_warmup != OPTION_UNSET)
        speed_note(&t->speed, record, t->settings.speed_warmup);
    trainer_record(t, "step", record);
    stage_progress(t->stage, step, "training");
    const step_orders given = steering_read_verdict(verdict);
    json_decref(verdict);
    return given;
}
