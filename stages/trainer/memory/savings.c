#include "savings.h"

/* A saving is taken to a *level*, from 0 for none of it, and each level needs less memory than the one before. */

/* Shorter chunks make the matmuls slow, and with more than 32 of them little is left to gain. */
enum { SHORTEST_GPU_CHUNK = 512, SHORTEST_CPU_CHUNK = 64, MOST_HALVINGS = 5 };

static const device_traits *traits_of(const plan_inputs *inputs) {
    return device_traits_of(inputs->device.table);
}

/* Those of a pass, rounded up to a power of two. Each level of SAVING_CHUNKS halves them. */
static int64_t unhalved_tokens(const plan_inputs *inputs) {
    const ragged_capacity capacity = plan_capacity(inputs);
    int64_t tokens = 1;
    while (tokens < capacity.tokens - capacity.filler_tokens)
        tokens *= 2;
    return tokens;
}

static int64_t most_halvings(const plan_inputs *inputs) {
    const int64_t shortest = traits_of(inputs)->wants_long_passes ? SHORTEST_GPU_CHUNK : SHORTEST_CPU_CHUNK;
    int64_t halvings = 0;
    while (halvings < MOST_HALVINGS && unhalved_tokens(inputs) >> (halvings + 1) >= shortest)
        halvings++;
    return halvings;
}

static int64_t count_blocks(const plan_inputs *inputs) {
    model *outline = model_outline(&(model_spec){inputs->architecture, .tuning = inputs->tuning});
    const int64_t blocks = (int64_t)outline->blocks.count;
    model_free(outline);
    return blocks;
}

/* Each level of SAVING_OFFLOAD takes one more block: first the optimizer's state of every block, then the rest. */
static int64_t highest_level(const plan_inputs *inputs, saving_kind which) {
    const int64_t layers = inputs->architecture->layers;
    switch (which) {
    case SAVING_RECOMPUTE:
        return layers;
    case SAVING_CHUNKS:
        return most_halvings(inputs);
    case SAVING_INPUTS:
        return MIN(layers, inputs->shape.savings.recomputed_layers);
    case SAVING_OFFLOAD:
        return 2 * count_blocks(inputs);
    default:
        return 1;
    }
}

static void set_level(plan_inputs *inputs, saving_kind which, int64_t level, int64_t highest) {
    memory_savings *savings = &inputs->shape.savings;
    sharding *state = &inputs->shape.sharding;
    if (which == SAVING_EMBEDDING) /* a CPU's host has no other memory */
        savings->embedding = !level                              ? TABLE_ON_DEVICE
                             : traits_of(inputs)->has_own_memory ? TABLE_ON_HOST
                                                                 : TABLE_IN_FILES;
    if (which == SAVING_RECOMPUTE)
        savings->recomputed_layers = MAX(level, savings->offloaded_inputs);
    if (which == SAVING_CHUNKS)
        savings->chunk_tokens = level ? unhalved_tokens(inputs) >> level : 0;
    if (which == SAVING_INPUTS)
        savings->offloaded_inputs = level;
    if (which == SAVING_OFFLOAD) {
        state->offload = level ? (offload_level)divide_up(level, highest / 2) : OFFLOAD_NONE;
        state->offload_blocks = level ? level % (highest / 2) : 0;
    }
}

plan_inputs savings_at_most(plan_inputs inputs, saving_set which) {
    for (saving_kind each = 0; each < SAVING_COUNT; each++) {
        if (!saving_is_in(inputs.open & which, each))
            continue;
        const int64_t highest = highest_level(&inputs, each);
        set_level(&inputs, each, highest, highest);
    }
    return inputs;
}

plan_inputs savings_at_least(plan_inputs inputs) {
    for (saving_kind each = SAVING_COUNT; each-- > 0;)
        if (saving_is_in(inputs.open, each))
            set_level(&inputs, each, 0, 0);
    return inputs;
}

/* A binary search, for inputs that fit with the saving at its most. */
static void lower(plan_inputs *inputs, saving_kind which, fit_test *fits, const void *context) {
    const int64_t highest = highest_level(inputs, which);
    int64_t low = 0, high = highest;
    for (int64_t level = 0; low < high; level = (low + high) / 2) {
        set_level(inputs, which, level, highest);
        if (fits(inputs, context))
            high = level;
        else
            low = level + 1;
    }
    set_level(inputs, which, high, highest);
}

bool savings_choose(plan_inputs *inputs, fit_test *fits, const void *context) {
    *inputs = savings_at_least(*inputs);
    saving_kind taken = 0;
    while (!fits(inputs, context)) {
        while (taken < SAVING_COUNT && !saving_is_in(inputs->open, taken))
            taken++;
        if (taken == SAVING_COUNT)
            return false;
        *inputs = savings_at_most(*inputs, saving_alone(taken++));
    }
    while (taken-- > 0)
        if (saving_is_in(inputs->open, taken))
            lower(inputs, taken, fits, context);
    return true;
}

static file_path some_layers(int64_t count, int64_t layers) {
    return count < layers ? path_format("%" PRId64 " of %" PRId64 " layers", count, layers) : path_format("all layers");
}

file_path savings_describe(const plan_inputs *inputs) {
    const memory_savings *savings = &inputs->shape.savings;
    const sharding *state = &inputs->shape.sharding;
    const int64_t layers = inputs->architecture->layers;
    buffer text = {0};
    if (savings->recomputed_layers)
        buffer_print(&text, ", %s recomputed", some_layers(savings->recomputed_layers, layers).text);
    if (savings->chunk_tokens)
        buffer_print(&text, ", chunks of %s tokens", figure_count(savings->chunk_tokens).text);
    if (savings->offloaded_inputs)
        buffer_print(&text, ", the inputs of %s on the host", some_layers(savings->offloaded_inputs, layers).text);
    if (savings->embedding)
        buffer_print(&text, ", the embedding %s", savings->embedding == TABLE_ON_HOST ? "on the host" : "not loaded");
    if (state->offload == OFFLOAD_OPTIMIZER || (state->offload && state->offload_blocks))
        buffer_print(&text, ", the optimizer's state%s on the host",
                     state->offload == OFFLOAD_OPTIMIZER && state->offload_blocks
                         ? path_format(" of %" PRId64 " blocks", state->offload_blocks).text
                         : "");
    if (state->offload == OFFLOAD_ALL)
        buffer_print(&text, ", all state%s on the host",
                     state->offload_blocks ? path_format(" of %" PRId64 " blocks", state->offload_blocks).text : "");
    const file_path line = path_format("%s", text.count ? text.items + strlen(", ") : "");
    free(text.items);
    return line;
}
