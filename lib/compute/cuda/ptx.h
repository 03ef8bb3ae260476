/* The instructions that CUDA C++ has no name for. The host runner has its own copy of this file, and of no other. */
#pragma once

#include "compute/cuda/launch.h"

namespace cuda_plugin {

/* Turing, sm_75, has 64 KiB of shared memory, no bf16, and no copy that goes on while its thread does. */
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool COMPILING_FOR_TURING = true;
#else
constexpr bool COMPILING_FOR_TURING = false;
#endif

DEVICE bool on_turing() {
    return COMPILING_FOR_TURING;
}

DEVICE char *dynamic_shared_memory() {
    extern __shared__ uint4 dynamic_shared[];
    return reinterpret_cast<char *>(dynamic_shared);
}

/* Four 8 x 8 matrices of 16-bit elements. Lane 8 m + r gives the address of row r of matrix m; each lane gets, of each
 * matrix or of its transpose, two neighbours in row lane / 4. */
template <bool TRANSPOSED> DEVICE void load_matrices(uint32_t (&out)[4], const void *row) {
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address)
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                     : "r"(address)
                     : "memory");
}

#define TENSOR_PRODUCT(type)                                                       \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))

/* Half of that depth, in fp16. */
DEVICE void shallow_tensor_product(float (&sums)[4], uint32_t a_upper, uint32_t a_lower, uint32_t b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a_upper), "r"(a_lower), "r"(b));
}

/* sums[16, 8] += a[16, 16] b[16, 8], on the tensor cores. */
template <class T>
DEVICE void tensor_product(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
    if constexpr (COMPILING_FOR_TURING && std::is_same_v<T, bf16>)
        __trap(); /* such a device cannot be opened */
    else if constexpr (COMPILING_FOR_TURING)
        shallow_tensor_product(sums, a[0], a[1], b_low), shallow_tensor_product(sums, a[2], a[3], b_high);
    else if constexpr (std::is_same_v<T, bf16>)
        TENSOR_PRODUCT("bf16");
    else
        TENSOR_PRODUCT("f16");
}

/* Two floats rounded into one register, `low` at the lower address. */
template <class T> DEVICE uint32_t narrow_pair(float low, float high) {
    uint32_t pair;
    if constexpr (COMPILING_FOR_TURING && std::is_same_v<T, bf16>)
        pair = 0, __trap();
    else if constexpr (COMPILING_FOR_TURING)
        asm("{ .reg .f16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
            : "=r"(pair)
            : "f"(low), "f"(high));
    else if constexpr (std::is_same_v<T, bf16>)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* Starts a copy of 16 bytes from global to shared memory that passes no register. Turing does it at once. */
DEVICE void start_copy(void *to, const void *from) {
    if constexpr (COMPILING_FOR_TURING)
        *static_cast<uint4 *>(to) = __ldcg(static_cast<const uint4 *>(from));
    else
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                     :
                     : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(to))), "l"(from)
                     : "memory");
}

/* Waits for this thread's copies. */
DEVICE void finish_copies() {
    if constexpr (!COMPILING_FOR_TURING)
        asm volatile("cp.async.wait_all;" ::: "memory");
}

/* This thread's copies since the last such call become a group, which may be empty. */
DEVICE void end_copy_group() {
    if constexpr (!COMPILING_FOR_TURING)
        asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits for all of this thread's groups but the newest LEFT. */
template <int LEFT> DEVICE void finish_copy_groups() {
    if constexpr (!COMPILING_FOR_TURING)
        asm volatile("cp.async.wait_group %0;" : : "n"(LEFT) : "memory");
}

/* One instruction, where exp2f spends three more on subnormal results. */
DEVICE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

/* The rest hands floats from one block to another while both run. The giver stores them, passes a barrier, and has one
 * thread publish a count. The taker has one thread await that count, passes a barrier, and loads them. The floats skip
 * the multiprocessors' own caches. */

DEVICE void store_handed_pair(float *to, float low, float high) {
    asm volatile("st.global.cg.v2.f32 [%0], {%1, %2};" : : "l"(to), "f"(low), "f"(high) : "memory");
}

DEVICE void load_handed_pair(const float *from, float &low, float &high) {
    asm volatile("ld.global.cg.v2.f32 {%0, %1}, [%2];" : "=f"(low), "=f"(high) : "l"(from) : "memory");
}

DEVICE void publish_count(int *counter, int count) {
    asm volatile("st.release.gpu.global.s32 [%0], %1;" : : "l"(counter), "r"(count) : "memory");
}

/* A count that has not come after a minute or so is a bug, which fails the kernel rather than hang the GPU. */
DEVICE void await_count(const int *counter, int count) {
#pragma unroll 1
    for (int polls = 0; polls < 1 << 28; polls++) {
        int found;
        asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(found) : "l"(counter) : "memory");
        if (found == count)
            return;
    }
    __trap();
}

} // namespace cuda_plugin
