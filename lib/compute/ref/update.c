#include <string.h>

#include "base/random.h"
#include "compute/ref/ref.h"

KERNEL(square_sum) {
    for (int64_t i = 0; i < args->count; i++)
        *args->out += (double)args->x[i] * args->x[i];
}

static void narrow_weights(const device *on, const update_operands *updated) {
    if (updated->narrowed)
        dtype_narrow(on->settings.precision.matrices, updated->weights, updated->narrowed, updated->count);
}

KERNEL(adamw) {
    for (int64_t i = 0; i < args->on.count; i++) {
        float gradient = args->on.gradient[i] * args->on.gradient_scale;
        float mean = args->mean[i] * args->beta1 + gradient * args->rest1;
        float variance = args->variance[i] * args->beta2 + gradient * gradient * args->rest2;
        float change = mean * args->step_size / (sqrtf(variance) * args->root_scale + args->epsilon);
        args->on.weights[i] = args->on.weights[i] * args->decay_factor - change;
        args->mean[i] = mean;
        args->variance[i] = variance;
        args->on.cleared[i] = 0;
    }
    narrow_weights(on, &args->on);
}

KERNEL(sgd) {
    for (int64_t i = 0; i < args->on.count; i++) {
        float direction = args->on.gradient[i] * args->on.gradient_scale + args->on.weights[i] * args->weight_decay;
        if (args->velocity) {
            float velocity = args->velocity[i] = args->velocity[i] * args->momentum + direction;
            direction = args->nesterov ? direction + velocity * args->momentum : velocity;
        }
        args->on.weights[i] -= direction * args->lr;
        args->on.cleared[i] = 0;
    }
    narrow_weights(on, &args->on);
}

KERNEL(hash_sum) {
    for (int64_t i = 0; i < args->count; i++) {
        uint32_t bits;
        memcpy(&bits, &args->x[i], sizeof bits);
        *args->out += random_bits(args->key, (uint64_t)piece_index(&args->piece, args->first + i) << 32 | bits);
    }
}
