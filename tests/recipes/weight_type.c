/* A weight type: blocks of 32 signed bytes that share one scale. Its line in DTYPES is T(Q8, q8_traits). */
#include <math.h>

#include "formats/dtype.h"

enum { BLOCK = 32 };

typedef struct __attribute__((packed, may_alias)) {
    float scale;
    int8_t codes[BLOCK];
} q8_block;

static void widen(const void *from, float *to, int64_t count) {
    const q8_block *blocks = from;
    for (int64_t i = 0; i < count; i++)
        to[i] = blocks[i / BLOCK].scale * (float)blocks[i / BLOCK].codes[i % BLOCK];
}

static void narrow(const float *from, void *to, int64_t count) {
    for (q8_block *out = to; count > 0; count -= BLOCK, from += BLOCK) {
        q8_block block = {0}; /* filled apart, since `to` may be `from` */
        for (int i = 0; i < BLOCK; i++)
            block.scale = fmaxf(block.scale, fabsf(from[i]) / 127);
        for (int i = 0; block.scale > 0 && i < BLOCK; i++)
            block.codes[i] = (int8_t)lrintf(from[i] / block.scale);
        *out++ = block;
    }
}

const dtype_traits q8_traits = {
    .name = "q8",
    .file_name = "Q8",
    .block_elements = BLOCK,
    .block_bytes = sizeof(q8_block),
    .widen = widen,
    .narrow = narrow,
};
