/* How the products are tried on 4-bit weights. Arrays are made in statements of their own, since their order picks
 * their data. */
#include "base/random.h"
#include "compute/checks/shorthands.h"
#include "formats/quantized/four_bit.h"

dtype trial_four_bit_type(const trial *t) {
    static const dtype types[] = {DTYPE_NF4, DTYPE_MXFP4, DTYPE_NF4_PLAIN, DTYPE_NF4, DTYPE_FP4};
    return types[t->seed / 4 % COUNT(types)];
}

/* Any bytes are codes. The scales are kept near 1. */
const void *trial_four_bit_weights(trial *t, dtype type, int64_t count) {
    const int64_t blocks = divide_up(count, dtype_block_elements(type));
    const int64_t words = divide_up(dtype_bytes(type, blocks * dtype_block_elements(type)), sizeof(uint32_t));
    uint32_t *array = NEW_ARRAY(uint32_t, words);
    for (int64_t i = 0; i < words; i++)
        array[i] = (uint32_t)random_bits(t->seed, (uint64_t)i);
    for (int64_t i = 0; i < blocks; i++) {
        const float scale = 0.5F + (float)random_uniform(t->seed, (uint64_t)i);
        if (type == DTYPE_NF4)
            ((nf4_block *)array)[i].factor = scale, ((nf4_block *)array)[i].offset = 1.6F;
        else if (type == DTYPE_MXFP4)
            ((mxfp4_block *)array)[i].exponent = (uint8_t)(124 + i % 3);
        else
            ((plain_block *)array)[i].scale = scale;
    }
    const void *copy = trial_copy(t, AS_BITS, words, array);
    free(array);
    return copy;
}

void try_four_bit_matmul(trial *t) {
    const bool transposed = pick(t, 1, 2);
    const int64_t m = t->a, n = transposed ? t->b : round_up(t->b, FOUR_BIT_RUN),
                  k = transposed ? round_up(t->c * (1 + pick(t, 9, 2)), FOUR_BIT_RUN) : t->c;
    matmul_args args = {m,
                        n,
                        k,
                        .b_type = trial_four_bit_type(t),
                        .factor = pick(t, 4, 2) ? 1 : 0.5F,
                        .out_stride = n + pick(t, 8, 2),
                        .float_out = pick(t, 5, 2)};
    args.a = (matmul_operand){trial_random(t, AS_ACTIVATION, m * k, 1 / sqrtf((float)k)), k, false};
    args.b = (matmul_operand){trial_four_bit_weights(t, args.b_type, n * k), transposed ? k : n, transposed};
    args.out = trial_random(t, args.float_out ? AS_FLOAT : AS_ACTIVATION, m * args.out_stride, 1);
    args.addend = pick(t, 2, 2) ? args.out : NULL;
    args.bias = pick(t, 3, 2) ? floats(t, n) : NULL;
    t->on->kernels.matmul(t->on, &args);
}
