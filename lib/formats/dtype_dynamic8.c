/* The two types of formats/dynamic8.h. */
#include <string.h>

#include "formats/dtype.h"
#include "formats/dynamic8.h"

static float levels[2][UINT8_MAX + 1]; /* by whether they are signed */

__attribute__((constructor)) static void list_levels(void) {
    for (int code = 0; code <= UINT8_MAX; code++) {
        levels[false][code] = dynamic8_level(false, code);
        levels[true][code] = dynamic8_level(true, code);
    }
}

static void widen(bool is_signed, const uint8_t *from, float *to, int64_t count) {
    const float *level = levels[is_signed];
    for (; count > 0; count -= DYNAMIC8_BLOCK, from += sizeof(dynamic8_block), to += DYNAMIC8_BLOCK) {
        float scale;
        memcpy(&scale, from, sizeof scale);
#pragma GCC unroll 8
        for (int i = 0; i < DYNAMIC8_BLOCK; i++)
            to[i] = level[from[sizeof scale + i]] * scale;
    }
}

static void narrow(bool is_signed, const float *from, uint8_t *to, int64_t count) {
    for (; count > 0; count -= DYNAMIC8_BLOCK, from += DYNAMIC8_BLOCK, to += sizeof(dynamic8_block)) {
        float lowest = 0, highest = 0;
        for (int i = 0; i < DYNAMIC8_BLOCK; i++) {
            lowest = is_signed && from[i] < lowest ? from[i] : lowest;
            highest = from[i] > highest ? from[i] : highest;
        }
        dynamic8_block block = {.scale = dynamic8_scale(lowest, highest)};
        for (int i = 0; i < DYNAMIC8_BLOCK; i++)
            block.codes[i] = dynamic8_code(is_signed, from[i], block.scale);
        memcpy(to, &block, sizeof block);
    }
}

static void widen_signed(const void *from, float *to, int64_t count) {
    widen(true, from, to, count);
}

static void narrow_signed(const float *from, void *to, int64_t count) {
    narrow(true, from, to, count);
}

static void widen_unsigned(const void *from, float *to, int64_t count) {
    widen(false, from, to, count);
}

static void narrow_unsigned(const float *from, void *to, int64_t count) {
    narrow(false, from, to, count);
}

const dtype_traits dynamic8_traits = {
    .name = "dynamic8",
    .file_name = "DYNAMIC8",
    .block_elements = DYNAMIC8_BLOCK,
    .block_bytes = sizeof(dynamic8_block),
    .widen = widen_signed,
    .narrow = narrow_signed,
};

const dtype_traits udynamic8_traits = {
    .name = "udynamic8",
    .file_name = "UDYNAMIC8",
    .block_elements = DYNAMIC8_BLOCK,
    .block_bytes = sizeof(dynamic8_block),
    .widen = widen_unsigned,
    .narrow = narrow_unsigned,
};
