#include "plan.h"

ragged_capacity plan_capacity(const plan_subject *subject) {
    const int64_t prompt_rows = adapter_prompt_rows(&subject->config->adapter),
                  record = prompt_rows + subject->row_tokens;
    const ragged_capacity capacity = {subject->rows * record, record, prompt_rows, .image_size = subject->image_size};
    const bool rounds =
        text_equal(subject->device.table, "cuda") && !subject->image_size && !subject->config->layers_are_remote;
    return rounds ? ragged_with_fillers(capacity) : capacity;
}

/* Buffers are sized for the capacity, so the least batch with a target takes as much as the fullest. */
static void run_any_batch(engine *counter, const plan_subject *subject) {
    const int32_t zeros[2] = {0}, records[] = {0, subject->config->classes ? 1 : (int32_t)MIN(subject->row_tokens, 2)},
                  rows[] = {0, 1};
    token_batch batch = {records[1], 1,       1,    zeros,
                         zeros,      records, rows, .classes = subject->config->classes ? zeros : NULL};
    batch.pixels = subject->image_size ? (const uint8_t *)zeros : NULL; /* a counting device reads none */
    batch.classes = batch.pixels ? zeros : batch.classes;
    engine_run(counter, &batch, &(engine_job){1, subject->optimizer != NULL, .loss_scale = 1});
}

bool plan_shares_frozen(const plan_subject *subject) {
    const sharding *state = &subject->shape.sharding;
    return !text_equal(subject->device.table, "cuda") && state->replica.size > 1 && subject->shape.tensor.size == 1 &&
           state->zero < 3 && state->offload < OFFLOAD_ALL;
}

static process_group *counting_process_group(device *on, parallel_rank place) {
    return process_group_new(on, (process_group_settings){place.rank, .size = MAX(place.size, 1)});
}

memory_plan plan_memory(const plan_subject *subject) {
    const layout_shape *shape = &subject->shape;
    model_config config = *subject->config;
    config.place = (parallel_rank){MAX(shape->tensor.size - 1, 0), shape->tensor.size}; /* no share is larger */
    config.sharding = shape->sharding;
    config.recomputes = shape->recomputes;
    device *on = device_open_counting(subject->device);
    engine *counter = engine_new(&config, on, plan_capacity(subject), (frozen_home){.type = subject->frozen_type});
    counter->tape.keeps_results = subject->keeps_results;
    process_group *replicas = counting_process_group(on, config.sharding.replica),
                  *tensor_group = counting_process_group(on, config.place);
    engine_connect(counter, replicas, tensor_group, subject->optimizer != NULL);
    const parameter_store *store = &counter->model->parameters;
    memory_plan plan = {parameters_count(store, true), parameters_count(store, false),
                        .frozen_bytes = store->frozen_bytes};
    if (subject->optimizer) {
        engine_prepare_training(counter, subject->optimizer, NULL);
        plan.gradient_bytes = engine_gradient_bytes(counter);
        plan.state_bytes = store->tracked ? store->tracked->flat_buffers[0].count * (int64_t)sizeof(float) : 0;
        for (state_slot which = 0; which < SLOT_COUNT; which++)
            if (which == SLOT_WEIGHTS || optimizer_state_slot_name(subject->optimizer, which))
                plan.state_bytes += plan.trainable * (int64_t)sizeof(float);
    }
    int64_t resting_bytes = on->used_bytes;
    run_any_batch(counter, subject);
    plan.device_bytes = MAX(counter->tally.peak_bytes[PHASE_FORWARD], counter->tally.peak_bytes[PHASE_BACKWARD]);
    plan.activation_bytes = plan.device_bytes - resting_bytes;
    plan.held_bytes = on->held_bytes;
    plan.offloaded_bytes = store->host ? store->host->used_bytes : 0;
    engine_free(counter);
    process_group_free(replicas);
    process_group_free(tensor_group);
    return plan;
}
