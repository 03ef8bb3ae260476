#include "compute/cpu/cpu.h"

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

KERNEL(adamw) {
    const adamw_args a = *args; /* a copy, which the stores cannot alias */
#pragma omp parallel for num_threads(threads_for(on, a.on.count)) firstprivate(a)
    for (int64_t first = 0; first < a.on.count; first += PIECE) {
        LANEWISE(MIN(PIECE, a.on.count - first), {
            int64_t at = first + i;
            vec gradient = vec_load(a.on.gradient + at, n) * a.on.gradient_scale;
            vec mean = vec_load(a.mean + at, n) * a.beta1 + gradient * a.rest1;
            vec variance = vec_load(a.variance + at, n) * a.beta2 + gradient * gradient * a.rest2;
            vec change = mean * a.step_size / (vec_sqrt(variance) * a.root_scale + a.epsilon);
            vec_store(a.on.weights + at, vec_load(a.on.weights + at, n) * a.decay_factor - change, n);
            vec_store(a.mean + at, mean, n);
            vec_store(a.variance + at, variance, n);
            vec_store(a.on.cleared + at, vec_of(0), n);
        });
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
