#include "compute/cuda/launch.h"
#include "formats/dynamic8.h"

namespace cuda_plugin {

constexpr int SUM_THREADS = 256, MOST_SUM_BLOCKS = 1024;

static unsigned sum_blocks(int64_t count) {
    return static_cast<unsigned>(std::clamp<int64_t>(count / (16 * SUM_THREADS), 1, MOST_SUM_BLOCKS));
}

template <int N> __global__ void square_sums_kernel(const square_sum_args a, double *partial) {
    double sum = 0;
#pragma unroll 4
    for (int64_t at = thread_in_grid() * N; at < a.count; at += static_cast<int64_t>(gridDim.x) * SUM_THREADS * N) {
        const pack<N> values = load<float, N>(a.x, at);
        float squares = 0;
        EACH_OF (N)
            squares += values.at[i] * values.at[i];
        sum += squares;
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        partial[blockIdx.x] = sum;
}

template <class T> __global__ void add_up_kernel(const T *partial, unsigned parts, T *out) {
    T sum = 0;
    for (unsigned part = threadIdx.x; part < parts; part += SUM_THREADS)
        sum += partial[part];
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        *out += sum;
}

KERNEL(square_sum) {
    const unsigned blocks = sum_blocks(args->count);
    const bool wide = alignment{{args->count}, {args->x}}.allows(4);
    launch(on, wide ? square_sums_kernel<4> : square_sums_kernel<1>, {blocks, SUM_THREADS}, *args, scratch<double>(on));
    launch(on, add_up_kernel<double>, {1, SUM_THREADS}, scratch<double>(on), blocks, args->out);
}

static __global__ void hash_sums_kernel(const hash_sum_args a, uint64_t *partial) {
    uint64_t sum = 0;
    for (int64_t at = thread_in_grid(); at < a.count; at += static_cast<int64_t>(gridDim.x) * SUM_THREADS)
        sum += random_bits(a.key,
                           static_cast<uint64_t>(piece_index(&a.piece, a.first + at)) << 32 | __float_as_uint(a.x[at]));
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        partial[blockIdx.x] = sum;
}

KERNEL(hash_sum) {
    const unsigned blocks = sum_blocks(args->count);
    launch(on, hash_sums_kernel, {blocks, SUM_THREADS}, *args, scratch<uint64_t>(on));
    launch(on, add_up_kernel<uint64_t>, {1, SUM_THREADS}, scratch<uint64_t>(on), blocks, args->out);
}

/* A float whose operations the compiler may not fuse, so that the updates give the bits of ref/update.c. */
struct exact {
    float value;
};

DEVICE exact operator*(exact a, float b) {
    return {__fmul_rn(a.value, b)};
}

DEVICE exact operator+(exact a, exact b) {
    return {__fadd_rn(a.value, b.value)};
}

DEVICE exact operator-(exact a, exact b) {
    return {__fsub_rn(a.value, b.value)};
}

template <class T, int N> DEVICE void finish_update(const update_operands &on, int64_t index, const pack<N> &weights) {
    store<float, N>(on.weights, index, weights);
    store<float, N>(on.cleared, index, {});
    if (on.narrowed)
        store<T, N>(on.narrowed, index, weights);
}

DEVICE void adamw_element(const adamw_factors &by, exact gradient, float &weight, float &mean, float &variance) {
    const exact first = exact{mean} * by.beta1 + gradient * by.rest1;
    const exact second = exact{variance} * by.beta2 + gradient * gradient.value * by.rest2;
    const exact divisor = exact{__fsqrt_rn(second.value)} * by.root_scale + exact{by.epsilon};
    const exact change = {__fdiv_rn((first * by.step_size).value, divisor.value)};
    weight = (exact{weight} * by.decay_factor - change).value;
    mean = first.value;
    variance = second.value;
}

struct adamw_op : adamw_args {
    template <class T, int N> DEVICE void apply(int64_t index) const {
        const pack<N> gradients = load<float, N>(on.gradient, index);
        pack<N> weights = load<float, N>(on.weights, index);
        pack<N> means = load<float, N>(mean, index), variances = load<float, N>(variance, index);
        EACH_OF (N)
            adamw_element(by, exact{gradients.at[i]} * on.gradient_scale, weights.at[i], means.at[i], variances.at[i]);
        store<float, N>(mean, index, means);
        store<float, N>(variance, index, variances);
        finish_update<T, N>(on, index, weights);
    }
};

KERNEL(adamw) {
    const update_operands &to = args->on;
    each_element(on, on->settings.precision.matrices, adamw_op{*args}, to.count,
                 {{to.count}, {to.weights, to.gradient, to.cleared, to.narrowed, args->mean, args->variance}});
}

/* A warp takes a block of the moments, and a lane every 32nd element of it. */
constexpr int LANE_CODES = DYNAMIC8_BLOCK / WARP;

DEVICE float lane_highest(float x) {
#pragma unroll
    for (int distance = WARP / 2; distance; distance /= 2)
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

/* Every lane has read the old scale before it passes the shuffles. */
template <bool SIGNED> DEVICE void narrow_block(const pack<LANE_CODES> &values, dynamic8_block &block) {
    float lowest = 0, highest = 0;
    EACH_OF (LANE_CODES)
        lowest = fminf(lowest, values.at[i]), highest = fmaxf(highest, values.at[i]);
    const float scale = dynamic8_scale(SIGNED ? -lane_highest(-lowest) : 0, lane_highest(highest));
    EACH_OF (LANE_CODES)
        block.codes[i * WARP + lane()] = dynamic8_code(SIGNED, values.at[i], scale);
    if (lane() == 0)
        block.scale = scale;
}

template <class T> __global__ void adamw8bit_kernel(const adamw8bit_args a) {
    const int64_t block = thread_in_grid() / WARP, first = block * DYNAMIC8_BLOCK + lane();
    if (block * DYNAMIC8_BLOCK >= a.on.count)
        return;
    dynamic8_block &mean = static_cast<dynamic8_block *>(a.mean)[block];
    dynamic8_block &variance = static_cast<dynamic8_block *>(a.variance)[block];
    pack<LANE_CODES> gradients = {}, weights = {}, means = {}, variances = {};
    EACH_OF (LANE_CODES) { /* all loads come before any store, so that they are in flight together */
        if (first + i * WARP >= a.on.count)
            continue;
        gradients.at[i] = a.on.gradient[first + i * WARP];
        weights.at[i] = a.on.weights[first + i * WARP];
        means.at[i] = dynamic8_level(true, mean.codes[i * WARP + lane()]) * mean.scale;
        variances.at[i] = dynamic8_level(false, variance.codes[i * WARP + lane()]) * variance.scale;
    }
    EACH_OF (LANE_CODES) {
        if (first + i * WARP >= a.on.count)
            continue;
        adamw_element(a.by, exact{gradients.at[i]} * a.on.gradient_scale, weights.at[i], means.at[i], variances.at[i]);
        finish_update<T, 1>(a.on, first + i * WARP, {{weights.at[i]}});
    }
    narrow_block<true>(means, mean);
    narrow_block<false>(variances, variance);
}

KERNEL(adamw8bit) {
    constexpr int WARPS = 4;
    with_type(on->settings.precision.matrices, [&](auto chosen) {
        launch(on, adamw8bit_kernel<typename decltype(chosen)::T>,
               {blocks_for(args->on.count, WARPS * DYNAMIC8_BLOCK), WARPS * WARP}, *args);
    });
}

struct sgd_op : sgd_args {
    template <class T, int N> DEVICE void apply(int64_t index) const {
        const pack<N> gradients = load<float, N>(on.gradient, index);
        pack<N> weights = load<float, N>(on.weights, index);
        pack<N> speeds = velocity ? load<float, N>(velocity, index) : pack<N>{};
        EACH_OF (N) {
            exact direction = exact{gradients.at[i]} * on.gradient_scale + exact{weights.at[i]} * weight_decay;
            if (velocity) {
                const exact speed = exact{speeds.at[i]} * momentum + direction;
                speeds.at[i] = speed.value;
                direction = nesterov ? direction + speed * momentum : speed;
            }
            weights.at[i] = (exact{weights.at[i]} - direction * lr).value;
        }
        if (velocity)
            store<float, N>(velocity, index, speeds);
        finish_update<T, N>(on, index, weights);
    }
};

KERNEL(sgd) {
    const update_operands &to = args->on;
    each_element(on, on->settings.precision.matrices, sgd_op{*args}, to.count,
                 {{to.count}, {to.weights, to.gradient, to.cleared, to.narrowed, args->velocity}});
}

} // namespace cuda_plugin
