/* Stands in for lib/compute/cuda/ptx.h, with the register layouts that the PTX manual gives. */
#pragma once

#include "compute/cuda/launch.h"

namespace cuda_plugin {

using host_runner::await_count;
using host_runner::end_copy_group;
using host_runner::finish_copies;
using host_runner::publish_count;
using host_runner::store_handed_pair;

constexpr bool COMPILING_FOR_TURING = false;

inline bool on_turing() {
    return host_runner::is_turing;
}

inline char *dynamic_shared_memory() {
    return host_runner::dynamic_shared();
}

inline void require_16_bytes(const void *address) {
    if (reinterpret_cast<uintptr_t>(address) % 16)
        host_runner::misuse("ldmatrix and cp.async need addresses that are multiples of 16");
}

template <bool TRANSPOSED> void load_matrices(uint32_t (&out)[4], const void *row) {
    struct slot {
        const uint16_t *row;
        uint32_t *out;
    } own = {static_cast<const uint16_t *>(row), out};
    require_16_bytes(row);
    host_runner::warp_collective(&own, [](void *const *lanes) {
        uint16_t rows[WARP][8];
        for (int lane = 0; lane < WARP; lane++)
            memcpy(rows[lane], static_cast<slot *>(lanes[lane])->row, sizeof rows[lane]);
        for (int lane = 0; lane < WARP; lane++) {
            const int group = lane / 4, pair = lane % 4 * 2;
            uint32_t *to = static_cast<slot *>(lanes[lane])->out;
            for (int first = 0; first < WARP; first += 8) {
                const uint32_t low = TRANSPOSED ? rows[first + pair][group] : rows[first + group][pair];
                const uint32_t high = TRANSPOSED ? rows[first + pair + 1][group] : rows[first + group][pair + 1];
                *to++ = low | high << 16;
            }
        }
    });
}

struct product_slot {
    float *sums;
    uint32_t a[4], b[2];
};

/* It touches registers only, and would otherwise take most of a sanitized run. */
template <class T>
__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) void multiply_fragments(void *const *lanes) {
    float a[16][16], b[16][8], sums[16][8] = {};
    for (int lane = 0; lane < WARP; lane++) {
        const auto *own = static_cast<product_slot *>(lanes[lane]);
        const int group = lane / 4, pair = lane % 4 * 2;
        for (int i = 0; i < 8; i++)
            a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] =
                widen(T{static_cast<uint16_t>(own->a[i / 2] >> i % 2 * 16)});
        for (int i = 0; i < 4; i++)
            b[pair + i % 2 + i / 2 * 8][group] = widen(T{static_cast<uint16_t>(own->b[i / 2] >> i % 2 * 16)});
    }
    for (int row = 0; row < 16; row++)
        for (int p = 0; p < 16; p++)
            for (int column = 0; column < 8; column++)
                sums[row][column] += a[row][p] * b[p][column];
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 4; i++)
            static_cast<product_slot *>(lanes[lane])->sums[i] += sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

template <class T> void tensor_product(float (&sums)[4], const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
    product_slot own = {sums, {a[0], a[1], a[2], a[3]}, {b_low, b_high}};
    if (on_turing() && std::is_same_v<T, bf16>)
        host_runner::misuse("Turing's tensor cores have no bf16");
    host_runner::warp_collective(&own, multiply_fragments<std::conditional_t<std::is_same_v<T, bf16>, bf16, fp16>>);
}

template <class T> uint32_t narrow_pair(float low, float high) {
    return narrow<T>(low).bits | static_cast<uint32_t>(narrow<T>(high).bits) << 16;
}

inline void start_copy(void *to, const void *from) {
    require_16_bytes(to);
    require_16_bytes(from);
    if (on_turing())
        memcpy(to, from, 16);
    else
        host_runner::start_copy(to, from, 16);
}

template <int LEFT> void finish_copy_groups() {
    host_runner::finish_copy_groups(LEFT);
}

inline float power_of_two(float exponent) {
    return exponent < -126 ? 0 : exp2f(exponent);
}

inline void load_handed_pair(const float *from, float &low, float &high) {
    low = from[0], high = from[1];
}

} // namespace cuda_plugin
