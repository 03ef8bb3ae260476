#include <string.h>

#include "base/memory.h"
#include "compute/kernels.h"

enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

static uint32_t digit(int32_t index, int shift) {
    return ((uint32_t)index + 1) >> shift & (DIGITS - 1);
}

/* A radix sort: a GPU waits for this before the first pass of each step. */
void row_order(const int32_t *index, int64_t count, int32_t *order) {
    int32_t *before = NEW_ARRAY(int32_t, count);
    uint32_t any_bits = 0;
    for (int32_t row = 0; row < count; row++) {
        order[row] = row;
        any_bits |= (uint32_t)index[row] + 1;
    }
    for (int shift = 0; shift < 32 && any_bits >> shift; shift += DIGIT_BITS) {
        int32_t starts[DIGITS + 1] = {0};
        memcpy(before, order, (size_t)count * sizeof *order);
        for (int64_t row = 0; row < count; row++)
            starts[digit(index[row], shift) + 1]++;
        for (int i = 1; i < DIGITS; i++)
            starts[i] += starts[i - 1];
        for (int64_t i = 0; i < count; i++)
            order[starts[digit(index[before[i]], shift)]++] = before[i];
    }
    free(before);
}
