#define FLOAT_ACTIVATIONS
#include "reduce.h"

void reduce_in_order(device *host, const float *const *parts, int part_count, int64_t count, float *out,
                     double *square_sum) {
    const int64_t most = 32768;
    for (int64_t at = 0; at < count; at += most) {
        int64_t piece = MIN(most, count - at);
        if (part_count == 1)
            device_write(host, out + at, parts[0] + at, piece * (int64_t)sizeof *out);
        for (int part = 1; part < part_count; part++)
            LAUNCH(host, add, .count = piece, .a = part == 1 ? parts[0] + at : out + at, .b = parts[part] + at,
                   .out = out + at);
        if (square_sum)
            LAUNCH(host, square_sum, .count = piece, .x = out + at, .out = square_sum);
    }
}
