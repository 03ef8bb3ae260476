#include "models/model.h"

#include "models/adapters/apply.h"
#include "models/adapters/first_values.h"
#include "models/quantization.h"

bool model_check_device(const model_architecture *architecture, const device *on, error *err) {
    if (architecture->linear_key_heads && on->traits.lacks_delta_rule)
        return fail(err, ERR_INPUT,
                    "the model has DeltaNet layers, which this %s runs only with precision = fp16; the CPU takes any",
                    on->traits.label);
    if (!on->traits.widest_head || architecture->head_width <= on->traits.widest_head)
        return true;
    const bool fits_in_16_bits = architecture->head_width <= device_traits_of(on->settings.table)->widest_head;
    return fail(err, ERR_INPUT,
                "the model's attention heads are %" PRId64 " wide, and %s %s takes up to %" PRId64
                "%s; the CPU takes any",
                architecture->head_width, fits_in_16_bits ? "this" : "a", on->traits.label, on->traits.widest_head,
                fits_in_16_bits ? " unless precision = fp16" : "");
}

ragged_capacity model_capacity(const model_architecture *architecture, ragged_capacity sizes) {
    sizes.for_encoder = architecture->is_encoder || architecture->image_size; /* a vision transformer is one too */
    sizes.weighs_targets |= architecture->is_encoder; /* so that fillers add nothing to its head's bias */
    sizes.first_position = architecture->first_position;
    return sizes;
}

int64_t model_outputs(const model *self) {
    return tuning_outputs(self->architecture, &self->tuning);
}

const tensor_view *model_view_of(const model *self, const parameter *owner) {
    const tensor_view *view = self->parameters.views.items;
    while (view->owner != owner)
        view++;
    return view;
}

static int64_t whole_elements(const parameter *self) {
    return self ? self->whole_rows * MAX(self->whole_columns, 1) : 0;
}

static int64_t grouped_elements(const grouped_linear *self) {
    return whole_elements(self->weight) + whole_elements(self->bias) + whole_elements(self->lora_a) +
           whole_elements(self->lora_b);
}

int64_t model_active_parameters(const model *self) {
    int64_t count = parameters_count(&self->parameters, true);
    EACH (layer, &self->experts)
        count -= (grouped_elements(&layer->mlps->gate_up) + grouped_elements(&layer->mlps->down)) / layer->count *
                 (layer->count - layer->top_k);
    return count;
}

static void give_away_blocks(model *self) {
    const layer_range served = self->layout.served;
    if (self->layout.layers_are_remote)
        blocks_give_away(&self->blocks, self->first_layer, self->first_layer + (size_t)self->architecture->layers);
    if (served.end) {
        blocks_give_away(&self->blocks, 0, self->first_layer + (size_t)served.first);
        blocks_give_away(&self->blocks, self->first_layer + (size_t)served.end, self->blocks.count);
    }
}

static void apply_savings(model *self, const memory_savings *savings) {
    for (int64_t layer = 0; layer < MIN(self->architecture->layers, savings->recomputed_layers); layer++) {
        block *each = &self->blocks.items[self->first_layer + (size_t)layer];
        each->recomputed = true;
        each->offloads_input = layer < savings->offloaded_inputs;
    }
    const bool must_load = savings->embedding == TABLE_IN_FILES && first_values_need_embedding(self);
    blocks_move_tables(&self->blocks, must_load ? TABLE_ON_HOST : savings->embedding);
}

bool model_moves_activations(const model *self) {
    return self->layout.savings.offloaded_inputs > 0 || self->layout.savings.embedding != TABLE_ON_DEVICE;
}

static void name_views_as_on_disk(model *self) {
    EACH (view, &self->parameters.views) {
        free(view->name);
        view->name = text_copy(wrapper_name_on_disk(self->architecture->wrapper, view->base_name).text);
    }
}

model *model_new(const model_spec *spec, device *on, int64_t positions, frozen_home frozen) {
    const model_architecture *architecture = spec->architecture;
    const model_layout *layout = &spec->layout;
    model *self = NEW(model);
    *self = (model){architecture, spec->tuning, *layout,
                    .parameters = {.device = on, .place = layout->tensor, .sharding = layout->sharding}};
    architecture->family->build(self, positions);
    if (architecture->wrapper)
        name_views_as_on_disk(self);
    adapter_apply(self);
    apply_savings(self, &layout->savings);
    give_away_blocks(self);
    blocks_settle_groups(&self->blocks, &layout->sharding);
    if (architecture->has.convolutions) /* their kernels read filters only in the precision's type */
        frozen.type = DTYPE_F32;
    quantization_apply(self, &frozen);
    parameters_place(&self->parameters, frozen);
    return self;
}

model *model_outline(const model_spec *spec) {
    device *counter = device_open_counting((device_settings){.table = "ref"});
    model *self = model_new(spec, counter, 1, (frozen_home){0});
    self->own_device = counter;
    return self;
}

void model_free(model *self) {
    EACH (each, &self->blocks) {
        host_input_free(&each->input, self->parameters.device);
        free(each->weights);
    }
    EACH (each, &self->modules)
        free(each->name);
    for (token_table which = 0; which < TABLES; which++)
        free(self->tables[which].name);
    EACH (each, &self->dora_layers)
        free(*each);
    free(self->dora_layers.items);
    free(self->copies.items);
    EACH (name, &self->unused_names)
        free(*name);
    free(self->unused_names.items);
    free(self->carried.items);
    EACH (each, &self->experts)
        free(each->name);
    free(self->experts.items);
    block_sums_free(&self->sums);
    free(self->blocks.items);
    free(self->modules.items);
    parameters_free(&self->parameters);
    device_free(self->own_device);
    free(self);
}
