/* The 8-bit dynamic types, in which bitsandbytes keeps an optimizer's state: 256 codes share a scale.
 *
 * A code names a *level* from 0 to 1. The decade from 1e-7 to 1e-6 is cut into equal parts, each later decade up to 1
 * into twice as many as the one before, and the middle of each part is a level. So are 0 and 1. The signed type starts
 * with one part and has each level but 1 with both signs. The unsigned type starts with two.
 *
 * The scale is the block's element of the greatest magnitude. bitsandbytes drops that element's sign, and having no
 * level -1 then shrinks it. With the sign, narrowing what was widened gives the same bytes, which lets the state pass
 * through floats on its way to a file.
 *
 * No product here is followed by a sum, so a compiler has nothing to fuse, and every device gets the same bits. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/portable.h"

enum { DYNAMIC8_BLOCK = 256, DYNAMIC8_SIGNED_ZERO = 127 };

/* Codes rise with their levels. Zeroed, it holds zeros. */
typedef struct {
    float scale;
    uint8_t codes[DYNAMIC8_BLOCK];
} dynamic8_block;

/* A block with a smaller scale becomes zeros, so that no widened element is subnormal. */
#define DYNAMIC8_LEAST_SCALE 0x1p-100F

/* Each decade's lower end, and its parts in the signed type. */
#define DYNAMIC8_DECADES(D) D(1e-7F, 1) D(1e-6F, 2) D(1e-5F, 4) D(1e-4F, 8) D(1e-3F, 16) D(1e-2F, 32) D(1e-1F, 64)

/* The width of a part; and the magnitude above which a decade's first level is nearer than the level before it.
 * `fineness` is 1 for the signed type and 2 for the unsigned. They are worked out in double, by the compiler. */
#define DYNAMIC8_BY(fineness, FORMULA, low, parts) \
    ((fineness) == 1 ? (float)FORMULA(low, parts, 1) : (float)FORMULA(low, parts, 2))
#define DYNAMIC8_STEP(low, parts, fineness) (9.0 * (low) / ((parts) * (fineness)))
#define DYNAMIC8_DENSITY(low, parts, fineness) (1 / DYNAMIC8_STEP(low, parts, fineness))
#define DYNAMIC8_START(low, parts, fineness)                              \
    ((parts) == 1 ? (low) / 2.0 + DYNAMIC8_STEP(low, parts, fineness) / 4 \
                  : (low) + DYNAMIC8_STEP(low, parts, fineness) / 5)
#define DYNAMIC8_START_OF_ONE(low, parts, fineness) (1 - DYNAMIC8_STEP(low, parts, fineness) / 4)
/* A decade's level number n, counted from 1 through all decades, is (n + this) steps. */
#define DYNAMIC8_SHIFT(low, parts, fineness) ((fineness)-0.5 - (parts) * (fineness)*8.0 / 9)

PORTABLE float dynamic8_scale(float lowest, float highest) {
    const float largest = highest >= -lowest ? highest : lowest;
    return largest >= DYNAMIC8_LEAST_SCALE || largest <= -DYNAMIC8_LEAST_SCALE ? largest : 0;
}

PORTABLE float dynamic8_level(bool is_signed, int code) {
    const int fineness = is_signed ? 1 : 2, from_zero = is_signed ? code - DYNAMIC8_SIGNED_ZERO : code;
    const int number = from_zero < 0 ? -from_zero : from_zero;
    float step = 0, shift = 0;
#define FIND_DECADE(low, parts)                                  \
    if (number > ((parts)-1) * fineness)                         \
        step = DYNAMIC8_BY(fineness, DYNAMIC8_STEP, low, parts), \
        shift = DYNAMIC8_BY(fineness, DYNAMIC8_SHIFT, low, parts);
    DYNAMIC8_DECADES(FIND_DECADE)
#undef FIND_DECADE
    const float level = code == UINT8_MAX ? 1 : ((float)number + shift) * step;
    return from_zero < 0 ? -level : level;
}

/* The code of the level nearest to value / scale. */
PORTABLE uint8_t dynamic8_code(bool is_signed, float value, float scale) {
    const int fineness = is_signed ? 1 : 2;
    const float x = value / (scale == 0 ? 1 : scale), size = is_signed && x < 0 ? -x : x;
    float start = 0, density = 0, count = 0;
#define FIND_DECADE(low, parts)                                   \
    if (size > DYNAMIC8_BY(fineness, DYNAMIC8_START, low, parts)) \
        start = (low), density = DYNAMIC8_BY(fineness, DYNAMIC8_DENSITY, low, parts), count = (float)((parts)*fineness);
    DYNAMIC8_DECADES(FIND_DECADE)
#undef FIND_DECADE
    const float part = (size - start) * density;
    const int number = count == 0 ? 0 : (int)count - fineness + 1 + (int)(part < count - 1 ? part : count - 1);
    if (x > DYNAMIC8_BY(fineness, DYNAMIC8_START_OF_ONE, 1e-1F, 64))
        return UINT8_MAX;
    return (uint8_t)(is_signed ? DYNAMIC8_SIGNED_ZERO + (x < 0 ? -number : number) : number);
}
