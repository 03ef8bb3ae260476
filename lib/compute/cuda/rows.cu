#include "compute/cuda/column_sums.h"

namespace cuda_plugin {

struct plain_terms : column_sum_args {
    template <class T, int N> DEVICE pack<N> at(int64_t row, int64_t column) const {
        return load<T, N>(x, row * width + column);
    }
};

KERNEL(column_sum) {
    add_column_sums(on, plain_terms{*args}, args->rows, args->width, args->factor, args->out,
                    {{args->width}, {args->x}});
}

template <class T, int N> DEVICE void store_sum(void *out, const void *addend, int64_t index, pack<N> values) {
    if (addend) {
        const pack<N> other = load<T, N>(addend, index);
        EACH_OF (N)
            values.at[i] += other.at[i];
    }
    store<T, N>(out, index, values);
}

struct add_op : add_args {
    template <class T, int N> DEVICE void apply(int64_t index) const {
        store_sum<T, N>(out, b, index, load<T, N>(a, index));
    }
};

KERNEL(add) {
    each_element(on, on->activation_type, add_op{*args}, args->count, {{args->count}, {args->a, args->b, args->out}});
}

struct multiply_op : multiply_args {
    template <class T, int N> DEVICE void apply(int64_t index) const {
        pack<N> values = load<T, N>(a, index);
        const float whole_factor = multiply_factor(this);
        EACH_OF (N)
            values.at[i] *= whole_factor;
        if (b) {
            const pack<N> other = load<T, N>(b, index);
            EACH_OF (N)
                values.at[i] *= other.at[i];
        }
        store_sum<T, N>(out, addend, index, values);
    }
};

KERNEL(multiply) {
    each_element(on, on->activation_type, multiply_op{*args}, args->count,
                 {{args->count}, {args->a, args->b, args->addend, args->out}});
}

struct copy_op : copy_columns_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        pack<N> values = {};
        if (x)
            values = load<T, N>(x, row * stride + column);
        store_sum<T, N>(out, accumulate ? out : nullptr, row * copy_out_stride(this) + column, values);
    }
};

KERNEL(copy_columns) {
    each_pack(on, on->activation_type, copy_op{*args}, args->rows, args->width,
              {{args->width, args->stride, args->out_stride}, {args->x, args->out}});
}

struct gather_op : gather_rows_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t place = held_place(held, index[row]), from = place * width + column;
        pack<N> values = {};
        if (place >= 0)
            values = table_type == DTYPE_F32    ? load<float, N>(table, from)
                     : table_type == DTYPE_BF16 ? load<bf16, N>(table, from)
                                                : load<fp16, N>(table, from);
        store_sum<T, N>(out, addend, row * width + column, values);
    }
};

KERNEL(gather_rows) {
    CHECK(dtype_is_float(args->table_type));
    each_pack(on, on->activation_type, gather_op{*args}, args->rows, args->width,
              {{args->width}, {args->table, args->addend, args->out}});
}

/* In the sorted order, the thread at the start of a run of equal indices adds the whole run. */
struct scatter_op : scatter_rows_args {
    DEVICE int32_t index_at(int64_t place) const { return index[order[place]]; }

    DEVICE int64_t run_end(int64_t start, int32_t target) const {
        int64_t inside = start, reach = 1;
        for (; inside + reach < rows && index_at(inside + reach) == target; reach *= 2)
            inside += reach;
        while (reach /= 2)
            if (inside + reach < rows && index_at(inside + reach) == target)
                inside += reach;
        return inside + 1;
    }

    template <class T, int N> DEVICE void apply(int64_t start, int64_t column) const {
        const int32_t target = index_at(start);
        const int64_t own = held_place(held, target);
        if (own < 0 || target == skipped || (start > 0 && index_at(start - 1) == target))
            return;
        const int64_t end = run_end(start, target); /* known beforehand, so that the loads below can overlap */
        pack<N> sum = load<float, N>(table, own * width + column);
#pragma unroll 8
        for (int64_t place = start; place < end; place++) {
            const pack<N> term = load<T, N>(x, order[place] * width + column);
            EACH_OF (N)
                sum.at[i] = __fadd_rn(sum.at[i], __fmul_rn(term.at[i], factor));
        }
        store<float, N>(table, own * width + column, sum);
    }
};

KERNEL(scatter_rows) {
    each_pack(on, on->activation_type, scatter_op{*args}, args->rows, args->width,
              {{args->width}, {args->x, args->table}});
}

struct dropout_op : dropout_args {
    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const uint32_t key = dropout_row_key(&mask, row, 0);
        pack<N> values = load<T, N>(x, row * width + column);
        EACH_OF (N)
            values.at[i] *= dropout_factor(&mask, key, column + i);
        store_sum<T, N>(out, addend, row * width + column, values);
    }
};

KERNEL(dropout) {
    each_pack(on, on->activation_type, dropout_op{*args}, args->rows, args->width,
              {{args->width}, {args->x, args->addend, args->out}});
}

} // namespace cuda_plugin
