#include "compute/cpu/cpu.h"
#include "formats/dynamic8.h"

enum { PIECE = 4096 };

static double piece_square_sum(const float *x, int64_t count) {
    enum { CHAINS = 4, ROUND = CHAINS * LANES }; /* independent sums hide the latency of an addition */
    vec sums[CHAINS] = {{0}};
    int64_t at = 0;
    for (; at + ROUND <= count; at += ROUND) {
#pragma GCC unroll 4
        for (int64_t chain = 0; chain < CHAINS; chain++) {
            vec value = vec_load(x + at + chain * LANES, LANES);
            sums[chain] = vec_fma(value, value, sums[chain]);
        }
    }
    return (double)vec_sum(sums[0] + sums[1] + sums[2] + sums[3]) + row_dot(x + at, x + at, count - at);
}

KERNEL(square_sum) {
    double sums[SUM_PARTS] = {0};
#pragma omp parallel for num_threads(threads_for(on, args->count))
    for (int64_t part = 0; part < SUM_PARTS; part++) {
        int64_t end = part_start(args->count, part + 1, SUM_PARTS);
        for (int64_t at = part_start(args->count, part, SUM_PARTS); at < end; at += PIECE)
            sums[part] += piece_square_sum(args->x + at, MIN(PIECE, end - at));
    }
    for (int part = 0; part < SUM_PARTS; part++)
        *args->out += sums[part];
}

static void narrow_piece(const device *on, const update_operands *updated, int64_t first) {
    if (updated->narrowed)
        dtype_narrow(on->settings.precision.matrices, updated->weights + first, (uint16_t *)updated->narrowed + first,
                     MIN(PIECE, updated->count - first));
}

/* `means` and `variances` start at element `first`. The structs are copies, which the stores cannot alias. */
INLINE void adamw_run(const update_operands to, const adamw_factors by, int64_t first, int64_t count, float *means,
                      float *variances) {
    LANEWISE(count, {
        int64_t at = first + i;
        vec gradient = vec_load(to.gradient + at, n) * to.gradient_scale;
        vec mean = vec_load(means + i, n) * by.beta1 + gradient * by.rest1;
        vec variance = vec_load(variances + i, n) * by.beta2 + gradient * gradient * by.rest2;
        vec change = mean * by.step_size / (vec_sqrt(variance) * by.root_scale + by.epsilon);
        vec_store(to.weights + at, vec_load(to.weights + at, n) * by.decay_factor - change, n);
        vec_store(means + i, mean, n);
        vec_store(variances + i, variance, n);
        vec_store(to.cleared + at, vec_of(0), n);
    });
}

KERNEL(adamw) {
#pragma omp parallel for num_threads(threads_for(on, args->on.count))
    for (int64_t first = 0; first < args->on.count; first += PIECE) {
        adamw_run(args->on, args->by, first, MIN(PIECE, args->on.count - first), args->mean + first,
                  args->variance + first);
        narrow_piece(on, &args->on, first);
    }
}

/* dynamic8_code, lane by lane. `x` has been divided by the scale. */
INLINE vec_mask vec_dynamic8_code(bool is_signed, vec x) {
    const int fineness = is_signed ? 1 : 2;
    const vec size = is_signed ? vec_max(x, -x) : x;
    vec start = {0}, density = {0}, count = {0};
    vec_mask within;
#define FIND_DECADE(low, parts)                                                                         \
    within = size > DYNAMIC8_BY(fineness, DYNAMIC8_START, low, parts);                                  \
    start = vec_select(within, vec_of(low), start);                                                     \
    density = vec_select(within, vec_of(DYNAMIC8_BY(fineness, DYNAMIC8_DENSITY, low, parts)), density); \
    count = vec_select(within, vec_of((float)((parts)*fineness)), count);
    DYNAMIC8_DECADES(FIND_DECADE)
#undef FIND_DECADE
    const vec_mask part = __builtin_convertvector(vec_min((size - start) * density, count - 1), vec_mask);
    const vec_mask number = (count > 0) & (__builtin_convertvector(count, vec_mask) - fineness + 1 + part);
    const vec_mask code = is_signed ? DYNAMIC8_SIGNED_ZERO + ((number ^ (x < 0)) - (x < 0)) : number;
    return code | ((x > DYNAMIC8_BY(fineness, DYNAMIC8_START_OF_ONE, 1e-1F, 64)) & UINT8_MAX);
}

INLINE void narrow_block(bool is_signed, const float *values, dynamic8_block *block) {
    vec lowest = {0}, highest = {0};
    for (int at = 0; at < DYNAMIC8_BLOCK; at += LANES) {
        lowest = is_signed ? vec_min(vec_load(values + at, LANES), lowest) : lowest;
        highest = vec_max(vec_load(values + at, LANES), highest);
    }
    block->scale = dynamic8_scale(-vec_highest(-lowest), vec_highest(highest));
    const float divisor = block->scale == 0 ? 1 : block->scale;
    int32_t codes[DYNAMIC8_BLOCK];
    for (int at = 0; at < DYNAMIC8_BLOCK; at += LANES) {
        const vec_mask some = vec_dynamic8_code(is_signed, vec_load(values + at, LANES) / divisor);
        memcpy(codes + at, &some, sizeof some);
    }
#pragma omp simd
    for (int at = 0; at < DYNAMIC8_BLOCK; at++)
        block->codes[at] = (uint8_t)codes[at];
}

static void adamw8bit_block(const adamw8bit_args *args, int64_t first) {
    const int64_t count = MIN((int64_t)DYNAMIC8_BLOCK, args->on.count - first);
    dynamic8_block *mean = (dynamic8_block *)args->mean + first / DYNAMIC8_BLOCK;
    dynamic8_block *variance = (dynamic8_block *)args->variance + first / DYNAMIC8_BLOCK;
    _Alignas(vec) float means[DYNAMIC8_BLOCK], variances[DYNAMIC8_BLOCK];
    dtype_widen(DTYPE_DYNAMIC8, mean, means, DYNAMIC8_BLOCK);
    dtype_widen(DTYPE_UDYNAMIC8, variance, variances, DYNAMIC8_BLOCK);
    for (int64_t at = count; at < DYNAMIC8_BLOCK; at++)
        means[at] = variances[at] = 0;
    adamw_run(args->on, args->by, first, count, means, variances);
    narrow_block(true, means, mean);
    narrow_block(false, variances, variance);
}

KERNEL(adamw8bit) {
#pragma omp parallel for num_threads(threads_for(on, args->on.count))
    for (int64_t first = 0; first < args->on.count; first += PIECE) {
        for (int64_t at = first; at < MIN(first + PIECE, args->on.count); at += DYNAMIC8_BLOCK)
            adamw8bit_block(args, at);
        narrow_piece(on, &args->on, first);
    }
}

KERNEL(sgd) {
    const sgd_args a = *args;
#pragma omp parallel for num_threads(threads_for(on, a.on.count)) firstprivate(a)
    for (int64_t first = 0; first < a.on.count; first += PIECE) {
        LANEWISE(MIN(PIECE, a.on.count - first), {
            int64_t at = first + i;
            vec weights = vec_load(a.on.weights + at, n);
            vec direction = vec_load(a.on.gradient + at, n) * a.on.gradient_scale + weights * a.weight_decay;
            if (a.velocity) {
                vec velocity = vec_load(a.velocity + at, n) * a.momentum + direction;
                vec_store(a.velocity + at, velocity, n);
                direction = a.nesterov ? direction + velocity * a.momentum : velocity;
            }
            vec_store(a.on.weights + at, weights - direction * a.lr, n);
            vec_store(a.on.cleared + at, vec_of(0), n);
        });
        narrow_piece(on, &args->on, first);
    }
}

KERNEL(hash_sum) {
    uint64_t total = 0;
#pragma omp parallel for num_threads(threads_for(on, args->count)) reduction(+ : total)
    for (int64_t at = 0; at < args->count; at += PIECE)
        ref_kernels.hash_sum(on, &(hash_sum_args){.first = args->first + at,
                                                  .count = MIN(PIECE, args->count - at),
                                                  .key = args->key,
                                                  .x = args->x + at,
                                                  .out = &total,
                                                  .piece = args->piece});
    *args->out += total;
}
