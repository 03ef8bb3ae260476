#include "plan.h"

static void ignore_group(void *context, const parameter_group *group) {
    (void)context, (void)group;
}

/* One micro-batch that fills the capacity, with every token a target. */
static void run_fullest(engine *counter, engine_capacity capacity, bool training) {
    int64_t rows = divide_up(capacity.tokens, capacity.record_tokens);
    int32_t *zeros = NEW_ARRAY(int32_t, capacity.tokens);
    int32_t *record_starts = NEW_ARRAY(int32_t, rows + 1), *row_starts = NEW_ARRAY(int32_t, rows + 1);
    for (int32_t row = 0; row <= rows; row++) {
        record_starts[row] = (int32_t)MIN(row * capacity.record_tokens, capacity.tokens);
        row_starts[row] = row;
    }
    const token_batch batch = {capacity.tokens, rows, rows, zeros, zeros, record_starts, row_starts};
    engine_run(counter, &batch, rows, training ? &(gradient_listener){ignore_group, NULL} : NULL);
    free(zeros);
    free(record_starts);
    free(row_starts);
}

memory_plan plan_memory(const model_config *config, const device *real, engine_capacity capacity,
                        const optimizer_settings *optimizer) {
    engine *counter = engine_new(config, device_counting_twin(real), capacity);
    const parameter_store *store = &counter->model->parameters;
    memory_plan plan = {.parameters = parameters_count(store)};
    if (optimizer) {
        engine_prepare_training(counter, optimizer, NULL);
        plan.gradient_bytes = store->flat_count * (int64_t)sizeof(float);
        for (plane which = 0; which < PLANE_COUNT; which++)
            if (which == PLANE_WEIGHTS || optimizer_plane_name(optimizer, which))
                plan.state_bytes += plan.parameters * (int64_t)sizeof(float);
    }
    int64_t resting_bytes = counter->device->used_bytes;
    run_fullest(counter, capacity, optimizer != NULL);
    plan.device_bytes = MAX(counter->tally.peak_bytes[PHASE_FORWARD], counter->tally.peak_bytes[PHASE_BACKWARD]);
    plan.activation_bytes = plan.device_bytes - resting_bytes;
    engine_free(counter);
    return plan;
}

int64_t plan_pass_tokens(const model_config *config) {
    /* Beyond these a larger pass is no faster on a CPU, and only costs memory. */
    const int64_t most_tokens = 2048, least_tokens = 512, most_activation_bytes = INT64_C(1) << 30;
    device *standard;
    error err;
    CHECK(device_open("sse2", 1, &standard, &err));
    int64_t tokens = most_tokens;
    while (tokens > least_tokens &&
           plan_memory(config, standard, (engine_capacity){tokens, tokens}, &(optimizer_settings){0}).activation_bytes >
               most_activation_bytes)
        tokens /= 2;
    device_free(standard);
    return tokens;
}
