#include "startup.h"

#include "models/adapters/first_values.h"
#include "nn/optim/square_root_rule.h"
#include "stages/trainer/loop/patience.h"
#include "stages/trainer/loop/scoring.h"
#include "stages/trainer/swarm/swarm_client.h"
#include "wire/events.h"
#include "wire/prompts.h"

static void warn_of_idle_settings(trainer *self) {
    const optimizer_settings *optimizer = &self->settings.optimizer;
    text_list idle = optimizer_idle_keys(optimizer);
    EACH (key, &idle)
        event_warn(self->stage, "trainer.%s has no effect on optimizer = %s", *key, optimizer_rule_of(optimizer)->name);
    text_list_free(&idle);
    const precision_policy precision = self->placement.device->settings.precision;
    if (!precision.scales_loss && loss_scale_is_changed(&self->settings.loss_scale))
        event_warn(self->stage, "the loss scale's keys have no effect on precision = %s", precision_name(precision));
}

static bool scale_to_batch(trainer *self, error *err) {
    trainer_settings *settings = &self->settings;
    const int64_t batch = swarm_client_step_rows(self, json_get_integer(self->feed.schema.data, "batch", 0));
    if (settings->base_batch == OPTION_UNSET)
        return true;
    if (batch < 1)
        return fail_key(err, "base_batch", "needs a loader that gives `batch` in its fact `data`");
    return square_root_rule_apply(batch, settings->base_batch, &settings->optimizer, &settings->schedule, err);
}

bool trainer_prepare_model(trainer *self, bool training, error *err) {
    trainer_settings *settings = &self->settings;
    if (!trainer_open_model(self, err) || (prompts_are_wanted(self->stage) && !scoring_check(self, err)) ||
        !architecture_check_split(&self->architecture, settings->layout.tensor_parallel, err) ||
        !placement_open(self->stage, &settings->placement, &settings->layout, &self->placement, err))
        return false;
    if (!model_check_device(&self->architecture, self->placement.device, err))
        return blame(err, "run.device");
    if (!layout_open(&self->layout, self->stage, &settings->layout, self->placement.device,
                     training && self->architecture.has.batch_norm, err))
        return false;
    swarm_client_read_settings(self);
    if (!trainer_choose_pass_size(self, training, err))
        return false;
    trainer_publish_model(self);
    return true;
}

static bool resolve_intervals(trainer *self, error *err) {
    const json_t *saving = stage_fact(self->stage, "saving");
    const char *every = json_get_text(saving, "every");
    trainer_resolve_validation(self);
    if (!patience_check(self, err))
        return false;
    self->evaluating.every = self->settings.eval_every;
    self->inspecting.every = self->settings.inspect_every;
    self->profiling.asked.every = self->settings.profile_every;
    self->saves_at_end = !json_get_flag(saving, "not_at_end");
    return !every || interval_parse(every, &self->saving.every) ||
           fail(err, ERR_INPUT, "the checkpointer's fact `saving` has no valid interval");
}

/* The part that depends on the other stages' facts. */
static bool prepare_run(trainer *self, bool training, error *err) {
    if (training && self->layout.is_lead)
        warn_of_idle_settings(self);
    if (!trainer_read_dataset(self, err) || !trainer_open_samples(self, err) || !resolve_intervals(self, err) ||
        (training && !(trainer_resolve_schedule(self, err) && scale_to_batch(self, err))))
        return false;
    if (!trainer_choose_layout(self, training, err))
        return false;
    self->averager_client = averager_client_new(self->stage);
    return swarm_client_check(self, err) && (!training || trainer_check_norm_groups(self, err)) &&
           reducer_init(&self->reducer, &self->layout, &self->averager_client, (reduce_route)self->settings.reduce,
                        &self->placement, err) &&
           (!training || snapshots_check(self->stage, &self->model_layout, err));
}

/* After go, when all trainers are there. */
static bool connect_trainers(trainer *self, error *err) {
    if (!layout_bridge_hosts(&self->layout, &self->averager_client, err) ||
        (self->reducer.process_groups_use_nccl && !layout_use_nccl(&self->layout, self->reducer.shares_gpu, err)))
        return false;
    engine_gather_weights(self->engine);
    if (self->adapter.dora && !self->adapter.config && !json_get_text(stage_fact(self->stage, "start"), "checkpoint")) {
        first_values_measure_magnitudes(self->engine->model, &self->engine->tape);
        engine_gather_weights(self->engine);
    }
    layout_take_waited_seconds(&self->layout); /* this wait belongs to no step */
    return true;
}

static bool has_nothing_to_compute(stage *owner) {
    return stage_command_is(owner, "data") ||
           (stage_command_is(owner, "run") && json_get_flag(stage_fact(owner, "start"), "finished"));
}

bool trainer_start(trainer *self, error *err) {
    stage *owner = self->stage;
    const trainer_settings *settings = &self->settings;
    const bool training = !stage_command_is(owner, "eval");
    if (!trainer_prepare_model(self, training, err))
        return false;
    if (has_nothing_to_compute(owner)) {
        if (!trainer_resolve_schedule(self, err)) /* a finished run's identity is checked too */
            return false;
        const model_tuning tuning = trainer_tuning(self, NULL);
        trainer_publish_export(self, &tuning);
        stage_ready(owner, NULL); /* no go follows */
    }
    if (!prepare_run(self, training, err))
        return false;
    trainer_publish_export(self, &self->tuning);
    if (stage_command_is(owner, "check"))
        return trainer_report_plan(self, err);
    if (!trainer_load_state(self, training, err) ||
        !remote_connect(&self->remote, owner, &settings->remote, &self->source, settings->seed, self->engine, err))
        return false;
    stage_ready(owner, NULL);
    return connect_trainers(self, err);
}
