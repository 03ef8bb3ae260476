/* A weight type: blocks of 32 signed bytes that share one scale. Its line in DTYPES is T(Q8, q8_traits). */
#include <math.h>

#include "formats/dtype.h"

enum { BLOCK = 32 };

typedef struct __attribute__((packed, may_alias)) {
    float scale;
    int8_t codes[BLOCK];
} q8_block;

static void widen(const void *from, float *to, int64_t count) {
    for (const q8_block *block = from; count > 0; count -= BLOCK, block++)
        for (int i = 0; i < BLOCK; i++)
            *to++ = block->scale * (float)block->codes[i];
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
