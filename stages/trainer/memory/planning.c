/* From the options and the machine to a layout that fits. */
#include "formats/run/checkpoint.h"
#include "saving_keys.h"
#include "savings.h"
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

/* Offloaded state takes the gradients away from the averager. */
static bool averager_allows_offload(const trainer *self) {
    const json_t *averaging = stage_fact(self->stage, "averaging");
    const bool is_alone = self->stage->processes * self->stage->hosts == 1;
    return !self->swarm && !json_get_flag(averaging, "changes_gradients") &&
           (is_alone || json_get_flag(averaging, "shares"));
}

/* A CPU's host has no other memory, so offload lowers only the count that device_memory bounds. That rehearses a GPU's
 * run, which is for those who write offload = auto, and for their resumes. */
static bool offload_has_a_use(const trainer *self) {
    const layout_settings *given = &self->settings.layout;
    const bool goes_on =
        given->offload_inputs > 0 || (given->offload != OFFLOAD_NONE && given->offload != OFFLOAD_AUTO);
    return self->placement.device->traits.has_own_memory ||
           (self->placement.limit_bytes && (stage_is_written(self->stage, "offload") || goes_on));
}

static saving_set possible_savings(const trainer *self, bool training) {
    if (self->settings.remote.endpoints.count)
        return 0;
    saving_set possible = ALL_SAVINGS;
    if (!training)
        possible &= ~(saving_alone(SAVING_RECOMPUTE) | saving_alone(SAVING_INPUTS));
    if (!offload_has_a_use(self))
        possible &= ~(saving_alone(SAVING_INPUTS) | saving_alone(SAVING_OFFLOAD));
    if (saving_is_in(possible, SAVING_OFFLOAD) && !averager_allows_offload(self))
        possible &= ~saving_alone(SAVING_OFFLOAD);
    return possible;
}

/* With the savings that the options give, and no rows yet. */
static bool read_inputs(const trainer *self, model_tuning tuning, bool training, plan_inputs *out, error *err) {
    *out = (plan_inputs){&self->architecture,
                         tuning,
                         self->placement.device->settings,
                         frozen_base_home(&self->source, &self->architecture),
                         training ? &self->settings.optimizer : NULL,
                         .shape = self->layout.shape,
                         .layers_are_remote = self->settings.remote.endpoints.count > 0,
                         .samples = self->samples.shape};
    return saving_keys_read(self->stage, possible_savings(self, training), out, err);
}

/* Gives the plan of a resumed run's last start. Only the savings that change no bit stay open in it. */
static bool recall_plan(const trainer *self, const plan_inputs *inputs, plan_inputs *kept) {
    *kept = *inputs;
    const bool recalls = self->placement.resumes && inputs->open && saving_keys_recall(self->stage, kept);
    kept->open &= ~(saving_alone(SAVING_CHUNKS) | saving_alone(SAVING_OFFLOAD));
    return recalls;
}

bool trainer_choose_pass_size(trainer *self, bool training, error *err) {
    const int64_t earlier = earlier_choice(self, "gpu_pass_tokens");
    plan_inputs inputs, kept;
    if (!read_inputs(self, trainer_tuning(self, NULL), training, &inputs, err))
        return false;
    const bool stays = earlier && recall_plan(self, &inputs, &kept) &&
                       fit_pass_is_possible(savings_at_most(kept, ALL_SAVINGS), &self->placement, earlier);
    self->pass_tokens = stays ? earlier : fit_pass_tokens(inputs, &self->placement, earlier);
    return true;
}

static bool have_same_bits(const layout_shape *a, const layout_shape *b) {
    return a->savings.chunk_tokens == b->savings.chunk_tokens && a->sharding.offload == b->sharding.offload &&
           a->sharding.offload_blocks == b->sharding.offload_blocks;
}

/* A resumed run keeps its plan if that still fits, or else its bits if it can. */
static void choose_savings(trainer *self, plan_inputs *inputs) {
    const placement *where = &self->placement;
    layout *ranks = where->device->gpu ? &self->layout : NULL;
    plan_inputs kept;
    const bool recalls = recall_plan(self, inputs, &kept);
    if (recalls && (fit_as_is(&kept, where, ranks) || fit_savings(&kept, where, ranks)))
        inputs->shape = kept.shape;
    else if (fit_savings(inputs, where, ranks) && recalls && !have_same_bits(&inputs->shape, &kept.shape) &&
             self->layout.is_lead)
        event_warn(self->stage, "the run's memory plan no longer fits, so it takes another; it goes on the same up to "
                                "rounding, but not bit for bit");
}

static bool check_embedding(const trainer *self, plan_inputs *inputs, error *err) {
    table_home *home = &inputs->shape.savings.embedding;
    if (*home == TABLE_ON_DEVICE)
        return true;
    *home = plan_memory(inputs).embedding;
    return *home != TABLE_ON_DEVICE || !saving_key_is_given(self->stage, "offload_embedding") ||
           fail_key(err, "offload_embedding",
                    "needs a table of tokens that is frozen, has no LoRA, and that the head is not tied to");
}

static void warn_of_layout(trainer *self, const plan_inputs *inputs) {
    const sharding *state = &inputs->shape.sharding;
    const int sharers = self->placement.sharers;
    if (sharers > 1 && (inputs->shape.tensor.size > 1 || state->zero > 0))
        event_warn(self->stage, "%d processes share a GPU, so sharding among them saves none of its memory", sharers);
    const bool may_shard = sharers == 1 && state->replica.size > 1 && state->zero < 3 &&
                           !(inputs->optimizer && optimizer_rule_of(inputs->optimizer)->needs_whole_matrices);
    if (may_shard && state->offload && saving_is_in(inputs->open, SAVING_OFFLOAD))
        event_warn(self->stage, "the run offloads state in order to fit; a higher trainer.zero shares state out among "
                                "the replicas, which is usually faster");
}

bool trainer_choose_layout(trainer *self, bool training, error *err) {
    plan_inputs inputs;
    if (!read_inputs(self, self->tuning, training, &inputs, err))
        return false;
    inputs.rows = self->micro_rows;
    inputs.row_tokens = self->feed.schema.longest_row;
    inputs.image_size = self->feed.schema.image_size;
    if (inputs.open)
        choose_savings(self, &inputs);
    if (!check_embedding(self, &inputs, err) ||
        !layout_settle(&self->layout, &inputs.shape, self->placement.device, err))
        return false;
    saving_keys_resolve(self->stage, &inputs);
    inputs.keeps_results = fit_keeps_results(inputs, &self->placement);
    self->plan_inputs = inputs;
    self->model_layout = plan_model_layout(&inputs);
    if (self->layout.is_lead)
        warn_of_layout(self, &inputs);
    return true;
}

/* On a CPU the ring takes the same memory as the model, so a run that is held to a limit does without. */
bool trainer_wants_long_ring(const trainer *self) {
    const placement *where = &self->placement;
    return where->device->traits.has_own_memory ? self->saving.every.unit != EVERY_NEVER : !where->limit_bytes;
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

static json_t *count_if(int64_t count) {
    return count ? json_integer(count) : NULL;
}

json_t *trainer_describe_savings(const trainer *self) {
    const layout_shape *shape = &self->layout.shape;
    const memory_savings *savings = &shape->savings;
    const int64_t layers = self->architecture.layers;
    const file_path line = savings_describe(&self->plan_inputs);
    return json_build("{ss* so* so* so* so*}", "plan", *line.text ? line.text : NULL, "recompute_layers",
                      count_if(MIN(savings->recomputed_layers, layers)), "chunk_tokens",
                      count_if(savings->chunk_tokens), "offload_inputs",
                      count_if(MIN(savings->offloaded_inputs, layers)), "offload_blocks",
                      count_if(shape->sharding.offload_blocks));
}

static int64_t snapshot_bytes(const trainer *self, const memory_plan *plan) {
    const int64_t whole = plan->state_bytes / layout_sharing_hosts(&self->layout.shape);
    return self->saving.every.unit == EVERY_NEVER ? 0
           : trainer_wants_long_ring(self)        ? whole
                                                  : MIN(whole, SHORT_RING_BYTES);
}

json_t *trainer_describe_plan(const trainer *self) {
    const memory_plan plan = plan_memory(&self->plan_inputs);
    const int64_t host_bytes =
        fit_host_bytes(&self->plan_inputs, &plan, self->reducer.route == ROUTE_HOST) + snapshot_bytes(self, &plan);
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
    json_object_update_new(report, json_build("{sb ss}", "recompute", self->layout.shape.savings.recomputed_layers > 0,
                                              "offload", layout_offload_name(state->offload)));
    json_object_update_new(report, trainer_describe_savings(self));
    if (plan.offloaded_bytes)
        json_object_set_new(report, "offloaded_bytes", json_integer(plan.offloaded_bytes));
    if (self->placement.limit_bytes)
        json_object_update_new(
            report, json_build("{sI sb}", "spare_bytes",
                               self->placement.limit_bytes - fit_device_bytes(&plan, &self->placement), "fits", true));
    return report;
}
