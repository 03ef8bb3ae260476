#include "plan.h"

model_layout plan_model_layout(const plan_inputs *inputs) {
    const layout_shape *shape = &inputs->shape;
    return (model_layout){shape->tensor, shape->sharding, shape->savings,
                          .layers_are_remote = inputs->layers_are_remote};
}

const objective *plan_objective(const plan_inputs *inputs) {
    return objective_choose((learning_problem){.reads_images = inputs->image_size > 0,
                                               .has_classes = inputs->tuning.classes != NULL,
                                               .head = inputs->tuning.problem});
}

/* A device that wants long passes gets more records than `rows`, as long as their values are few. */
static void make_room_for_classes(const plan_inputs *inputs, ragged_capacity *capacity) {
    enum { FEW_VALUES = 1 << 20 };
    if (!head_problem_has_values(inputs->tuning.problem)) {
        capacity->predicts_classes = inputs->tuning.classes != NULL;
        return;
    }
    capacity->value_width = (int64_t)json_array_size(inputs->tuning.classes);
    capacity->value_records = inputs->rows;
    if (device_traits_of(inputs->device.table)->wants_long_passes)
        capacity->value_records = MAX(inputs->rows, MIN(capacity->tokens, FEW_VALUES / capacity->value_width));
}

ragged_capacity plan_capacity(const plan_inputs *inputs) {
    const int64_t prompt_rows = adapter_prompt_rows(&inputs->tuning.adapter);
    const int64_t record =
        inputs->image_size ? architecture_image_tokens(inputs->architecture) : prompt_rows + inputs->row_tokens;
    ragged_capacity capacity = {inputs->rows * record, record, prompt_rows, .image_size = inputs->image_size,
                                .weighs_targets = plan_objective(inputs)->weighs_targets};
    make_room_for_classes(inputs, &capacity);
    const bool rounds =
        device_traits_of(inputs->device.table)->has_graphs && !inputs->image_size && !inputs->layers_are_remote;
    return rounds ? ragged_with_fillers(capacity) : capacity;
}

int64_t plan_sample_positions(const plan_inputs *inputs) {
    return inputs->samples.context + adapter_prompt_rows(&inputs->tuning.adapter);
}

/* Buffers are sized for the capacity, so the smallest batch with a target takes as much memory as the largest. */
static void run_any_batch(engine *counter, const plan_inputs *inputs) {
    const int32_t zeros[2] = {0}, records[] = {0, (int32_t)MIN(inputs->row_tokens, 2)}, rows[] = {0, 1};
    /* A counting device reads no pixels. */
    data_batch batch = {records[1], 1, 1, records, rows, .arrays = {{&input_ids_array, zeros}, {&pixels_array, zeros}}};
    for (const array_spec *const *spec = counter->objective->arrays; *spec; spec++)
        batch_set(&batch, *spec, zeros);
    engine_run(counter, &batch, &(engine_job){1, inputs->optimizer != NULL, .loss_scale = 1});
}

bool plan_shares_frozen(const plan_inputs *inputs) {
    const sharding *state = &inputs->shape.sharding;
    return !device_traits_of(inputs->device.table)->has_own_memory && state->replica.size > 1 &&
           inputs->shape.tensor.size == 1 && state->zero < 3 && state->offload < OFFLOAD_ALL;
}

static process_group *counting_process_group(device *on, parallel_rank place) {
    return process_group_new(on, (process_group_settings){place.rank, .size = MAX(place.size, 1)});
}

memory_plan plan_memory(const plan_inputs *inputs) {
    plan_inputs fullest = *inputs; /* no rank has a larger share than the last */
    fullest.shape.tensor.rank = MAX(inputs->shape.tensor.size - 1, 0);
    const model_spec spec = {inputs->architecture, inputs->tuning, plan_model_layout(&fullest)};
    device *on = device_open_counting(inputs->device);
    engine *counter = engine_new(&spec, plan_objective(inputs), on, plan_capacity(inputs),
                                 plan_sample_positions(inputs), inputs->frozen);
    counter->tape.keeps_results = inputs->keeps_results;
    process_group *replicas = counting_process_group(on, spec.layout.sharding.replica),
                  *tensor_group = counting_process_group(on, spec.layout.tensor);
    engine_connect(counter, replicas, tensor_group, inputs->optimizer != NULL);
    const parameter_store *store = &counter->model->parameters;
    memory_plan plan = {parameters_count(store, true), parameters_count(store, false),
                        model_active_parameters(counter->model), .frozen_bytes = store->frozen_bytes};
    if (inputs->optimizer) {
        engine_prepare_training(counter, inputs->optimizer, NULL);
        device_take(on, sizeof(double)); /* the reducer's, for the gradient's norm */
        plan.gradient_bytes = engine_gradient_bytes(counter);
        plan.state_bytes = store->tracked ? store->tracked->flat_buffers[0].count * (int64_t)sizeof(float) : 0;
        plan.state_bytes += parameters_state_bytes(store);
    }
    int64_t resting_bytes = on->used_bytes;
    run_any_batch(counter, inputs);
    plan.device_bytes = MAX(counter->tally.peak_bytes[PHASE_FORWARD], counter->tally.peak_bytes[PHASE_BACKWARD]);
    plan.activation_bytes = plan.device_bytes - resting_bytes;
    const int64_t held_for_steps = on->held_bytes;
    if (inputs->samples.count)
        samples_rehearse(inputs->samples, counter->model, &counter->tape);
    plan.device_bytes += on->held_bytes - held_for_steps; /* a device keeps what it has once given out */
    plan.held_bytes = on->held_bytes;
    plan.offloaded_bytes = store->host ? store->host->used_bytes : 0;
    EACH (each, &counter->model->blocks)
        plan.offloaded_bytes += each->input.bytes;
    EACH (group, &store->groups)
        plan.embedding = MAX(plan.embedding, (*group)->table_home);
    engine_free(counter);
    process_group_free(replicas);
    process_group_free(tensor_group);
    return plan;
}
