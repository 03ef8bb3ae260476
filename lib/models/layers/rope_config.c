/* The keys of config.json that describe RoPE. */
#include "models/layers/rope.h"

#include <math.h>

#include "base/text.h"

static const char *const kind_names[] = {"default", "linear", "llama3", "yarn", "proportional", "longrope"};
static const char original_key[] = "original_max_position_embeddings", share_key[] = "partial_rotary_factor";

static void merge_value(config_reader *reader, json_t *merged, const char *key, json_t *value) {
    if (!value || json_is_null(value))
        return;
    const json_t *before = json_object_get(merged, key);
    bool numbers = json_is_number(before) && json_is_number(value);
    if (before && (numbers ? json_number_value(before) != json_number_value(value) : !json_equal(before, value)))
        config_refuse(reader, key, "is given twice, with values that conflict");
    json_object_set(merged, key, value);
}

static bool is_older_longrope(const json_t *kind) {
    return text_equal(json_string_value(kind), "su") || text_equal(json_string_value(kind), "yarn");
}

/* One object with everything that any spelling says. */
static json_t *merge_spellings(config_reader *reader, const json_t *config, const rope_dialect *dialect) {
    static const char *const objects[] = {"rope_parameters", "rope_scaling"};
    json_t *merged = json_object(), *value;
    const char *key;
    for (size_t i = 0; i < COUNT(objects); i++) {
        json_t *object = config_get(config, objects[i]);
        if (object && !json_is_object(object))
            config_refuse(reader, objects[i], "must be an object or null");
        json_object_foreach (object, key, value) {
            if (json_is_object(value))
                config_refuse(reader, objects[i], "differs by layer type, which this family does not support");
            const bool is_kind = text_equal(key, "type") || text_equal(key, "rope_type");
            if (is_kind && dialect->is_phi && is_older_longrope(value))
                json_string_set(value, kind_names[ROPE_LONG]);
            merge_value(reader, merged, is_kind ? "rope_type" : key, value);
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

static const json_t *read_factors(config_reader *reader, const json_t *merged, const char *key) {
    const json_t *factors = config_get(merged, key);
    bool is_sound = json_array_size(factors) > 0;
    for (size_t i = 0; i < json_array_size(factors); i++) {
        const double factor = json_number_value(json_array_get(factors, i));
        is_sound &= factor >= 1e-9 && factor <= 1e9;
    }
    if (!is_sound)
        config_refuse(reader, key, "must be a list of numbers from 1e-9 to 1e9, for RoPE of the kind longrope");
    return factors;
}

static void read_longrope(config_reader *reader, const json_t *merged, int64_t max_positions, rope_settings *rope) {
    const double factor = config_real(reader, merged, "factor", (double)max_positions / rope->original_positions);
    if (rope->original_positions < 2)
        config_refuse(reader, original_key, "must be at least 2");
    rope->amplitude = config_real(reader, merged, "attention_factor",
                                  factor <= 1 ? 1 : sqrt(1 + log(factor) / log(rope->original_positions)));
    rope->short_factors = read_factors(reader, merged, "short_factor");
    rope->long_factors = read_factors(reader, merged, "long_factor");
}

static void read_scaling(config_reader *reader, const json_t *config, json_t *merged, int64_t max_positions,
                         rope_settings *rope) {
    if (rope->kind != ROPE_LINEAR && rope->kind != ROPE_PROPORTIONAL) {
        merge_value(reader, merged, original_key, config_get(config, original_key));
        int64_t positions = config_size(reader, merged, original_key, max_positions);
        json_object_set_new(merged, original_key, json_integer(positions));
        rope->original_positions = (double)positions;
    }
    if (rope->kind == ROPE_LONG) {
        read_longrope(reader, merged, max_positions, rope);
        return;
    }
    if (rope->kind == ROPE_YARN && !config_get(merged, "factor"))
        json_object_set_new(merged, "factor", json_real((double)max_positions / rope->original_positions));
    const bool is_unscaled = rope->kind == ROPE_PROPORTIONAL && !config_get(merged, "factor");
    rope->factor = is_unscaled ? 1 : required(reader, merged, "factor");
    if (rope->kind == ROPE_YARN)
        read_yarn(reader, merged, rope);
    if (rope->kind == ROPE_LLAMA3) {
        rope->low_frequency_factor = required(reader, merged, "low_freq_factor");
        rope->high_frequency_factor = required(reader, merged, "high_freq_factor");
    }
}

static rope_kind read_kind(config_reader *reader, const json_t *config, const json_t *merged,
                           const rope_dialect *dialect) {
    const char *name = config_text(reader, merged, "rope_type", "default");
    for (rope_kind kind = 0; kind < COUNT(kind_names); kind++)
        if (text_equal(name, kind_names[kind]) && (kind == ROPE_DEFAULT || dialect->is_phi == (kind == ROPE_LONG)))
            return kind;
    config_refuse(reader, config_get(config, "rope_scaling") ? "rope_scaling" : "rope_parameters",
                  "has the RoPE kind \"%s\", which is not supported; %s are", name,
                  dialect->is_phi ? "default and longrope" : "default, linear, llama3, yarn and proportional");
    return ROPE_DEFAULT;
}

/* Where it is heeded, the factor among the parameters overrides the one beside them, as in transformers. */
static double read_share(config_reader *reader, json_t *config, json_t *merged, const rope_dialect *dialect,
                         rope_kind kind) {
    const double outer =
        config_real(reader, config, share_key, dialect->partial_factor != 0 ? dialect->partial_factor : 1);
    const double share = config_real(reader, merged, share_key, outer);
    if (dialect->partial_factor == 0 && kind != ROPE_PROPORTIONAL) {
        if (share != 1 || outer != 1)
            config_refuse(reader, share_key, "is not supported for this family");
        return 1;
    }
    if (share == 0 || share > 1)
        config_refuse(reader, share_key, "must be above 0 and at most 1");
    json_object_set_new(merged, share_key, json_real(share));
    json_object_set_new(config, share_key, json_real(share));
    return fmin(share, 1);
}

/* transformers 4's Phi-3 takes no other keys than `type` and the two lists, and finds the rest beside them. */
static void trim_longrope(json_t *scaling) {
    json_object_del(scaling, "rope_type");
    json_object_del(scaling, original_key);
    json_object_del(scaling, share_key);
    json_object_set_new(scaling, "type", json_string(kind_names[ROPE_LONG]));
}

static void write_spellings(json_t *config, json_t *merged, const rope_settings *rope) {
    json_object_set_new(merged, "rope_type", json_string(kind_names[rope->kind]));
    json_object_set_new(merged, "rope_theta", json_real(rope->theta));
    json_object_set_new(config, "rope_theta", json_real(rope->theta));
    json_t *scaling = rope->kind == ROPE_DEFAULT ? json_null() : json_copy(merged);
    json_object_del(scaling, "rope_theta");
    if (rope->kind == ROPE_LONG)
        trim_longrope(scaling);
    json_object_set_new(config, "rope_scaling", scaling);
    json_object_set(config, "rope_parameters", merged);
}

static rope_settings read_uniform(config_reader *reader, json_t *config, int64_t max_positions, double default_theta,
                                  const rope_dialect *dialect) {
    json_t *merged = merge_spellings(reader, config, dialect);
    rope_settings rope = {.theta = config_real(reader, merged, "rope_theta", default_theta), .amplitude = 1};
    rope.kind = read_kind(reader, config, merged, dialect);
    rope.share = read_share(reader, config, merged, dialect, rope.kind);
    if (rope.theta <= 1)
        config_refuse(reader, "rope_theta", "must be above 1");
    if (rope.kind != ROPE_DEFAULT)
        read_scaling(reader, config, merged, max_positions, &rope);
    write_spellings(config, merged, &rope);
    json_decref(merged);
    return rope;
}

/* What `config` says of one layer type, as the config of a model whose layers are all of that type. */
static json_t *config_of_type(const json_t *config, const char *type, const char *theta_key, const char *scaling_key) {
    return json_build("{sO* sO* sO* sO*}", "rope_parameters", config_get(config_get(config, "rope_parameters"), type),
                      "rope_theta", theta_key ? config_get(config, theta_key) : NULL, "rope_scaling",
                      scaling_key ? config_get(config, scaling_key) : NULL, share_key, config_get(config, share_key));
}

static void check_by_type(config_reader *reader, const json_t *config, const rope_dialect *dialect) {
    json_t *nested = config_get(config, "rope_parameters"), *value;
    bool is_nested = !nested || json_is_object(nested);
    const char *key;
    json_object_foreach (nested, key, value)
        is_nested &= text_equal(key, "full_attention") || text_equal(key, "sliding_attention");
    if (!is_nested)
        config_refuse(reader, "rope_parameters", "may hold only full_attention and sliding_attention for this family");
    static const char *const older[] = {"rope_scaling", "rope_theta"};
    for (size_t i = 0; i < COUNT(older); i++)
        if (!dialect->sliding_theta_key && config_get(config, older[i]))
            config_refuse(reader, older[i], "is not read by this family; give rope_parameters for each layer type");
    if (text_equal(dialect->sliding_theta_key, "rope_theta") &&
        !config_get(config_get(nested, "sliding_attention"), "rope_theta") &&
        config_real(reader, config, "rope_theta", dialect->sliding_theta) != dialect->sliding_theta)
        config_refuse(reader, "rope_theta",
                      "applies to the sliding layers in transformers 4 but not in 5; give rope_parameters for each "
                      "layer type");
}

static rope_settings read_by_type(config_reader *reader, json_t *config, int64_t max_positions, double default_theta,
                                  const rope_dialect *dialect, rope_settings *sliding) {
    check_by_type(reader, config, dialect);
    const char *theta_key = dialect->sliding_theta_key;
    const char *own_key = text_equal(theta_key, "rope_theta") ? NULL : theta_key;
    json_t *of_full = config_of_type(config, "full_attention", "rope_theta", "rope_scaling");
    json_t *of_sliding = config_of_type(config, "sliding_attention", own_key, NULL);
    const rope_settings full = read_uniform(reader, of_full, max_positions, default_theta, dialect);
    *sliding = read_uniform(reader, of_sliding, max_positions, dialect->sliding_theta, dialect);
    if ((full.kind == ROPE_YARN && !full.truncate) || (sliding->kind == ROPE_YARN && !sliding->truncate))
        config_refuse(reader, "truncate", "must be true: transformers 5 ignores it where RoPE differs by layer type");
    json_object_set_new(config, "rope_parameters",
                        json_build("{sO sO}", "full_attention", config_get(of_full, "rope_parameters"),
                                   "sliding_attention", config_get(of_sliding, "rope_parameters")));
    json_object_del(config, "rope_scaling");
    if (theta_key) {
        json_object_set_new(config, theta_key, json_real(sliding->theta));
        json_object_set_new(config, "rope_theta", json_real(full.theta));
        json_object_set(config, "rope_scaling", json_object_get(of_full, "rope_scaling"));
    }
    json_decref(of_full);
    json_decref(of_sliding);
    return full;
}

rope_settings rope_read(config_reader *reader, json_t *config, int64_t max_positions, double default_theta,
                        const rope_dialect *dialect, rope_settings *sliding) {
    if (dialect->parameters && !config_get(config, "rope_parameters") && !config_get(config, "rope_scaling"))
        json_object_set_new(config, "rope_parameters", json_loads(dialect->parameters, 0, NULL));
    return dialect->sliding_theta != 0 ? read_by_type(reader, config, max_positions, default_theta, dialect, sliding)
                                       : read_uniform(reader, config, max_positions, default_theta, dialect);
}

void rope_check_width(config_reader *reader, const rope_settings *rope, int64_t head_width) {
    const int64_t width = rope_width(rope, head_width);
    if (width % 2 || width == 0)
        config_refuse(reader, share_key, "turns %" PRId64 " of a head's %" PRId64 " columns, but RoPE needs pairs",
                      width, head_width);
    const bool short_fits = (int64_t)json_array_size(rope->short_factors) == width / 2;
    if (rope->kind == ROPE_LONG && (!short_fits || (int64_t)json_array_size(rope->long_factors) != width / 2))
        config_refuse(reader, short_fits ? "long_factor" : "short_factor",
                      "must list a number for each of the %" PRId64 " pairs of columns that turn", width / 2);
}
