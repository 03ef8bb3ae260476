#include "saving_keys.h"

#include "savings.h"

/* Each saving's key, and the one that limits it to some layers or blocks. */
static const struct {
    const char *name, *count;
} keys[SAVING_COUNT] = {[SAVING_EMBEDDING] = {"offload_embedding", NULL},
                        [SAVING_RECOMPUTE] = {"recompute", "recompute_layers"},
                        [SAVING_CHUNKS] = {"chunk_tokens", NULL},
                        [SAVING_INPUTS] = {"offload_inputs", NULL},
                        [SAVING_OFFLOAD] = {"offload", "offload_blocks"}};

static const char *const table_homes[] = {"none", "host", "files"};

/* 0 for a word. */
static int64_t number_in(const char *text) {
    const int64_t number = text ? strtoll(text, NULL, 10) : 0;
    return MAX(number, 0);
}

/* `auto`, and a key that an earlier release did not have, give none of it. */
static void set_from_text(layout_shape *shape, saving_kind which, const char *value, const char *count) {
    memory_savings *savings = &shape->savings;
    if (which == SAVING_EMBEDDING)
        savings->embedding = text_equal(value, table_homes[TABLE_ON_HOST])    ? TABLE_ON_HOST
                             : text_equal(value, table_homes[TABLE_IN_FILES]) ? TABLE_IN_FILES
                                                                              : TABLE_ON_DEVICE;
    if (which == SAVING_RECOMPUTE)
        savings->recomputed_layers = !text_equal(value, "true") ? 0 : number_in(count) ? number_in(count) : ALL_LAYERS;
    if (which == SAVING_CHUNKS)
        savings->chunk_tokens = number_in(value);
    if (which == SAVING_INPUTS)
        savings->offloaded_inputs = number_in(value);
    if (which == SAVING_OFFLOAD) {
        shape->sharding.offload = text_equal(value, "all")         ? OFFLOAD_ALL
                                  : text_equal(value, "optimizer") ? OFFLOAD_OPTIMIZER
                                                                   : OFFLOAD_NONE;
        shape->sharding.offload_blocks = shape->sharding.offload ? number_in(count) : 0;
    }
}

static const char *value_in(const json_t *values, const char *key) {
    return key ? json_get_text(values, key) : NULL;
}

static const char *earlier_value(const stage *owner, const char *key) {
    const int section = (int)strcspn(owner->name, ".");
    return key ? stage_earlier_value(owner, path_format("%.*s.%s", section, owner->name, key).text) : NULL;
}

bool saving_key_is_given(const stage *owner, const char *key) {
    return !text_equal(value_in(owner->values, key), "auto") && !stage_derived(owner, key);
}

static bool is_given(const stage *owner, saving_kind which) {
    const char *count = keys[which].count;
    return saving_key_is_given(owner, keys[which].name) ||
           (number_in(value_in(owner->values, count)) && saving_key_is_given(owner, count));
}

/* Turning `recompute` or `offload` off also turns off what goes with it. And a run that began before there were such
 * keys goes on without them, unless it leaves the main key to the plan. */
static bool is_ruled_out(const stage *owner, const layout_shape *shape, saving_kind which) {
    const saving_kind main = which == SAVING_RECOMPUTE || which == SAVING_CHUNKS ? SAVING_RECOMPUTE : SAVING_OFFLOAD;
    const bool is_off = main == SAVING_RECOMPUTE ? !shape->savings.recomputed_layers : !shape->sharding.offload;
    const bool is_new = earlier_value(owner, keys[main].name) && !earlier_value(owner, keys[which].name);
    return is_given(owner, main) && (is_off || is_new);
}

static void set_from_values(layout_shape *shape, const json_t *values) {
    for (saving_kind each = 0; each < SAVING_COUNT; each++)
        set_from_text(shape, each, value_in(values, keys[each].name), value_in(values, keys[each].count));
}

bool saving_keys_read(stage *owner, saving_set possible, plan_inputs *inputs, error *err) {
    const json_t *settled = stage_settled_values(owner);
    layout_shape *shape = &inputs->shape;
    set_from_values(shape, settled ? settled : owner->values);
    if (settled)
        return true;
    const layout_shape written = *shape;
    for (saving_kind each = 0; each < SAVING_COUNT; each++) {
        if (is_given(owner, each))
            continue;
        const bool decides_bits = each == SAVING_CHUNKS || each == SAVING_OFFLOAD; /* so a resume keeps it */
        if (saving_is_in(possible, each) && !is_ruled_out(owner, &written, each))
            inputs->open |= saving_alone(each);
        else if (!decides_bits)
            set_from_text(shape, each, NULL, NULL);
    }
    *inputs = savings_at_least(*inputs);
    const memory_savings *savings = &shape->savings;
    return MIN(savings->offloaded_inputs, inputs->architecture->layers) <= savings->recomputed_layers ||
           fail_key(err, "offload_inputs", "is %" PRId64 ", but only a layer that is recomputed can offload its input",
                    savings->offloaded_inputs);
}

bool saving_keys_recall(stage *owner, plan_inputs *inputs) {
    bool recalls = earlier_value(owner, "offload") != NULL;
    for (saving_kind each = 0; each < SAVING_COUNT; each++) {
        recalls &= !stage_is_reset(owner, keys[each].name);
        if (saving_is_in(inputs->open, each))
            set_from_text(&inputs->shape, each, earlier_value(owner, keys[each].name),
                          earlier_value(owner, keys[each].count));
    }
    memory_savings *savings = &inputs->shape.savings;
    if (saving_is_in(inputs->open, SAVING_INPUTS))
        savings->offloaded_inputs = MIN(savings->offloaded_inputs, savings->recomputed_layers);
    savings->recomputed_layers = MAX(savings->recomputed_layers, savings->offloaded_inputs);
    return recalls;
}

static figure count_or_all(int64_t count, bool is_all) {
    figure text = {"all"};
    if (!is_all)
        snprintf(text.text, sizeof text.text, "%" PRId64, count);
    return text;
}

void saving_keys_resolve(stage *owner, const plan_inputs *inputs) {
    const memory_savings *savings = &inputs->shape.savings;
    const sharding *state = &inputs->shape.sharding;
    const int64_t recomputed = savings->recomputed_layers;
    stage_resolve(owner, "recompute", "%s", recomputed ? "true" : "false");
    stage_resolve(owner, "recompute_layers", "%s",
                  count_or_all(recomputed, !recomputed || recomputed >= inputs->architecture->layers).text);
    stage_resolve(owner, "chunk_tokens", "%" PRId64, savings->chunk_tokens);
    stage_resolve(owner, "offload", "%s", layout_offload_name(state->offload));
    stage_resolve(owner, "offload_blocks", "%s", count_or_all(state->offload_blocks, !state->offload_blocks).text);
    stage_resolve(owner, "offload_inputs", "%" PRId64, savings->offloaded_inputs);
    stage_resolve(owner, "offload_embedding", "%s", table_homes[savings->embedding]);
}
