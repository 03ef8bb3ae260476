/* From the options and the machine to a layout that fits. */
#include "formats/run/checkpoint.h"
#include "stages/trainer/startup/startup.h"
#include "wire/events.h"

/* What the run that is resumed chose for its GPU; else 0. */
static int64_t earlier_choice(trainer *self, const char *name) {
    const json_t *start = self->placement.device->traits.has_own_memory ? stage_fact(self->stage, "start") : NULL;
    json_t *index = NULL;
    error ignored; /* restoring the checkpoint will report it */
    if (json_get_text(start, "checkpoint") && !json_get_flag(start, "branch"))
        checkpoint_read_index(json_get_text(start, "checkpoint"), &index, &ignored);
    int64_t chosen = json_get_integer(json_object_get(index, "state"), name, 0);
    json_decref(index);
    return chosen;
}

static bool plans_offload(const trainer *self) {
    return self->settings.layout.offload == OFFLOAD_AUTO;
}

/* With the layout that the options give, and no rows yet. */
static plan_inputs inputs_for(const trainer *self, model_tuning tuning, bool training) {
    return (plan_inputs){&self->architecture,
                         tuning,
                         self->placement.device->settings,
                         frozen_base_home(&self->source, &self->architecture),
                         training ? &self->settings.optimizer : NULL,
                         .shape = self->layout.shape,
                         .layers_are_remote = self->settings.remote.endpoints.count > 0,
                         .samples = self->samples.shape};
}

void trainer_choose_pass_size(trainer *self, bool training) {
    self->pass_tokens = fit_pass_tokens(inputs_for(self, trainer_tuning(self, NULL), training), &self->placement,
                                        earlier_choice(self, "gpu_pass_tokens"), plans_offload(self));
}

/* GPUs differ in their free memory, so all trainers take the highest rung that any of them needs. Free memory also
 * differs from start to start, so a resumed run offloads at least as much as it did. */
static sharding choose_offload(trainer *self, const plan_inputs *inputs) {
    const placement *where = &self->placement;
    const int64_t earlier = where->limit_bytes ? 0 : earlier_choice(self, "gpu_offload_rung");
    const int64_t rung = layout_greatest(&self->layout, fit_offload_rung(*inputs, where, earlier));
    self->gpu_offload_rung = where->device->traits.has_own_memory && !where->limit_bytes ? rung : 0;
    return fit_offload_at(inputs, rung);
}

void trainer_choose_layout(trainer *self, bool training) {
    plan_inputs inputs = inputs_for(self, self->tuning, training);
    inputs.rows = self->micro_rows;
    inputs.row_tokens = self->feed.schema.longest_row;
    inputs.image_size = self->feed.schema.image_size;
    layout_settle(&self->layout, &self->settings.layout,
                  plans_offload(self) ? choose_offload(self, &inputs) : inputs.shape.sharding);
    inputs.shape = self->layout.shape;
    inputs.keeps_results = fit_keeps_results(inputs, &self->placement);
    self->plan_inputs = inputs;
    self->model_layout = plan_model_layout(&inputs);
    const bool is_sharded = inputs.shape.tensor.size > 1 || inputs.shape.sharding.zero > 0;
    if (is_sharded && self->placement.sharers > 1 && self->layout.is_lead)
        event_warn(self->stage, "%d processes share a GPU, so sharding among them saves none of its memory",
                   self->placement.sharers);
}

/* The loader makes the passes of a step equally long. So if a pass takes over half of pass_tokens, that limit is what
 * decided its length. */
static void warn_of_shorter_passes(trainer *self) {
    const int64_t earlier = earlier_choice(self, "gpu_pass_tokens"),
                  taken = self->plan_inputs.rows * self->plan_inputs.row_tokens;
    if (self->pass_tokens < earlier && 2 * taken > self->pass_tokens && self->layout.is_lead)
        event_warn(self->stage,
                   "the GPU has less room than before, so micro_batch = auto goes by %" PRId64 " %s, not %" PRId64
                   "; with shorter passes the run goes on the same up to rounding, but not bit for bit",
                   self->pass_tokens, self->architecture.input == INPUT_PIXELS ? "images" : "tokens", earlier);
}

bool trainer_check_fit(trainer *self, error *err) {
    const placement *where = &self->placement;
    const bool device_fits = fit_check_device(&self->plan_inputs, where, err);
    if (device_fits && fit_check_host(&self->plan_inputs, where, self->reducer.route == ROUTE_HOST, err)) {
        warn_of_shorter_passes(self);
        return true;
    }
    /* `check` may be planning for another machine, so it only warns, unless device_memory gave that machine's size. */
    if (!stage_command_is(self->stage, "check") || (!device_fits && where->limit_bytes))
        return false;
    if (self->layout.is_lead)
        event_warn(self->stage, "%s", err->text);
    return true;
}

json_t *trainer_describe_plan(const trainer *self) {
    const memory_plan plan = plan_memory(&self->plan_inputs);
    const int64_t host_bytes =
        fit_host_bytes(&self->plan_inputs, &plan, self->reducer.route == ROUTE_HOST) +
        (self->saving.every.unit == EVERY_NEVER ? 0 : plan.state_bytes / layout_sharing_hosts(&self->layout.shape));
    json_t *active = self->architecture.has.experts ? json_integer(plan.active_parameters) : NULL;
    json_t *report = json_build("{sI so* sI sI sI sI}", "parameters", plan.parameters, "active_parameters", active,
                                "trainable", plan.trainable, "device_bytes", plan.device_bytes, "host_bytes",
                                host_bytes, "checkpoint_bytes", plan.state_bytes);
    const sharding *state = &self->layout.shape.sharding;
    const device *on = self->placement.device;
    json_object_update_new(
        report, json_build("{ss ss}", "device", on->traits.name, "precision", precision_name(on->settings.precision)));
    if (on->traits.has_own_memory)
        json_object_set_new(report, "remakes", json_boolean(!self->plan_inputs.keeps_results));
    if (plans_offload(self))
        json_object_update_new(report,
                               json_build("{ss so*}", "offload", layout_offload_name(state->offload), "offload_blocks",
                                          state->offload_blocks ? json_integer(state->offload_blocks) : NULL));
    if (plan.offloaded_bytes)
        json_object_set_new(report, "offloaded_bytes", json_integer(plan.offloaded_bytes));
    if (self->placement.limit_bytes)
        json_object_update_new(
            report, json_build("{sI sb}", "spare_bytes",
                               self->placement.limit_bytes - fit_device_bytes(&plan, &self->placement), "fits", true));
    return report;
}
