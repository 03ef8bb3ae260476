#include "compute/cpu/cpu.h"

KERNEL(normalize_pixels) {
    const pixel_rule rule = args->rule;
#pragma omp parallel for num_threads(threads_for(on, args->count))
    for (int64_t pixel = 0; pixel < args->count; pixel++)
        for (int channel = 0; channel < rule.channels; channel++)
            args->out[pixel * rule.channels + channel] =
                pixel_normalized(&rule, args->pixels + pixel * PIXEL_CHANNELS, channel);
}

KERNEL(cut_patches) {
    const pixel_rule rule = args->rule;
    const int64_t patch = args->patch, rows = args->images * patch_rows(args), width = patch_width(args);
#pragma omp parallel for num_threads(threads_for(on, rows *width))
    for (int64_t row = 0; row < rows; row++) {
        const int64_t corner = patch_corner(args, row);
        activation *out = args->out + row * width;
        if (corner < 0) {
            memset(out, 0, (size_t)width * sizeof *out);
            continue;
        }
        for (int channel = 0; channel < rule.channels; channel++)
            for (int64_t y = 0; y < patch; y++, out += patch) {
                const uint8_t *line = args->pixels + (corner + y * args->side) * PIXEL_CHANNELS;
                for (int64_t x = 0; x < patch; x++)
                    out[x] = pixel_normalized(&rule, line + x * PIXEL_CHANNELS, channel);
            }
    }
}

/* The pixels that one pixel is joined to by the window, as offsets, and through which taps. */
typedef struct {
    int count;
    int64_t offsets[MOST_KERNEL * MOST_KERNEL];
    float taps[MOST_KERNEL * MOST_KERNEL];
} neighbours;

INLINE void find_neighbours(neighbours *found, const window_shape *s, bool readers, int64_t image, int64_t y,
                            int64_t x) {
    const int64_t side = readers ? window_out_side(s) : s->side;
    found->count = 0;
    for (int64_t down = 0; down < s->kernel; down++) {
        const int64_t row = readers ? window_reader(s, y, down) : window_source(s, y, down);
        for (int64_t across = 0; row >= 0 && across < s->kernel; across++) {
            const int64_t column = readers ? window_reader(s, x, across) : window_source(s, x, across);
            found->offsets[found->count] = ((image * side + row) * side + column) * s->inputs;
            found->taps[found->count] = (float)(down * s->kernel + across);
            found->count += column >= 0;
        }
    }
}

KERNEL(max_pool) {
    const window_shape s = args->shape;
    const int64_t side = window_out_side(&s);
#pragma omp parallel for num_threads(threads_for(on, window_in_pixels(&s) * s.inputs))
    for (int64_t row = 0; row < s.images * side; row++) {
        for (int64_t x = 0, at = row * side * s.inputs; x < side; x++, at += s.inputs) {
            neighbours of;
            find_neighbours(&of, &s, false, row / side, row % side, x);
            CHECK(of.count > 0);
            LANEWISE(s.inputs, {
                vec highest = vec_load(args->x + of.offsets[0] + i, n), choice = vec_of(of.taps[0]);
                for (int next = 1; next < of.count; next++) {
                    const vec value = vec_load(args->x + of.offsets[next] + i, n);
                    const vec_mask wins = (value > highest) | vec_is_nan(value);
                    highest = vec_select(wins, value, highest);
                    choice = vec_select(wins, vec_of(of.taps[next]), choice);
                }
                vec_store(args->out + at + i, highest, n);
                vec_store(args->choice + at + i, choice, n);
            });
        }
    }
}

KERNEL(max_pool_grad) {
    const window_shape s = args->shape;
#pragma omp parallel for num_threads(threads_for(on, window_in_pixels(&s) * s.inputs))
    for (int64_t row = 0; row < s.images * s.side; row++) {
        for (int64_t x = 0, at = row * s.side * s.inputs; x < s.side; x++, at += s.inputs) {
            neighbours of;
            find_neighbours(&of, &s, true, row / s.side, row % s.side, x);
            LANEWISE(s.inputs, {
                vec sum = {0};
                for (int next = 0; next < of.count; next++)
                    sum += (vec)((vec_load(args->choice + of.offsets[next] + i, n) == of.taps[next]) &
                                 (vec_mask)vec_load(args->out_grad + of.offsets[next] + i, n));
                vec_store(args->x_grad + at + i, sum, n);
            });
        }
    }
}

KERNEL(average_pool) {
    const int64_t width = args->width;
#pragma omp parallel for num_threads(threads_for(on, args->images * args->pixels * width))
    for (int64_t image = 0; image < args->images; image++) {
        float *sums = memset(args->to + image * width, 0, (size_t)width * sizeof(float));
        for (int64_t pixel = 0; pixel < args->pixels; pixel++)
            row_add(sums, sums, args->from + (image * args->pixels + pixel) * width, width);
        row_scale(sums, sums, 1 / (float)args->pixels, width);
    }
}

KERNEL(average_pool_grad) {
    const int64_t width = args->width;
#pragma omp parallel for num_threads(threads_for(on, args->images * args->pixels * width))
    for (int64_t row = 0; row < args->images * args->pixels; row++)
        row_scale(args->to + row * width, args->from + row / args->pixels * width, 1 / (float)args->pixels, width);
}
