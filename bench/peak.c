/* Prints this machine's peak of fused multiply-adds in GFLOP/s, over all the cores that the process may use. */
#include <immintrin.h>
#include <omp.h>
#include <sched.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/memory.h"

/* More independent chains than any processor has in flight. */
enum { CHAINS = 12, ROUNDS = 20000000, TRIALS = 40 };

#define DEFINE_BURN(name, features, type, splat, fma)                                                         \
    __attribute__((target(features))) static float name(float seed) {                                         \
        type sums[CHAINS], factor = splat(seed);                                                              \
        _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) sums[i] = splat((float)i);                  \
        for (int round = 0; round < ROUNDS; round++) {                                                        \
            _Pragma("GCC unroll 12") for (int i = 0; i < CHAINS; i++) sums[i] = fma(factor, factor, sums[i]); \
        }                                                                                                     \
        _Pragma("GCC unroll 12") for (int i = 1; i < CHAINS; i++) sums[0] += sums[i];                         \
        return sums[0][0];                                                                                    \
    }

DEFINE_BURN(burn_avx2, "avx2,fma", __m256, _mm256_set1_ps, _mm256_fmadd_ps)
DEFINE_BURN(burn_avx512, "avx512f", __m512, _mm512_set1_ps, _mm512_fmadd_ps)

/* Left to itself, the scheduler may keep two threads on one core for the whole of so short a run. */
static void pin_threads(int cores) {
    cpu_set_t allowed;
    CHECK(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
#pragma omp parallel num_threads(cores)
    for (int core = 0, skipped = 0; core < CPU_SETSIZE; core++) {
        if (!CPU_ISSET(core, &allowed) || skipped++ != omp_get_thread_num())
            continue;
        cpu_set_t own;
        CPU_ZERO(&own);
        CPU_SET(core, &own);
        sched_setaffinity(0, sizeof own, &own);
    }
}

int main(void) {
    if (!__builtin_cpu_supports("fma") || !__builtin_cpu_supports("avx2"))
        die("this processor has no AVX2 with FMA");
    bool wide = __builtin_cpu_supports("avx512f");
    int cores = omp_get_num_procs();
    pin_threads(cores);
    double best = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        double start = clock_seconds();
        float seed = 1e-3F * (float)(trial + 1), total = 0;
#pragma omp parallel num_threads(cores) reduction(+ : total)
        total += wide ? burn_avx512(seed) : burn_avx2(seed);
        CHECK(total > 0); /* a result that is never used would not be computed */
        double flops = 2.0 * (wide ? 16 : 8) * CHAINS * ROUNDS * cores / (clock_seconds() - start);
        best = MAX(best, flops);
    }
    printf("%.1f\n", best / 1e9);
    return 0;
}
