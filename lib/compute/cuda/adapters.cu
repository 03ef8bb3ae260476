#include "compute/cuda/column_sums.h"

namespace cuda_plugin {

template <int N> DEVICE pack<N> load_stored(dtype type, const void *array, int64_t index) {
    return type == DTYPE_F32    ? load<float, N>(array, index)
           : type == DTYPE_BF16 ? load<bf16, N>(array, index)
                                : load<fp16, N>(array, index);
}

template <int N> DEVICE void add_to(pack<N> &sum, const pack<N> &term) {
    EACH_OF (N)
        sum.at[i] += term.at[i];
}

struct load_values_op : load_values_args {
    template <class T, int N> DEVICE void apply(int64_t index) const {
        store<T, N>(out, index, load_stored<N>(type, values, index));
    }
};

KERNEL(load_values) {
    each_element(on, on->activation_type, load_values_op{*args}, args->count,
                 {{args->count}, {args->values, args->out}});
}

/* A warp takes an output. The Gram matrix is symmetric, so its lanes read along a row. */
static __global__ void dora_scales_kernel(const dora_scales_args a) {
    const int64_t output = run_of_warp(), first = output * a.rank;
    float change = 0;
    for (int64_t r = threadIdx.x; output < a.outputs && r < a.rank; r += WARP) {
        float gram_up = 0;
        for (int64_t q = 0; q < a.rank; q++)
            gram_up += a.gram[q * a.rank + r] * load_stored<1>(a.up_type, a.up, first + q).at[0];
        change += load_stored<1>(a.up_type, a.up, first + r).at[0] *
                  (2 * a.cross[r * a.outputs + output] + a.scale * gram_up);
    }
    change = lane_sum(change);
    if (output >= a.outputs || threadIdx.x > 0)
        return;
    const float square = a.squares[output] + a.scale * change, inverse = square <= 0 ? 0 : 1 / sqrtf(square);
    a.inverse_norms[output] = inverse;
    a.scales[output] = a.magnitudes[output] * inverse;
}

KERNEL(dora_scales) {
    launch(on, dora_scales_kernel, warp_for_each(args->outputs), *args);
}

struct scale_columns_op : scale_columns_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t at = row * stride + column;
        pack<N> values = load<T, N>(x, at), factors = {};
        if (scales)
            factors = load<float, N>(scales, column);
        EACH_OF (N)
            values.at[i] *= factors.at[i] + shift;
        if (bias)
            add_to(values, load<float, N>(bias, column));
        if (addend)
            add_to(values, load<T, N>(addend, at));
        if (float_out)
            store<float, N>(out, at, values);
        else
            store<T, N>(out, at, values);
    }
};

KERNEL(scale_columns) {
    each_pack(on, on->activation_type, scale_columns_op{*args}, args->rows, args->width,
              {{args->width, args->stride}, {args->x, args->scales, args->bias, args->addend, args->out}});
}

struct dot_terms : column_dots_args {
    template <class T, int N> DEVICE pack<N> at(int64_t row, int64_t column) const {
        pack<N> term = load<T, N>(a, row * stride + column);
        const pack<N> other = load<T, N>(b, row * stride + column), weight = load<float, N>(weights, column);
        EACH_OF (N)
            term.at[i] *= other.at[i] * weight.at[i];
        return term;
    }
};

KERNEL(column_dots) {
    add_column_sums(on, dot_terms{*args}, args->rows, args->width, args->factor, args->out,
                    {{args->width, args->stride}, {args->a, args->b, args->weights}});
}

/* For kernels whose neighbouring elements lie apart in memory. */
template <class Op> static void each_single(const device *on, const Op &op, int64_t rows, int64_t width) {
    with_type(on->activation_type, [&](auto chosen) {
        const dim3 grid(blocks_for(width, WARP), std::min(blocks_for(rows, BLOCK_ROWS), 65535U));
        launch(on, each_pack_kernel<Op, typename decltype(chosen)::T, 1>, {grid, dim3(WARP, BLOCK_ROWS)}, op, rows,
               width);
    });
}

struct gather_columns_op : gather_columns_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t place = held_place(held, index[row]);
        set_element<T>(out, row * width + column,
                       place < 0 ? 0 : load_stored<1>(table_type, table, column * held.count + place).at[0]);
    }
};

KERNEL(gather_columns) {
    each_single(on, gather_columns_op{*args}, args->rows, args->width);
}

/* In the sorted order, the thread at the start of a run of equal indices adds the whole run. */
struct scatter_columns_op : scatter_columns_args {
    template <class T, int N> DEVICE void apply(int64_t start, int64_t column) const {
        const int32_t target = index[order[start]];
        const int64_t own = held_place(held, target);
        if (own < 0 || target == skipped || (start > 0 && index[order[start - 1]] == target))
            return;
        float sum = table[column * held.count + own];
        for (int64_t place = start; place < rows && index[order[place]] == target; place++)
            sum += factor * element<T>(x, order[place] * width + column);
        table[column * held.count + own] = sum;
    }
};

KERNEL(scatter_columns) {
    each_single(on, scatter_columns_op{*args}, args->rows, args->width);
}

struct replace_rows_op : replace_rows_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int32_t place = index[row] < 0 ? -1 : slots[index[row]];
        if (column == 0)
            places[row] = place;
        if (place >= 0)
            store<T, N>(out, row * width + column, load_stored<N>(table_type, table, place * width + column));
    }
};

KERNEL(replace_rows) {
    each_pack(on, on->activation_type, replace_rows_op{*args}, args->rows, args->width,
              {{args->width}, {args->table, args->out}});
}

struct move_columns_op : move_columns_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t place = held_place(held, ids[column]), in_few = row * count + column;
        if (takes)
            set_element<T>(few, in_few, place < 0 ? 0 : element<T>(all, row * stride + place));
        if (place >= 0)
            set_element<T>(all, row * stride + place, takes ? 0 : element<T>(few, in_few));
    }
};

KERNEL(move_columns) {
    each_single(on, move_columns_op{*args}, args->rows, args->count);
}

} // namespace cuda_plugin
