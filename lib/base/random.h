/* Counter-based random numbers: each is a pure function of a key and a counter, so there is no generator state to
 * save and no dependence on threads or layout. Keys nest: random_bits(key, counter) is itself a key.
 * Row order and initial weights come from here, so changing a formula breaks the exact resume of old runs. */
#pragma once

#include <stdint.h>

#include "base/portable.h"

PORTABLE uint64_t random_mix(uint64_t x) { /* SplitMix64's finaliser */
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9U;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebU;
    return x ^ (x >> 31);
}

PORTABLE uint64_t random_bits(uint64_t key, uint64_t counter) {
    return random_mix(key + (counter + 1) * 0x9e3779b97f4a7c15U);
}

/* In [0, 1). */
static inline double random_uniform(uint64_t key, uint64_t counter) {
    return (double)(random_bits(key, counter) >> 11) * 0x1p-53;
}

/* The key of one use of the run's seed, such as "order" or a tensor's name. */
uint64_t random_key(int64_t seed, const char *site);

/* Elements [first, first + count) of the key's sequence of normal deviates. */
void random_normals(uint64_t key, int64_t first, int64_t count, float deviation, float *out);

/* Where `index` goes under the key's permutation of [0, count). Takes constant time and no memory. */
int64_t random_permute(uint64_t key, int64_t index, int64_t count);
