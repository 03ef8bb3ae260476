#include "codec.h"

#include <math.h>
#include <string.h>

#include "formats/dtype.h"

int64_t codec_block_bytes(codec format) {
    const int64_t scale = sizeof(float), floats = BLOCK_FLOATS;
    return format == CODEC_NONE ? 4 * floats : scale + (format == CODEC_FP16 ? 2 * floats : floats);
}

/* Compares the floats by their bits, so that a NaN is the largest. */
static float largest_size(const float *block) {
    int32_t bits[BLOCK_FLOATS], most = 0;
    memcpy(bits, block, sizeof bits);
    for (int i = 0; i < BLOCK_FLOATS; i++)
        most = (bits[i] & INT32_MAX) > most ? bits[i] & INT32_MAX : most;
    float size;
    memcpy(&size, &most, sizeof size);
    return size;
}

bool block_is_finite(const float *block) {
    return isfinite(largest_size(block));
}

void codec_encode(codec format, const float *block, char *out) {
    if (format == CODEC_NONE) {
        memcpy(out, block, BLOCK_FLOATS * sizeof *block);
        return;
    }
    const float size = largest_size(block), top = format == CODEC_FP16 ? 0x1p15F : 127;
    const float scale = size / top;
    float scaled[BLOCK_FLOATS] = {0};
    if (isfinite(size) && size > 1e-30F) {
        const float inverse = top / size;
        for (int i = 0; i < BLOCK_FLOATS; i++)
            scaled[i] = block[i] * inverse;
    }
    memcpy(out, &scale, sizeof scale);
    if (format == CODEC_FP16) {
        dtype_narrow(DTYPE_F16, scaled, out + sizeof scale, BLOCK_FLOATS);
        return;
    }
    int8_t whole[BLOCK_FLOATS];
    for (int i = 0; i < BLOCK_FLOATS; i++)
        whole[i] = (int8_t)(scaled[i] + copysignf(0.5F, scaled[i]));
    memcpy(out + sizeof scale, whole, sizeof whole);
}

void codec_decode(codec format, const char *bytes, float *block) {
    if (format == CODEC_NONE) {
        memcpy(block, bytes, BLOCK_FLOATS * sizeof *block);
        return;
    }
    float scale;
    memcpy(&scale, bytes, sizeof scale);
    if (format == CODEC_FP16) {
        dtype_widen(DTYPE_F16, bytes + sizeof scale, block, BLOCK_FLOATS);
    } else {
        int8_t whole[BLOCK_FLOATS];
        memcpy(whole, bytes + sizeof scale, sizeof whole);
        for (int i = 0; i < BLOCK_FLOATS; i++)
            block[i] = whole[i];
    }
    for (int i = 0; i < BLOCK_FLOATS; i++)
        block[i] *= scale;
}
