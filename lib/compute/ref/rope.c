#include "compute/ref/ref.h"
#include "compute/rope_angles.h"

KERNEL(rope) {
    const int64_t half = args->width / 2;
    for (int64_t r = 0; r < args->rows; r++) {
        const float *angles = rope_angles(args, r);
        for (int64_t head = 0; head < args->heads; head++) {
            float *x = args->x + r * args->stride + head * args->head_width;
            for (int64_t i = 0; i < half; i++) {
                double cosine = angles[i], sine = args->reverse ? -angles[half + i] : angles[half + i];
                double first = x[i], second = x[half + i];
                x[i] = (float)(first * cosine - second * sine);
                x[half + i] = (float)(second * cosine + first * sine);
            }
        }
    }
}
