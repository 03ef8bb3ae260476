#include "compute/cuda/launch.h"
#include "compute/rope_angles.h"

namespace cuda_plugin {

/* A column counts the first halves of what turns in the heads, end to end. */
struct rope_op : rope_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int half = static_cast<int>(width / 2);
        const int head = static_cast<int>(column) / half, pair = static_cast<int>(column) % half;
        const int64_t at = row * stride + head * head_width + pair;
        const float *angles = rope_angles(this, row);
        const pack<N> cosine = load<float, N>(angles, pair), sine = load<float, N>(angles, pair + half);
        const pack<N> first = load<T, N>(x, at), second = load<T, N>(x, at + half);
        pack<N> new_first, new_second;
        EACH_OF (N) {
            const float turn = reverse ? -sine.at[i] : sine.at[i];
            new_first.at[i] = first.at[i] * cosine.at[i] - second.at[i] * turn;
            new_second.at[i] = second.at[i] * cosine.at[i] + first.at[i] * turn;
        }
        store<T, N>(x, at, new_first);
        store<T, N>(x, at + half, new_second);
    }
};

KERNEL(rope) {
    const int64_t half = args->width / 2;
    each_pack(on, on->activation_type, rope_op{*args}, args->rows, args->heads * half,
              {{half, args->head_width, args->stride}, {args->x, args->table, args->long_table}});
}

} // namespace cuda_plugin
