#include "base/random.h"

#include <math.h>

#include "base/hash.h"

uint64_t random_key(int64_t seed, const char *site) {
    return hash_text((uint64_t)seed, site);
}

void random_normals(uint64_t key, int64_t first, int64_t count, float deviation, float *out) {
    /* Box-Muller: draw p gives elements 2p and 2p + 1. */
    for (int64_t pair = first / 2; pair * 2 < first + count; pair++) {
        uint64_t bits = random_bits(key, (uint64_t)pair);
        float radius = deviation * sqrtf(-2 * logf(((float)(bits >> 32) + 0.5F) * 0x1p-32F));
        float angle = (float)(bits & 0xffffff) * (float)(2 * M_PI * 0x1p-24);
        const float both[2] = {radius * cosf(angle), radius * sinf(angle)};
        for (int64_t i = MAX(pair * 2, first); i < MIN(pair * 2 + 2, first + count); i++)
            out[i - first] = both[i & 1];
    }
}

int64_t random_permute(uint64_t key, int64_t index, int64_t count) {
    CHECK(index >= 0 && index < count);
    /* A Feistel network permutes the next power of four; walking its cycle leads back into range. Halves of fewer
     * than three bits would mix badly. */
    int half = 3;
    while (half < 31 && (INT64_C(1) << (2 * half)) < count)
        half++;
    uint64_t mask = (UINT64_C(1) << half) - 1, value = (uint64_t)index;
    do {
        uint64_t left = value >> half, right = value & mask;
        for (uint64_t round = 0; round < 8; round++) {
            uint64_t next = left ^ (random_bits(key, right << 3 | round) & mask);
            left = right;
            right = next;
        }
        value = left << half | right;
    } while (value >= (uint64_t)count);
    return (int64_t)value;
}
