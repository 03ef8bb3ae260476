#include "models/layers/rope.h"

#include <math.h>

int64_t rope_width(const rope_settings *rope, int64_t head_width) {
    return rope->kind == ROPE_PROPORTIONAL ? head_width : (int64_t)((double)head_width * rope->share);
}

static double clamp_share(double share) {
    return fmin(1, fmax(0, share));
}

/* The pair of columns that turns `turns` times over the original context. */
static double pair_turning(const rope_settings *rope, double turns, int64_t width) {
    return (double)width * log(rope->original_positions / (turns * 2 * M_PI)) / (2 * log(rope->theta));
}

/* How much of a pair's frequency is slowed by the factor. */
static double slowed_share(const rope_settings *rope, double frequency, int64_t pair, int64_t width) {
    if (rope->kind == ROPE_LLAMA3) {
        double turns = rope->original_positions * frequency / (2 * M_PI);
        return 1 - clamp_share((turns - rope->low_frequency_factor) /
                               (rope->high_frequency_factor - rope->low_frequency_factor));
    }
    if (rope->kind != ROPE_YARN)
        return 1;
    double low = pair_turning(rope, rope->beta_fast, width), high = pair_turning(rope, rope->beta_slow, width);
    low = fmax(rope->truncate ? floor(low) : low, 0);
    high = fmin(rope->truncate ? ceil(high) : high, (double)width - 1);
    return clamp_share(((double)pair - low) / (high == low ? 0.001 : high - low));
}

/* Frequencies and angles are rounded to floats where transformers rounds them: far out, that shows. */
static float pair_frequency(const rope_settings *rope, const json_t *factors, int64_t pair, int64_t width) {
    const float period = powf((float)rope->theta, (float)(2 * pair) / (float)width), frequency = 1 / period;
    if (rope->kind == ROPE_DEFAULT)
        return frequency;
    if (rope->kind == ROPE_LONG)
        return 1 / ((float)json_number_value(json_array_get(factors, (size_t)pair)) * period);
    if (rope->kind == ROPE_PROPORTIONAL && pair >= (int64_t)(rope->share * (double)width / 2))
        return 0;
    const float slowed = (float)slowed_share(rope, frequency, pair, width);
    return frequency / (float)rope->factor * slowed + frequency * (1 - slowed);
}

float rope_slowing(const rope_settings *rope, int64_t pair, int64_t width) {
    const float scaled = pair_frequency(rope, NULL, pair, width);
    return scaled == 0 ? INFINITY : pair_frequency(&(rope_settings){.theta = rope->theta}, NULL, pair, width) / scaled;
}

typedef struct {
    int64_t width, positions;
    const json_t *factors; /* longrope's */
    bool of_queries;       /* which are scaled by position */
} table_plan;

static const float *make_table(const rope_settings *rope, device *on, table_plan plan) {
    const int64_t half = plan.width / 2, bytes = plan.positions * plan.width * (int64_t)sizeof(float);
    float *table = device_take(on, bytes);
    if (on->counting)
        return table;
    float *host = allocate(1, (size_t)bytes), *frequencies = allocate((size_t)half, sizeof(float));
    for (int64_t pair = 0; pair < half; pair++)
        frequencies[pair] = pair_frequency(rope, plan.factors, pair, plan.width);
    for (int64_t position = 0; position < plan.positions; position++) {
        const double growth =
            plan.of_queries ? rope->query_scale_beta * log1p(floor((double)position / rope->original_positions)) : 0;
        const float amplitude = (float)(rope->amplitude * (1 + growth));
        for (int64_t pair = 0; pair < half; pair++) {
            const float angle = (float)position * frequencies[pair];
            host[position * plan.width + pair] = cosf(angle) * amplitude;
            host[position * plan.width + half + pair] = sinf(angle) * amplitude;
        }
    }
    device_write(on, table, host, bytes);
    free(frequencies);
    free(host);
    return table;
}

rope_tables rope_table(const rope_settings *rope, device *on, int64_t head_width, int64_t positions) {
    const int64_t width = rope_width(rope, head_width), original = (int64_t)rope->original_positions;
    rope_tables made = {.width = width};
    if (rope->kind == ROPE_LONG && positions > original) {
        made.long_table = make_table(rope, on, (table_plan){width, positions, .factors = rope->long_factors});
        positions = made.short_tokens = original;
    }
    made.table = make_table(rope, on, (table_plan){width, positions, .factors = rope->short_factors});
    if (rope->query_scale_beta != 0 && positions > original)
        made.query_table = make_table(rope, on, (table_plan){width, positions, .of_queries = true});
    return made;
}
