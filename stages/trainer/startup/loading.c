/* Making the engine, and giving it its state: from the model's files, at random, or from a checkpoint. */
#include <sys/mman.h>

#include "startup.h"
#include "wire/events.h"

static model_spec spec_of(const trainer *self) {
    return (model_spec){&self->architecture, self->tuning, self->model_layout};
}

static bool load_initial_weights(const trainer *self, model *into, error *err) {
    const model_source *source = &self->source;
    if (!self->settings.tune.adapter)
        return model_start(into, source, self->settings.seed, err) || blame(err, "run.model");
    return (model_start_frozen(into, source, self->settings.seed, err) || blame(err, "run.model")) &&
           (model_load_trained(into, source->adapter_folder.text, err) || blame(err, "adapter"));
}

bool trainer_report_plan(trainer *self, error *err) {
    const model_spec spec = spec_of(self);
    model *outline = model_outline(&spec);
    const bool ok = load_initial_weights(self, outline, err) && trainer_check_fit(self, err);
    model_free(outline);
    if (!ok)
        return false;
    json_t *report = trainer_describe_schedule(self);
    json_object_update_new(report, trainer_describe_plan(self));
    stage_ready(self->stage, report); /* no go follows */
    return true;
}

/* Replicas on a CPU share one copy of the frozen weights, which rank 0 fills before it is ready. */
static bool place_frozen_weights(trainer *self, frozen_home *home, error *err) {
    stage *owner = self->stage;
    const int64_t bytes = plan_memory(&self->plan_inputs).frozen_bytes, offset = self->layout.process_group_bytes;
    *home = self->plan_inputs.frozen;
    if (bytes == 0 || !plan_shares_frozen(&self->plan_inputs))
        return true;
    if (!segment_size(&owner->common, offset + bytes, err) ||
        (owner->rank == 0 && !segment_reserve(&owner->common, offset, bytes, err)))
        return false;
    home->shared = owner->common.base + offset;
    home->read_only = owner->rank > 0;
    return !home->read_only || mprotect(home->shared, (size_t)bytes, PROT_READ) == 0 ||
           fail_errno(err, ERR_SYSTEM, "protecting the frozen weights");
}

/* The next step may be in a warm-up or on a plateau that both lengths share, so the last one is compared too. */
static void warn_of_new_length(trainer *self) {
    const schedule_settings *schedule = &self->settings.schedule;
    const run_state *run = &self->state.run;
    const int64_t steps[] = {run->step + 1, MAX(MIN(run->steps, self->steps), run->step + 1)};
    for (size_t i = 0; i < COUNT(steps); i++) {
        const double now = schedule_rate(schedule, steps[i], self->steps),
                     before = schedule_rate(schedule, steps[i], run->steps);
        if (now == before)
            continue;
        const int digits = text_equal(path_format("%.3g", now).text, path_format("%.3g", before).text) ? 9 : 3;
        event_warn(self->stage,
                   "the length changed from %" PRId64 " to %" PRId64 " steps, so the schedule moves: step %" PRId64
                   " gets the rate %.*g, not %.*g",
                   run->steps, self->steps, steps[i], digits, now, digits, before);
        return;
    }
}

static bool restore(trainer *self, const json_t *start, error *err) {
    run_state *run = &self->state.run;
    bool same_optimizer, branch = json_get_flag(start, "branch"), is_lead = self->layout.is_lead;
    if (!model_start_frozen(self->engine->model, &self->source, self->settings.seed, err))
        return blame(err, "run.model");
    if (!state_restore(&self->state, json_get_text(start, "checkpoint"), &same_optimizer, err))
        return blame(err, branch ? "run.from" : "");
    if (is_lead && !same_optimizer)
        event_warn(self->stage,
                   "the checkpoint was trained with another optimizer or head, so the optimizer's state starts afresh");
    if (is_lead && !branch && run->steps != self->steps)
        warn_of_new_length(self);
    if (branch || run->steps != self->steps)
        run->told_to_finish = 0;
    if (branch) { /* it keeps its own record, perhaps on other data */
        run->patience = (patience_count){.best_loss = NAN};
        run->best_loss = NAN;
        run->valid_step = run->test_step = -1;
        json_object_clear(run->task_losses);
        json_decref(run->swarm);
        run->swarm = NULL;
    }
    return true;
}

static bool prepare_training(trainer *self, error *err) {
    float *shared;
    if (!reducer_prepare(&self->reducer, self->engine, &shared, err))
        return false;
    engine_prepare_training(self->engine, &self->settings.optimizer, shared);
    state_init(&self->state, self->engine->model);
    const json_t *start = stage_fact(self->stage, "start");
    if (!(json_get_text(start, "checkpoint") ? restore(self, start, err)
                                             : load_initial_weights(self, self->engine->model, err)))
        return false;
    run_state *run = &self->state.run;
    const device *on = self->engine->device;
    run->steps = self->steps;
    run->gpu_pass_tokens = on->traits.has_own_memory ? self->pass_tokens : 0;
    trainer_record_norm_groups(self);
    if (on->settings.precision.scales_loss)
        loss_scale_settle(&self->settings.loss_scale, &run->scaling);
    else
        run->scaling = (loss_scale){0};
    return snapshots_new(self->stage, &self->state, trainer_wants_long_ring(self), &self->snapshots, err);
}

/* A checkpoint of every weight stands in for the base, which is then not read. */
static bool check_base(trainer *self, bool training, error *err) {
    const bool is_unread =
        training && self->adapter.kind == ADAPTER_NONE && json_get_text(stage_fact(self->stage, "start"), "checkpoint");
    const model_spec spec = spec_of(self);
    return is_unread || model_check_base(&spec, &self->source, err) || blame(err, "run.model");
}

bool trainer_load_state(trainer *self, bool training, error *err) {
    const model_spec spec = spec_of(self);
    frozen_home frozen;
    if (!check_base(self, training, err) || !trainer_check_fit(self, err) || !place_frozen_weights(self, &frozen, err))
        return false;
    stage_progress(self->stage, 0, "loading the weights");
    self->placement.device->limit_bytes = self->placement.limit_bytes;
    self->engine = engine_new(&spec, plan_objective(&self->plan_inputs), self->placement.device,
                              plan_capacity(&self->plan_inputs), plan_sample_positions(&self->plan_inputs), frozen);
    self->engine->tape.keeps_results = self->plan_inputs.keeps_results;
    engine_connect(self->engine, self->layout.replicas, self->layout.tensor_group, training);
    return training ? prepare_training(self, err) : load_initial_weights(self, self->engine->model, err);
}
