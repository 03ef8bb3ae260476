#include "formats/quantized/nf4.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"

static const float least_divisor = 1e-38F;

void four_bit_pack(const uint8_t *codes, uint8_t *out) {
    for (int i = 0; i < FOUR_BIT_RUN_BYTES; i++)
        out[i] = (uint8_t)(codes[i] | codes[FOUR_BIT_RUN_BYTES + i] << 4);
}

/* NaN wins, so that a damaged weight stays visible. */
static float largest_magnitude(const float *values, int64_t count) {
    int32_t largest = 0;
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        largest = MAX(largest, bits & INT32_MAX);
    }
    float magnitude;
    memcpy(&magnitude, &largest, sizeof magnitude);
    return magnitude;
}

/* A code counts the midpoints below its weight, so a tie takes the lower level. */
static float encode_group(const float *weights, int64_t count, uint8_t *out) {
    const float magnitude = largest_magnitude(weights, count), divisor = fmaxf(magnitude, least_divisor);
    const float reciprocal = 1 / divisor, *levels = four_bit_levels(DTYPE_NF4);
    float scaled[NF4_GROUP] = {0};
    for (int i = 0; count == NF4_GROUP && i < NF4_GROUP; i++)
        scaled[i] = weights[i] * reciprocal;
    for (int i = 0; count < NF4_GROUP && i < count; i++)
        scaled[i] = weights[i] / divisor;
    uint8_t codes[NF4_GROUP];
#pragma omp simd
    for (int i = 0; i < NF4_GROUP; i++) {
        int32_t code = 0;
#pragma GCC unroll 15
        for (int level = 1; level < FOUR_BIT_LEVELS; level++)
            code += scaled[i] > (levels[level - 1] + levels[level]) / 2;
        codes[i] = (uint8_t)code;
    }
    four_bit_pack(codes, out);
    four_bit_pack(codes + FOUR_BIT_RUN, out + FOUR_BIT_RUN_BYTES);
    return magnitude;
}

void nf4_encode(const float *weights, int64_t count, nf4_block *blocks, float *magnitudes) {
    for (int64_t at = 0; at < count; at += NF4_GROUP)
        magnitudes[at / NF4_GROUP] =
            encode_group(weights + at, MIN(NF4_GROUP, count - at), blocks[at / NF4_BLOCK].codes + at % NF4_BLOCK / 2);
}

static uint8_t nearest_scale_level(float value) {
    uint8_t code = 0;
    for (int step = 128; step; step /= 2)
        if (value > (nf4_scale_level((uint8_t)(code + step - 1)) + nf4_scale_level((uint8_t)(code + step))) / 2)
            code = (uint8_t)(code + step);
    return code;
}

void nf4_encode_scales(const float *magnitudes, int64_t groups, nf4_block *blocks) {
    double sum = 0;
    for (int64_t group = 0; group < groups; group++)
        sum += magnitudes[group];
    const float offset = (float)(sum / (double)groups);
    for (int64_t first = 0; first < groups; first += NF4_SET_GROUPS) {
        const int64_t count = MIN(NF4_SET_GROUPS, groups - first);
        float centred[NF4_SET_GROUPS];
        for (int64_t i = 0; i < count; i++)
            centred[i] = magnitudes[first + i] - offset;
        const float factor = largest_magnitude(centred, count), divisor = fmaxf(factor, least_divisor);
        for (int64_t i = 0; i < count; i++) {
            nf4_block *block = &blocks[(first + i) / NF4_GROUPS];
            block->scales[i % NF4_GROUPS] =
                nearest_scale_level(count == NF4_SET_GROUPS ? centred[i] * (1 / divisor) : centred[i] / divisor);
            block->factor = factor, block->offset = offset;
        }
    }
}

void nf4_to_plain(const nf4_block *blocks, int64_t first, int64_t count, plain_block *out) {
    for (int64_t at = first; at < first + count; at += NF4_GROUP, out++) {
        const four_bit_run run = four_bit_run_at(DTYPE_NF4, blocks, at);
        memcpy(out->codes, run.codes, sizeof out->codes);
        out->scale = run.scale;
    }
}
