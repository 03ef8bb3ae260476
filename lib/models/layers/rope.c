#include "models/layers/rope.h"

#include <math.h>

#include "base/text.h"

static const char *const kind_names[] = {"default", "linear", "llama3", "yarn"};

static void merge_value(config_reader *reader, json_t *merged, const char *key, json_t *value) {
    if (!value || json_is_null(value))
        return;
    const json_t *before = json_object_get(merged, key);
    bool numbers = json_is_number(before) && json_is_number(value);
    if (before && (numbers ? json_number_value(before) != json_number_value(value) : !json_equal(before, value)))
        config_refuse(reader, key, "is given twice, with values that conflict");
    json_object_set(merged, key, value);
}

/* One object with everything that any spelling says. */
static json_t *merge_spellings(config_reader *reader, const json_t *config) {
    static const char *const objects[] = {"rope_parameters", "rope_scaling"};
    json_t *merged = json_object(), *value;
    const char *key;
    for (size_t i = 0; i < COUNT(objects); i++) {
        json_t *object = config_get(config, objects[i]);
        if (object && !json_is_object(object))
            config_refuse(reader, objects[i], "must be an object or null");
        json_object_foreach (object, key, value) {
            if (json_is_object(value))
                config_refuse(reader, objects[i], "differs by layer type, which is not supported");
            merge_value(reader, merged, text_equal(key, "type") ? "rope_type" : key, value);
        }
    }
    merge_value(reader, merged, "rope_theta", config_get(config, "rope_theta"));
    return merged;
}

static double required(config_reader *reader, const json_t *merged, const char *key) {
    double value = config_real(reader, merged, key, 0);
    if (value == 0)
        config_refuse(reader, key, "must be given, above 0, for RoPE of the kind %s",
                      json_get_text(merged, "rope_type"));
    return value;
}

static double yarn_amplitude(double factor, double strength) {
    return factor <= 1 ? 1 : 0.1 * strength * log(factor) + 1;
}

/* As in transformers, 0 is the same as none. */
static double nonzero(config_reader *reader, const json_t *merged, const char *key, double fallback) {
    const double value = config_real(reader, merged, key, 0);
    return value != 0 ? value : fallback;
}

static void read_yarn(config_reader *reader, const json_t *merged, rope_settings *rope) {
    double scale = config_real(reader, merged, "mscale", 0), all = config_real(reader, merged, "mscale_all_dim", 0);
    double usual = scale != 0 && all != 0 ? yarn_amplitude(rope->factor, scale) / yarn_amplitude(rope->factor, all)
                                          : yarn_amplitude(rope->factor, 1);
    rope->amplitude = config_real(reader, merged, "attention_factor", usual);
    rope->beta_fast = nonzero(reader, merged, "beta_fast", 32);
    rope->beta_slow = nonzero(reader, merged, "beta_slow", 1);
    rope->truncate = config_flag(reader, merged, "truncate", true);
}

static void read_scaling(config_reader *reader, const json_t *config, json_t *merged, int64_t max_positions,
                         rope_settings *rope) {
    static const char original[] = "original_max_position_embeddings";
    if (rope->kind != ROPE_LINEAR) {
        merge_value(reader, merged, original, config_get(config, original));
        int64_t positions = config_size(reader, merged, original, max_positions);
        json_object_set_new(merged, original, json_integer(positions));
        rope->original_positions = (double)positions;
    }
    if (rope->kind == ROPE_YARN && !config_get(merged, "factor"))
        json_object_set_new(merged, "factor", json_real((double)max_positions / rope->original_positions));
    rope->factor = required(reader, merged, "factor");
    if (rope->kind == ROPE_YARN)
        read_yarn(reader, merged, rope);
    if (rope->kind == ROPE_LLAMA3) {
        rope->low_frequency_factor = required(reader, merged, "low_freq_factor");
        rope->high_frequency_factor = required(reader, merged, "high_freq_factor");
    }
}

static void write_spellings(json_t *config, json_t *merged, const rope_settings *rope) {
    json_object_set_new(merged, "rope_type", json_string(kind_names[rope->kind]));
    json_object_set_new(merged, "rope_theta", json_real(rope->theta));
    json_object_set_new(config, "rope_theta", json_real(rope->theta));
    json_t *scaling = rope->kind == ROPE_DEFAULT ? json_null() : json_copy(merged);
    json_object_del(scaling, "rope_theta");
    json_object_set_new(config, "rope_scaling", scaling);
    json_object_set(config, "rope_parameters", merged);
}

rope_settings rope_read(config_reader *reader, json_t *config, int64_t max_positions, double default_theta) {
    json_t *merged = merge_spellings(reader, config);
    rope_settings rope = {.theta = config_real(reader, merged, "rope_theta", default_theta), .amplitude = 1};
    const char *kind = config_text(reader, merged, "rope_type", "default");
    for (size_t i = 0; i < COUNT(kind_names); i++)
        if (text_equal(kind, kind_names[i]))
            rope.kind = i;
    if (!text_equal(kind, kind_names[rope.kind]))
        config_refuse(reader, config_get(config, "rope_scaling") ? "rope_scaling" : "rope_parameters",
                      "has the RoPE kind \"%s\", which is not supported; default, linear, llama3 and yarn are", kind);
    if (config_real(reader, merged, "partial_rotary_factor", 1) != 1 ||
        config_real(reader, config, "partial_rotary_factor", 1) != 1)
        config_refuse(reader, "partial_rotary_factor", "is not supported");
    if (rope.theta <= 1)
        config_refuse(reader, "rope_theta", "must be above 1");
    if (rope.kind != ROPE_DEFAULT)
        read_scaling(reader, config, merged, max_positions, &rope);
    write_spellings(config, merged, &rope);
    json_decref(merged);
    return rope;
}

static double clamp_share(double share) {
    return fmin(1, fmax(0, share));
}

/* The pair of columns that turns `turns` times over the original context. */
static double pair_turning(const rope_settings *rope, double turns, int64_t head_width) {
    return (double)head_width * log(rope->original_positions / (turns * 2 * M_PI)) / (2 * log(rope->theta));
}

/* How much of a pair's frequency is slowed by the factor. */
static double slowed_share(const rope_settings *rope, double frequency, int64_t pair, int64_t head_width) {
    if (rope->kind == ROPE_LLAMA3) {
        double turns = rope->original_positions * frequency / (2 * M_PI);
        return 1 - clamp_share((turns - rope->low_frequency_factor) /
                               (rope->high_frequency_factor - rope->low_frequency_factor));
    }
    if (rope->kind != ROPE_YARN)
        return 1;
    double low = pair_turning(rope, rope->beta_fast, head_width),
           high = pair_turning(rope, rope->beta_slow, head_width);
    low = fmax(rope->truncate ? floor(low) : low, 0);
    high = fmin(rope->truncate ? ceil(high) : high, (double)head_width - 1);
    return clamp_share(((double)pair - low) / (high == low ? 0.001 : high - low));
}

const float *rope_table(const rope_settings *rope, device *on, int64_t head_width, int64_t positions) {
    const int64_t half = head_width / 2, bytes = positions * head_width * (int64_t)sizeof(float);
    float *table = device_take(on, bytes);
    if (on->counting)
        return table;
    float *host = allocate(1, (size_t)bytes);
    for (int64_t pair = 0; pair < half; pair++) {
        /* Frequencies and angles are rounded to floats where transformers rounds them: far out, that shows. */
        float frequency = 1 / powf((float)rope->theta, (float)(2 * pair) / (float)head_width);
        if (rope->kind != ROPE_DEFAULT) {
            float slowed = (float)slowed_share(rope, frequency, pair, head_width);
            frequency = frequency / (float)rope->factor * slowed + frequency * (1 - slowed);
        }
        for (int64_t position = 0; position < positions; position++) {
            float angle = (float)position * frequency;
            host[position * head_width + pair] = cosf(angle) * (float)rope->amplitude;
            host[position * head_width + half + pair] = sinf(angle) * (float)rope->amplitude;
        }
    }
    device_write(on, table, host, bytes);
    free(host);
    return table;
}
