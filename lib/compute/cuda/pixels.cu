/* Whatever moves images' elements about: pooling, and the copies around a convolution. */
#include "compute/cuda/convolution.h"
#include "compute/cuda/launch.h"

namespace cuda_plugin {

/* For the small or irregular ones, which gain nothing from wide accesses. */
template <class Op> static void each_scalar(const device *on, dtype type, const Op &op, int64_t count) {
    with_type(type, [&](auto chosen) {
        launch(on, each_element_kernel<Op, typename decltype(chosen)::T, 1>, {blocks_for(count, 256), 256}, op, count);
    });
}

struct pixels_op : normalize_pixels_args {
    template <class T, int N> DEVICE void apply(int64_t pixel) const {
        EACH_OF (PIXEL_CHANNELS)
            if (i < rule.channels)
                store<T, 1>(out, pixel * rule.channels + i,
                            {pixel_normalized(&rule, pixels + pixel * PIXEL_CHANNELS, i)});
    }
};

KERNEL(normalize_pixels) {
    each_scalar(on, on->activation_type, pixels_op{*args}, args->count);
}

/* A thread takes one place in a patch, in all channels. */
struct patches_op : cut_patches_args {
    template <class T, int N> DEVICE void apply(int64_t at) const {
        const int64_t area = patch * patch, row = at / area, corner = patch_corner(this, row);
        const int place = static_cast<int>(at - row * area), across = static_cast<int>(patch);
        const int64_t pixel = corner + place / across * side + place % across;
        EACH_OF (PIXEL_CHANNELS)
            if (i < rule.channels)
                store<T, 1>(out, (row * rule.channels + i) * area + place,
                            {corner < 0 ? 0 : pixel_normalized(&rule, pixels + pixel * PIXEL_CHANNELS, i)});
    }
};

KERNEL(cut_patches) {
    each_scalar(on, on->activation_type, patches_op{*args},
                args->images * patch_rows(args) * args->patch * args->patch);
}

/* Calls visit(tap, index) for the same channel of each pixel that the window joins to the element `at`: the sources of
 * an output, or the readers of an input, in which a pixel has `width` elements. */
template <bool READERS, class Visit>
DEVICE void each_neighbour(const window_shape &s, int64_t at, int64_t width, const Visit &visit) {
    const int64_t own_side = READERS ? s.side : window_out_side(&s), side = READERS ? window_out_side(&s) : s.side;
    const int64_t pixel = at / s.inputs, row = pixel / own_side, image = row / own_side;
    for (int down = 0; down < s.kernel; down++) {
        const int64_t y = READERS ? window_reader(&s, row % own_side, down) : window_source(&s, row % own_side, down);
        for (int across = 0; y >= 0 && across < s.kernel; across++) {
            const int64_t x =
                READERS ? window_reader(&s, pixel % own_side, across) : window_source(&s, pixel % own_side, across);
            if (x >= 0)
                visit(down * static_cast<int>(s.kernel) + across,
                      ((image * side + y) * side + x) * width + at % s.inputs);
        }
    }
}

struct max_pool_op : max_pool_args {
    template <class T, int N> DEVICE void apply(int64_t at) const {
        pack<N> highest = {}, taps = {};
        bool is_first = true;
        each_neighbour<false>(shape, at, shape.inputs, [&](int tap, int64_t source) {
            const pack<N> values = load<T, N>(x, source);
            EACH_OF (N)
                if (is_first || values.at[i] > highest.at[i] || !(values.at[i] <= INFINITY))
                    highest.at[i] = values.at[i], taps.at[i] = static_cast<float>(tap);
            is_first = false;
        });
        store<T, N>(out, at, highest);
        store<T, N>(choice, at, taps);
    }
};

KERNEL(max_pool) {
    const int64_t width = args->shape.inputs;
    each_element(on, on->activation_type, max_pool_op{*args}, window_out_pixels(&args->shape) * width,
                 {{width}, {args->x, args->out, args->choice}});
}

struct max_pool_grad_op : max_pool_grad_args {
    template <class T, int N> DEVICE void apply(int64_t at) const {
        pack<N> sum = {};
        each_neighbour<true>(shape, at, shape.inputs, [&](int tap, int64_t reader) {
            const pack<N> taps = load<T, N>(choice, reader), grad = load<T, N>(out_grad, reader);
            EACH_OF (N)
                sum.at[i] += taps.at[i] == static_cast<float>(tap) ? grad.at[i] : 0;
        });
        store<T, N>(x_grad, at, sum);
    }
};

KERNEL(max_pool_grad) {
    const int64_t width = args->shape.inputs;
    each_element(on, on->activation_type, max_pool_grad_op{*args}, window_in_pixels(&args->shape) * width,
                 {{width}, {args->out_grad, args->choice, args->x_grad}});
}

struct average_op : average_pool_args {
    template <class T, int N> DEVICE void apply(int64_t at) const {
        float sum = 0;
        for (int64_t pixel = 0; pixel < pixels; pixel++)
            sum += load<T, 1>(from, (at / width * pixels + pixel) * width + at % width).at[0];
        store<T, 1>(to, at, {sum / static_cast<float>(pixels)});
    }
};

KERNEL(average_pool) {
    each_scalar(on, on->activation_type, average_op{*args}, args->images * args->width);
}

struct average_grad_op : average_pool_args {
    template <class T, int N> DEVICE void apply(int64_t at) const {
        const float share = load<T, 1>(from, at).at[0] / static_cast<float>(pixels);
        for (int64_t pixel = 0; pixel < pixels; pixel++)
            store<T, 1>(to, (at / width * pixels + pixel) * width + at % width, {share});
    }
};

KERNEL(average_pool_grad) {
    each_scalar(on, on->activation_type, average_grad_op{*args}, args->images * args->width);
}

/* Puts the weights' channels last; or, with a `weight_grad`, adds to that from such an order. */
struct reorder_op {
    int64_t inputs, taps;
    const void *from;
    void *to;
    float *weight_grad;
    float factor;

    template <class T, int N> DEVICE void apply(int64_t at) const {
        const int64_t row = at / inputs, in_files = (row / taps * inputs + at % inputs) * taps + row % taps;
        if (weight_grad)
            weight_grad[in_files] += load<T, 1>(from, at).at[0] * factor;
        else
            store<T, 1>(to, at, load<T, 1>(from, in_files));
    }
};

void filters_put_channels_last(const device *on, const window_shape &shape, const void *weights, void *filters) {
    each_scalar(on, on->activation_type,
                reorder_op{shape.inputs, shape.kernel * shape.kernel, weights, filters, nullptr, 0},
                shape.outputs * window_depth(&shape));
}

void filters_add_gradient(const device *on, const window_shape &shape, const void *filters, dtype type, float factor,
                          float *weight_grad) {
    each_scalar(on, type, reorder_op{shape.inputs, shape.kernel * shape.kernel, filters, nullptr, weight_grad, factor},
                shape.outputs * window_depth(&shape));
}

struct unfold_op {
    window_shape shape;
    const activation *x;
    activation *windows;

    template <class T, int N> DEVICE void apply(int64_t at) const {
        const int64_t taps = shape.kernel * shape.kernel, row = at / shape.inputs;
        const int64_t source = window_source_pixel(&shape, row / taps, row % taps);
        store<T, N>(windows, at, source < 0 ? pack<N>{} : load<T, N>(x, source * shape.inputs + at % shape.inputs));
    }
};

void windows_unfold(const device *on, const window_shape &shape, const activation *x, activation *windows) {
    each_element(on, on->activation_type, unfold_op{shape, x, windows},
                 window_out_pixels(&shape) * window_depth(&shape), {{shape.inputs}, {x, windows}});
}

struct fold_op {
    window_shape shape;
    const activation *windows;
    bool accumulate;
    activation *x_grad;

    template <class T, int N> DEVICE void apply(int64_t at) const {
        pack<N> sum = accumulate ? load<T, N>(x_grad, at) : pack<N>{};
        each_neighbour<true>(shape, at, window_depth(&shape), [&](int tap, int64_t reader) {
            const pack<N> term = load<T, N>(windows, reader + tap * shape.inputs);
            EACH_OF (N)
                sum.at[i] += term.at[i];
        });
        store<T, N>(x_grad, at, sum);
    }
};

void windows_fold(const device *on, const window_shape &shape, const activation *windows, bool accumulate,
                  activation *x_grad) {
    each_element(on, on->activation_type, fold_op{shape, windows, accumulate, x_grad},
                 window_in_pixels(&shape) * shape.inputs, {{shape.inputs}, {windows, x_grad}});
}

} // namespace cuda_plugin
