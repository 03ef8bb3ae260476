/* A thread keeps to a few columns, with their coefficients in registers, and strides down the rows. A narrow matrix
 * puts several rows in a warp, so that its accesses still lie end to end. Sums are formed as in column_sums.h, two at
 * a time. */
#include "compute/cuda/launch.h"

namespace cuda_plugin {

constexpr unsigned THREADS = 256;

/* Op::columns<T, N> is a thread's state: `take` gets one row, and may add to two sums. */
template <class Op, class T, int N>
__global__ void __launch_bounds__(THREADS) down_rows_kernel(const Op op, float *partial) {
    const int64_t width = op.of.width, column = thread_in_grid() * N;
    pack<N> first = {}, second = {};
    if (column < width) {
        const typename Op::template columns<T, N> own(op, column);
#pragma unroll 2
        for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; row < op.of.rows; row += gridDim.y * blockDim.y)
            own.take(op, row * width + column, first, second);
    }
    if constexpr (Op::SUMS) {
        __shared__ float sums[2][N][THREADS];
        EACH_OF (N) {
            sums[0][i][threadIdx.y * blockDim.x + threadIdx.x] = first.at[i];
            sums[1][i][threadIdx.y * blockDim.x + threadIdx.x] = second.at[i];
        }
        __syncthreads();
        for (unsigned job = threadIdx.y; job < 2 * N && column < width; job += blockDim.y) {
            float sum = 0;
            for (unsigned row = 0; row < blockDim.y; row++)
                sum += sums[job / N][job % N][row * blockDim.x + threadIdx.x];
            partial[(2 * blockIdx.y + job / N) * width + column + job % N] = sum;
        }
    }
}

/* Returns how many partial sums each column has, in the scratch memory. */
template <class Op> static int64_t down_rows(const device *on, const Op &op, const alignment &needs) {
    const int64_t most_blocks = Op::SUMS ? 1024 : 8192, least_rows = 8;
    int64_t parts = 0;
    with_access(on->activation_type, needs, [&](auto chosen) {
        using A = decltype(chosen);
        unsigned across = 1;
        while (across < WARP && across * A::N < op.of.width)
            across *= 2;
        const unsigned columns = blocks_for(op.of.width, across * A::N), down = THREADS / across;
        parts = std::min(divide_up(most_blocks, columns), divide_up(op.of.rows, least_rows * down));
        CHECK(!Op::SUMS || 2 * parts * op.of.width * static_cast<int64_t>(sizeof(float)) <= SCRATCH_BYTES);
        launch(on, down_rows_kernel<Op, typename A::T, A::N>,
               {dim3(columns, static_cast<unsigned>(parts)), dim3(across, down)}, op, scratch<float>(on));
    });
    return parts;
}

/* A warp adds up a column's partial sums, and hands them to op.finish. */
template <class Op> __global__ void finish_sums_kernel(const Op op, const float *partial, int64_t parts) {
    const int64_t width = op.of.width, column = static_cast<int64_t>(blockIdx.x) * BLOCK_ROWS + threadIdx.y;
    if (column >= width)
        return;
    float first = 0, second = 0;
    for (int64_t part = threadIdx.x; part < parts; part += WARP) {
        first += partial[2 * part * width + column];
        second += partial[(2 * part + 1) * width + column];
    }
    first = lane_sum(first);
    second = lane_sum(second);
    if (threadIdx.x == 0)
        op.finish(column, first, second);
}

template <class Op> static void sum_down_rows(const device *on, const Op &op, const alignment &needs) {
    const int64_t parts = down_rows(on, op, needs);
    launch(on, finish_sums_kernel<Op>, {blocks_for(op.of.width, BLOCK_ROWS), dim3(WARP, BLOCK_ROWS)}, op,
           scratch<float>(on), parts);
}

DEVICE float inverse_deviation(const channel_batch &of, float epsilon, int64_t column) {
    return 1 / sqrtf(of.variance[column] + epsilon);
}

/* Around the mean of a few rows, which passes through the workspace, so that a large mean does not swallow a small
 * variance. */
struct moments_op : channel_moments_args {
    static constexpr bool SUMS = true;
    static constexpr int SAMPLES = 4;

    template <class T, int N> struct columns {
        pack<N> centre = {};

        DEVICE columns(const moments_op &a, int64_t column) {
            for (int sample = 0; sample < SAMPLES; sample++) {
                const pack<N> x =
                    load<T, N>(a.of.x, a.of.rows * (2 * sample + 1) / (2 * SAMPLES) * a.of.width + column);
                EACH_OF (N)
                    centre.at[i] += x.at[i] / SAMPLES;
            }
            if (blockIdx.y == 0 && threadIdx.y == 0)
                EACH_OF (N)
                    a.of.workspace[column + i] = centre.at[i];
        }

        DEVICE void take(const moments_op &a, int64_t at, pack<N> &sum, pack<N> &squares) const {
            const pack<N> x = load<T, N>(a.of.x, at);
            EACH_OF (N) {
                sum.at[i] += x.at[i] - centre.at[i];
                squares.at[i] += (x.at[i] - centre.at[i]) * (x.at[i] - centre.at[i]);
            }
        }
    };

    DEVICE void finish(int64_t column, float sum, float squares) const {
        const float rows = static_cast<float>(of.rows), shift = sum / rows, variance = squares / rows - shift * shift;
        channel_moments_store(this, column, of.workspace[column] + shift, variance < 0 ? 0 : variance);
    }
};

KERNEL(channel_moments) {
    sum_down_rows(on, moments_op{*args}, {{args->of.width}, {args->of.x}});
}

struct norm_op : batch_norm_args {
    static constexpr bool SUMS = false;

    template <class T, int N> struct columns {
        pack<N> mean, gain, bias;

        DEVICE columns(const norm_op &a, int64_t column) {
            EACH_OF (N) {
                mean.at[i] = a.of.mean[column + i];
                gain.at[i] = a.weight[column + i] * inverse_deviation(a.of, a.epsilon, column + i);
                bias.at[i] = a.bias[column + i];
            }
        }

        DEVICE void take(const norm_op &a, int64_t at, pack<N> &, pack<N> &) const {
            const pack<N> x = load<T, N>(a.of.x, at);
            pack<N> out = a.addend ? load<T, N>(a.addend, at) : pack<N>{};
            EACH_OF (N) {
                out.at[i] += (x.at[i] - mean.at[i]) * gain.at[i] + bias.at[i];
                out.at[i] = a.rectifies && out.at[i] < 0 ? 0 : out.at[i];
            }
            store<T, N>(a.out, at, out);
        }
    };
};

KERNEL(batch_norm) {
    down_rows(on, norm_op{*args}, {{args->of.width}, {args->of.x, args->addend, args->out}});
}

/* Leaves in the workspace each column's mean gradient, and how far a unit of x explains the rest. */
struct mask_and_sum_op : batch_norm_grad_args {
    static constexpr bool SUMS = true;

    template <class T, int N> struct columns {
        pack<N> mean;

        DEVICE columns(const mask_and_sum_op &a, int64_t column) {
            EACH_OF (N)
                mean.at[i] = a.of.mean[column + i];
        }

        DEVICE void take(const mask_and_sum_op &a, int64_t at, pack<N> &sum, pack<N> &along) const {
            const pack<N> x = load<T, N>(a.of.x, at);
            pack<N> grad = load<T, N>(a.out_grad, at);
            if (a.rectified) {
                const pack<N> out = load<T, N>(a.rectified, at);
                EACH_OF (N)
                    grad.at[i] = out.at[i] > 0 ? grad.at[i] : 0;
                store<T, N>(a.out_grad, at, grad);
            }
            EACH_OF (N) {
                sum.at[i] += grad.at[i];
                along.at[i] += grad.at[i] * (x.at[i] - mean.at[i]);
            }
        }
    };

    DEVICE void finish(int64_t column, float sum, float along) const {
        const float inverse = inverse_deviation(of, epsilon, column), rows = static_cast<float>(of.rows);
        weight_grad[column] += along * inverse * factor;
        bias_grad[column] += sum * factor;
        of.workspace[column] = sum / rows;
        of.workspace[of.width + column] = along * inverse * inverse / rows;
    }
};

struct norm_grad_op : batch_norm_grad_args {
    static constexpr bool SUMS = false;

    template <class T, int N> struct columns {
        pack<N> mean, gain, mean_grad, pull;

        DEVICE columns(const norm_grad_op &a, int64_t column) {
            EACH_OF (N) {
                mean.at[i] = a.of.mean[column + i];
                gain.at[i] = a.weight[column + i] * inverse_deviation(a.of, a.epsilon, column + i);
                mean_grad.at[i] = a.of.workspace[column + i];
                pull.at[i] = a.of.workspace[a.of.width + column + i];
            }
        }

        DEVICE void take(const norm_grad_op &a, int64_t at, pack<N> &, pack<N> &) const {
            const pack<N> x = load<T, N>(a.of.x, at);
            pack<N> grad = load<T, N>(a.out_grad, at);
            EACH_OF (N)
                grad.at[i] = (grad.at[i] - mean_grad.at[i] - (x.at[i] - mean.at[i]) * pull.at[i]) * gain.at[i];
            store<T, N>(a.x_grad, at, grad);
        }
    };
};

KERNEL(batch_norm_grad) {
    const alignment needs = {{args->of.width}, {args->of.x, args->rectified, args->out_grad, args->x_grad}};
    sum_down_rows(on, mask_and_sum_op{*args}, needs);
    down_rows(on, norm_grad_op{*args}, needs);
}

} // namespace cuda_plugin
