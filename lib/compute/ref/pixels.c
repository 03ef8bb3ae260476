#include "compute/ref/ref.h"

KERNEL(normalize_pixels) {
    for (int64_t pixel = 0; pixel < args->count; pixel++)
        for (int channel = 0; channel < args->rule.channels; channel++)
            args->out[pixel * args->rule.channels + channel] =
                pixel_normalized(&args->rule, args->pixels + pixel * PIXEL_CHANNELS, channel);
}

KERNEL(cut_patches) {
    const int64_t patch = args->patch, width = patch_width(args);
    for (int64_t at = 0; at < args->images * patch_rows(args) * width; at++) {
        const int64_t corner = patch_corner(args, at / width),
                      pixel = corner + at / patch % patch * args->side + at % patch;
        const int channel = (int)(at % width / (patch * patch));
        args->out[at] = corner < 0 ? 0 : pixel_normalized(&args->rule, args->pixels + pixel * PIXEL_CHANNELS, channel);
    }
}

KERNEL(max_pool) {
    const window_shape *s = &args->shape;
    for (int64_t at = 0; at < window_out_pixels(s) * s->inputs; at++) {
        args->choice[at] = -1;
        for (int64_t tap = 0; tap < s->kernel * s->kernel; tap++) {
            const int64_t source = window_source_pixel(s, at / s->inputs, tap);
            const float value = source < 0 ? 0 : args->x[source * s->inputs + at % s->inputs];
            if (source >= 0 && (args->choice[at] < 0 || value > args->out[at] || isnan(value)))
                args->out[at] = value, args->choice[at] = (float)tap;
        }
    }
}

KERNEL(max_pool_grad) {
    const window_shape *s = &args->shape;
    for (int64_t at = 0; at < window_in_pixels(s) * s->inputs; at++) {
        args->x_grad[at] = 0;
        for (int64_t tap = 0; tap < s->kernel * s->kernel; tap++) {
            const int64_t reader = window_reader_pixel(s, at / s->inputs, tap),
                          from = reader * s->inputs + at % s->inputs;
            if (reader >= 0 && args->choice[from] == (float)tap)
                args->x_grad[at] += args->out_grad[from];
        }
    }
}

KERNEL(average_pool) {
    for (int64_t at = 0; at < args->images * args->width; at++) {
        double sum = 0;
        for (int64_t pixel = 0; pixel < args->pixels; pixel++)
            sum += args->from[(at / args->width * args->pixels + pixel) * args->width + at % args->width];
        args->to[at] = (float)(sum / (double)args->pixels);
    }
}

KERNEL(average_pool_grad) {
    for (int64_t at = 0; at < args->images * args->pixels * args->width; at++)
        args->to[at] =
            args->from[at / args->width / args->pixels * args->width + at % args->width] / (float)args->pixels;
}
