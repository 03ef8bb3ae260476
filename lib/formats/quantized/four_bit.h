/* The 4-bit weight types as they lie in memory, for the kernels that decode them.
 *
 * A weight is one of 16 *levels*, times a scale. Its *code* says which. The codes of a *run* of 32 weights take 16
 * bytes: the low nibbles are the first 16 weights, and the high nibbles the rest, which is what vectors unpack fastest.
 *
 *   type        block   a scale for                                      bits a weight
 *   NF4          4096   64 weights: a byte of the dynamic map, times     4.14
 *                       the block's factor, plus the block's offset
 *   NF4_PLAIN      64   the block: a float                               4.5
 *   FP4            64   the block: a float                               4.5
 *   MXFP4          32   the block: a power of two                        4.25
 *
 * NF4 is bitsandbytes' double quantisation. Each block repeats the factor and the offset that bitsandbytes shares more
 * widely, so a block can be sharded, sent and decoded on its own. Unlike the blocks of other types, it may span rows.
 */
#pragma once

#include <math.h>
#include <stdlib.h>

#include "base/portable.h"
#include "formats/dtype.h"

enum { FOUR_BIT_LEVELS = 16, FOUR_BIT_RUN = 32, FOUR_BIT_RUN_BYTES = 16 };
enum { NF4_GROUP = 64, NF4_BLOCK = 4096, NF4_GROUPS = NF4_BLOCK / NF4_GROUP };

typedef struct __attribute__((packed, may_alias, aligned(4))) {
    uint8_t codes[NF4_BLOCK / 2];
    uint8_t scales[NF4_GROUPS];
    float factor, offset;
} nf4_block;

/* Of NF4_PLAIN and FP4. */
typedef struct __attribute__((packed, may_alias, aligned(4))) {
    uint8_t codes[NF4_GROUP / 2];
    float scale;
} plain_block;

typedef struct __attribute__((may_alias)) {
    uint8_t codes[FOUR_BIT_RUN_BYTES];
    uint8_t exponent; /* biased by 127 */
} mxfp4_block;

PORTABLE bool dtype_is_four_bit(dtype type) {
    return type == DTYPE_NF4 || type == DTYPE_NF4_PLAIN || type == DTYPE_FP4 || type == DTYPE_MXFP4;
}

/* [FOUR_BIT_LEVELS] */
PORTABLE const float *four_bit_levels(dtype type) {
    static const float levels[][FOUR_BIT_LEVELS] = {
        {-1, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F, -0.28444138169288635F,
         -0.18477343022823334F, -0.09105003625154495F, 0, 0.07958029955625534F, 0.16093020141124725F,
         0.24611230194568634F, 0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F, 0.7229568362236023F, 1},
        {0, 1.0F / 192, 2.0F / 3, 1, 1.0F / 3, 0.5F, 1.0F / 6, 0.25F, 0, -1.0F / 192, -2.0F / 3, -1, -1.0F / 3, -0.5F,
         -1.0F / 6, -0.25F},
        {0, 0.5F, 1, 1.5F, 2, 3, 4, 6, -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6}};
    return levels[type == DTYPE_MXFP4 ? 2 : type == DTYPE_FP4 ? 1 : 0];
}

/* The signed dynamic map, which rises from almost -1 to 1. Each power of ten has half as many values as the one above.
 * They are listed, since bitsandbytes' last bits come from how PyTorch spaces them. */
PORTABLE float nf4_scale_level(uint8_t code) {
    static const float sizes[129] = {
        0.0F,         5.5000004e-7F, 3.2500002e-6F, 7.75e-6F,      2.1249998e-5F, 4.375e-5F,    6.625e-5F,
        8.875e-5F,    1.5625001e-4F, 2.6875004e-4F, 3.8125002e-4F, 4.9375003e-4F, 6.062501e-4F, 7.1875006e-4F,
        8.3125e-4F,   9.437501e-4F,  1.2812499e-3F, 1.84375e-3F,   2.40625e-3F,   2.96875e-3F,  3.5312497e-3F,
        4.09375e-3F,  4.6562497e-3F, 5.2187503e-3F, 5.78125e-3F,   6.34375e-3F,   6.90625e-3F,  7.46875e-3F,
        8.03125e-3F,  8.59375e-3F,   9.156249e-3F,  9.71875e-3F,   0.01140625F,   0.01421875F,  0.01703125F,
        0.019843752F, 0.02265625F,   0.02546875F,   0.028281251F,  0.03109375F,   0.03390625F,  0.036718752F,
        0.03953125F,  0.042343747F,  0.04515625F,   0.04796875F,   0.05078125F,   0.05359375F,  0.05640625F,
        0.059218753F, 0.06203125F,   0.06484375F,   0.067656256F,  0.070468746F,  0.07328125F,  0.07609375F,
        0.07890625F,  0.08171876F,   0.08453125F,   0.08734375F,   0.09015625F,   0.092968754F, 0.09578126F,
        0.09859375F,  0.107031256F,  0.12109375F,   0.13515624F,   0.14921875F,   0.16328125F,  0.17734376F,
        0.19140625F,  0.20546874F,   0.21953125F,   0.23359375F,   0.24765624F,   0.26171875F,  0.27578127F,
        0.28984374F,  0.30390626F,   0.31796873F,   0.33203125F,   0.34609374F,   0.36015624F,  0.37421876F,
        0.38828123F,  0.40234375F,   0.41640624F,   0.43046874F,   0.44453126F,   0.45859373F,  0.47265625F,
        0.4867187F,   0.50078124F,   0.5148437F,    0.5289062F,    0.54296875F,   0.5570313F,   0.5710938F,
        0.58515626F,  0.5992187F,    0.61328125F,   0.6273438F,    0.6414063F,    0.65546876F,  0.6695312F,
        0.68359375F,  0.6976563F,    0.7117188F,    0.72578126F,   0.7398437F,    0.75390625F,  0.7679688F,
        0.78203124F,  0.79609376F,   0.8101562F,    0.82421875F,   0.8382813F,    0.85234374F,  0.86640626F,
        0.8804687F,   0.89453125F,   0.9085938F,    0.92265624F,   0.93671876F,   0.9507812F,   0.96484375F,
        0.9789063F,   0.99296874F,   1.0F};
    const int from_zero = code - 127; /* whose sign no processor foresees, so there is no branch on it */
    return copysignf(sizes[abs(from_zero)], (float)from_zero);
}

typedef struct {
    const uint8_t *codes; /* [FOUR_BIT_RUN_BYTES]; aligned to 4 bytes, unless the type is MXFP4 */
    float scale;
} four_bit_run;

PORTABLE float nf4_scale(const nf4_block *own, int64_t group) {
#ifdef __CUDA_ARCH__ /* which would fuse the two */
    return __fadd_rn(__fmul_rn(nf4_scale_level(own->scales[group]), own->factor), own->offset);
#else
    return nf4_scale_level(own->scales[group]) * own->factor + own->offset;
#endif
}

PORTABLE float mxfp4_scale(uint8_t exponent) {
    const uint32_t bits = exponent ? (uint32_t)exponent << 23 : 1U << 22;
    float scale;
    __builtin_memcpy(&scale, &bits, sizeof scale);
    return scale;
}

/* The run that has element `index` of `array`, which must be aligned to 4 bytes. */
PORTABLE four_bit_run four_bit_run_at(dtype type, const void *array, int64_t index) {
    const uint64_t at = (uint64_t)index;
    four_bit_run run;
    if (type == DTYPE_NF4) {
        const nf4_block *own = (const nf4_block *)array + at / NF4_BLOCK;
        run.codes = own->codes + at % NF4_BLOCK / FOUR_BIT_RUN * FOUR_BIT_RUN_BYTES;
        run.scale = nf4_scale(own, (int64_t)(at % NF4_BLOCK / NF4_GROUP));
    } else if (type == DTYPE_MXFP4) {
        const mxfp4_block *own = (const mxfp4_block *)array + at / FOUR_BIT_RUN;
        run.codes = own->codes;
        run.scale = mxfp4_scale(own->exponent);
    } else {
        const plain_block *own = (const plain_block *)array + at / NF4_GROUP;
        run.codes = own->codes + at % NF4_GROUP / FOUR_BIT_RUN * FOUR_BIT_RUN_BYTES;
        run.scale = own->scale;
    }
    return run;
}

/* The code of the run's weight `index`, modulo FOUR_BIT_RUN. */
PORTABLE int four_bit_code(const uint8_t *codes, int64_t index) {
    return codes[index & (FOUR_BIT_RUN_BYTES - 1)] >> (index & FOUR_BIT_RUN_BYTES ? 4 : 0) & 15;
}

PORTABLE float four_bit_weight(dtype type, const void *array, int64_t index) {
    const four_bit_run run = four_bit_run_at(type, array, index);
    return four_bit_levels(type)[four_bit_code(run.codes, index)] * run.scale;
}
