/* The 4-bit types' rows in the table of types. None can be narrowed to: NF4's scales need a whole matrix (nf4.h), and
 * the others only come from files. */
#include "formats/quantized/four_bit.h"

static void widen(dtype type, const void *from, float *to, int64_t count) {
    const float *levels = four_bit_levels(type);
    for (int64_t at = 0; at < count; at += FOUR_BIT_RUN) {
        const four_bit_run run = four_bit_run_at(type, from, at);
        for (int i = 0; i < FOUR_BIT_RUN; i++)
            to[at + i] = levels[four_bit_code(run.codes, i)] * run.scale;
    }
}

#define FOUR_BIT_TYPE(traits, constant, word, elements, block)                 \
    static void widen_##constant(const void *from, float *to, int64_t count) { \
        widen(DTYPE_##constant, from, to, count);                              \
    }                                                                          \
    const dtype_traits traits = {.name = (word),                               \
                                 .file_name = #constant,                       \
                                 .block_elements = (elements),                 \
                                 .block_bytes = sizeof(block),                 \
                                 .widen = widen_##constant};

FOUR_BIT_TYPE(nf4_traits, NF4, "nf4", NF4_BLOCK, nf4_block)
FOUR_BIT_TYPE(nf4_plain_traits, NF4_PLAIN, "nf4_plain", NF4_GROUP, plain_block)
FOUR_BIT_TYPE(fp4_traits, FP4, "fp4", NF4_GROUP, plain_block)
FOUR_BIT_TYPE(mxfp4_traits, MXFP4, "mxfp4", FOUR_BIT_RUN, mxfp4_block)
