#include "advice.h"

#include "models/adapters/apply.h"
#include "savings.h"

/* The remedies that have been found. A remedy is named only if its memory plan fits. */
typedef struct {
    const placement *where;
    bool through_host;
    buffer text;
} advice;

static bool fits_device(const advice *self, const memory_plan *plan) {
    return fit_device_bytes(plan, self->where) <= fit_device_room(self->where);
}

/* A plan for a GPU that is not here is for another machine, so this machine's memory does not count. */
static bool fits_host(const advice *self, const plan_inputs *inputs, const memory_plan *plan) {
    return self->where->device->counting || fit_host_bytes(inputs, plan, self->through_host) <= memory_total_bytes();
}

/* The leanest plan settles most cases. But it offloads more than a run would, which the host may not hold. */
static bool helps(const advice *self, const plan_inputs *inputs) {
    plan_inputs lean = savings_at_most(*inputs, ALL_SAVINGS);
    memory_plan plan = plan_memory(&lean);
    if (fits_device(self, &plan) && !fits_host(self, &lean, &plan) && plan.offloaded_bytes &&
        fit_savings(&lean, self->where, NULL))
        plan = plan_memory(&lean);
    return fits_device(self, &plan) && fits_host(self, &lean, &plan);
}

static bool offer(advice *self, const plan_inputs *inputs, const char *keys, const char *more_keys) {
    const bool enough = helps(self, inputs);
    if (enough)
        buffer_print(&self->text, "%s%s%s", self->text.count ? ", or " : "", keys, more_keys);
    return enough;
}

/* Returns whether a smaller micro-batch is enough. */
static bool offer_smaller_passes(advice *self, plan_inputs inputs) {
    while (inputs.rows > 1 && !helps(self, &inputs))
        inputs.rows = inputs.rows * 3 / 4;
    if (offer(self, &inputs, path_format("loader.micro_batch=%" PRId64, inputs.rows).text, ""))
        return true;
    if (self->where->resumes)
        return false;
    while (inputs.row_tokens >= 128 && !helps(self, &inputs))
        inputs.row_tokens /= 2;
    offer(self, &inputs, path_format("loader.micro_batch=1 loader.seq_len=%" PRId64, inputs.row_tokens).text,
          " loader.too_long=skip (which leaves out every longer record)");
    return false;
}

/* Offers the mildest sharding that fits: a higher ZeRO stage, and then more offload on top of it. */
static bool offer_less_state(advice *self, plan_inputs inputs, const char *more_keys) {
    sharding *state = &inputs.shape.sharding;
    file_path zero = {""};
    const bool may_shard = !inputs.optimizer || !optimizer_rule_of(inputs.optimizer)->needs_whole_matrices;
    while (may_shard && state->replica.size > 1 && state->zero < 3 && self->where->sharers == 1) {
        zero = path_format("trainer.zero=%d", ++state->zero);
        if (offer(self, &inputs, zero.text, more_keys))
            return true;
    }
    plan_inputs spread = inputs;
    spread.shape = layout_across(inputs.shape);
    spread.shape.sharding.zero = 3;
    if (may_shard && inputs.shape.hosts > 1 && !inputs.shape.across &&
        offer(self, &spread, "trainer.zero=3 run.shard_across_hosts=true", more_keys))
        return true;
    if (saving_is_in(inputs.open, SAVING_OFFLOAD) || !(self->where->device->traits.has_own_memory || state->offload))
        return false; /* on a CPU it would only move bytes from one count to another */
    const char *whole = state->offload_blocks ? " trainer.offload_blocks=all" : "";
    state->offload -= state->offload_blocks > 0;
    state->offload_blocks = 0;
    while (state->offload < OFFLOAD_ALL) {
        const char *level = ++state->offload == OFFLOAD_ALL ? "all" : "optimizer";
        if (offer(self, &inputs,
                  path_format("%s%strainer.offload=%s%s", zero.text, *zero.text ? " " : "", level, whole).text,
                  more_keys))
            return true;
    }
    return false;
}

static void offer_layouts(advice *self, plan_inputs inputs, const char *pass_keys) {
    if (inputs.layers_are_remote)
        return;
    plan_inputs recomputed = inputs;
    recomputed.shape.savings.recomputed_layers = ALL_LAYERS;
    const int64_t layers = inputs.shape.savings.recomputed_layers;
    const char *keys = layers ? "trainer.recompute_layers=all" : "trainer.recompute=true";
    const bool may_recompute =
        inputs.optimizer && !saving_is_in(inputs.open, SAVING_RECOMPUTE) && layers < inputs.architecture->layers;
    const bool enough = may_recompute && offer(self, &recomputed, keys, pass_keys);
    if (!offer_less_state(self, inputs, pass_keys) && may_recompute && !enough)
        offer_less_state(self, recomputed, path_format(" %s%s", keys, pass_keys).text);
}

/* Offers `keys`, which change the maths. `inputs` already has their effect. */
static void offer_variant(advice *self, plan_inputs inputs, const char *keys, const char *pass_keys,
                          bool with_layouts) {
    if (!offer(self, &inputs, keys, pass_keys) && with_layouts)
        offer_layouts(self, inputs, path_format(" %s%s", keys, pass_keys).text);
}

/* `narrow` gets the same settings with moments of 8 bits, if the rule is AdamW. */
static bool narrow_moments(const plan_inputs *inputs, optimizer_settings *narrow) {
    if (!inputs->optimizer || !text_equal(optimizer_rule_of(inputs->optimizer)->name, "adamw"))
        return false;
    *narrow = *inputs->optimizer;
    while (!text_equal(optimizer_rule_of(narrow)->name, "adamw8bit"))
        narrow->rule++;
    return true;
}

static void offer_narrow_moments(advice *self, plan_inputs inputs, const char *pass_keys, bool with_layouts) {
    optimizer_settings narrow;
    if (!narrow_moments(&inputs, &narrow))
        return;
    inputs.optimizer = &narrow;
    offer_variant(self, inputs, "trainer.optimizer=adamw8bit", pass_keys, with_layouts);
}

/* Files with MXFP4 experts have their other layers in floats. */
static bool is_in_four_bits(const frozen_home *frozen) {
    const char *name;
    const json_t *type;
    json_object_foreach ((json_t *)frozen->quantized_views, name, type)
        if (!text_equal(json_string_value(type), dtype_name(DTYPE_MXFP4)))
            return true;
    return frozen->to_nf4;
}

static void offer_quantized(advice *self, plan_inputs inputs, const char *keys, const char *pass_keys,
                            bool with_layouts) {
    if (is_in_four_bits(&inputs.frozen) || !inputs.architecture->has.linear_modules)
        return;
    inputs.frozen.to_nf4 = true;
    offer_variant(self, inputs, keys, pass_keys, with_layouts);
}

/* Offers 16 bits, adamw8bit, a 4-bit base and LoRA. If nothing milder fits, each comes with the layout that it needs.
 */
static void offer_other_maths(advice *self, plan_inputs inputs, const char *pass_keys) {
    const size_t milder = self->text.count;
    const bool may_narrow =
        self->where->device->traits.stores_narrow_activations && !precision_is_mixed(inputs.device.precision);
    plan_inputs narrow = inputs;
    narrow.device.precision = precision_of(self->where->device->traits.lacks_bf16 ? PRECISION_FP16 : PRECISION_BF16);
    const file_path narrow_key = path_format("trainer.precision=%s", precision_name(narrow.device.precision));
    if (may_narrow)
        offer_variant(self, narrow, narrow_key.text, pass_keys, !milder);
    offer_narrow_moments(self, inputs, pass_keys, !milder);
    if (!inputs.optimizer || inputs.tuning.adapter.kind != ADAPTER_NONE) {
        offer_quantized(self, inputs, "trainer.quantize=nf4", pass_keys, !milder);
        return;
    }
    if (!adapter_kind_suits(ADAPTER_LORA, inputs.architecture))
        return;
    inputs.tuning.adapter = (adapter_settings){ADAPTER_LORA, 8, 16, .targets = {(char *[]){ADAPTER_ALL_LINEAR}, 1, 1}};
    narrow.tuning = inputs.tuning;
    offer_variant(self, inputs, "trainer.tune=lora", pass_keys, !milder);
    if (may_narrow && !self->text.count)
        offer_variant(self, narrow, path_format("trainer.tune=lora %s", narrow_key.text).text, pass_keys, true);
    if (!self->text.count)
        offer_quantized(self, inputs, "trainer.tune=lora trainer.quantize=nf4", pass_keys, true);
}

/* A user who gives device_memory on a machine without a GPU probably has one in mind. */
static void offer_gpu(advice *self, plan_inputs inputs, const char *pass_keys) {
    const placement *here = self->where;
    inputs.device = settings_on_gpu(inputs.device, PRECISION_CHOICE_AUTO);
    const placement there = {device_open_counting(inputs.device), .sharers = 1, .limit_bytes = here->limit_bytes};
    self->where = &there;
    if (saving_is_in(inputs.open, SAVING_EMBEDDING)) /* so offload is left to the plan too, and has a use there */
        inputs.open |= saving_alone(SAVING_OFFLOAD) | saving_alone(SAVING_INPUTS);
    offer_variant(self, inputs, "run.device=cuda trainer.precision=bf16", pass_keys, true);
    self->where = here;
    device_free(there.device);
}

bool advice_add(plan_inputs inputs, const placement *where, bool through_host, error *err) {
    advice found = {where, .through_host = through_host};
    const char *pass_keys = "";
    if (!offer_smaller_passes(&found, inputs) && inputs.rows > 1) {
        inputs.rows = 1;
        pass_keys = " loader.micro_batch=1";
    }
    offer_layouts(&found, inputs, pass_keys);
    if (!where->resumes)
        offer_other_maths(&found, inputs, pass_keys);
    if (where->might_plan_for_gpu && !where->resumes)
        offer_gpu(&found, inputs, pass_keys);
    const error begun = *err;
    error_set(err, ERR_INPUT, "%s; %s%s", begun.text,
              found.text.count ? "it fits with "
                               : "no setting that this run can change makes it fit with rows this long",
              found.text.count ? found.text.items : "");
    free(found.text.items);
    return false;
}
