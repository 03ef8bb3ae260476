#include "plan.h"

ragged_capacity plan_capacity(const plan_subject *subject) {
    const int64_t prompt_rows = adapter_prompt_rows(&subject->config->adapter),
                  record = prompt_rows + subject->row_tokens;
    return (ragged_capacity){subject->rows * record, record, prompt_rows};
}

/* Buffers are sized for the capacity, so the least batch with a target takes as much as the fullest. */
static void run_any_batch(engine *counter, const plan_subject *subject) {
    const int32_t zeros[2] = {0}, records[] = {0, subject->config->classes ? 1 : (int32_t)MIN(subject->row_tokens, 2)},
                  rows[] = {0, 1};
    const token_batch batch = {records[1], 1,       1,    zeros,
                               zeros,      records, rows, .classes = subject->config->classes ? zeros : NULL};
    engine_run(counter, &batch, &(engine_job){1, subject->optimizer != NULL, .loss_scale = 1});
}

memory_plan plan_memory(const plan_subject *subject) {
    device *on = device_open_counting(subject->device);
    engine *counter =
        engine_new(subject->config, on, plan_capacity(subject), (frozen_home){.type = subject->frozen_type});
    const parameter_store *store = &counter->model->parameters;
    memory_plan plan = {parameters_count(store, true), parameters_count(store, false),
                        .frozen_bytes = store->frozen_bytes};
    if (subject->optimizer) {
        engine_prepare_training(counter, subject->optimizer, NULL);
        plan.gradient_bytes = store->flat_count * (int64_t)sizeof(float);
        for (plane which = 0; which < PLANE_COUNT; which++)
            if (which == PLANE_WEIGHTS || optimizer_plane_name(subject->optimizer, which))
                plan.state_bytes += plan.trainable * (int64_t)sizeof(float);
    }
    int64_t resting_bytes = on->used_bytes;
    run_any_batch(counter, subject);
    plan.device_bytes = MAX(counter->tally.peak_bytes[PHASE_FORWARD], counter->tally.peak_bytes[PHASE_BACKWARD]);
    plan.activation_bytes = plan.device_bytes - resting_bytes;
    plan.held_bytes = on->held_bytes;
    engine_free(counter);
    return plan;
}
