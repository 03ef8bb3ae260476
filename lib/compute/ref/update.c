#include <string.h>

#include "base/random.h"
#include "compute/ref/ref.h"
#include "formats/dynamic8.h"

KERNEL(square_sum) {
    for (int64_t i = 0; i < args->count; i++)
        *args->out += (double)args->x[i] * args->x[i];
}

static void narrow_weights(const device *on, const update_operands *updated) {
    if (updated->narrowed)
        dtype_narrow(on->settings.precision.matrices, updated->weights, updated->narrowed, updated->count);
}

static void adamw_element(const update_operands *on, const adamw_factors *by, int64_t i, float *mean, float *variance) {
    float gradient = on->gradient[i] * on->gradient_scale;
    *mean = *mean * by->beta1 + gradient * by->rest1;
    *variance = *variance * by->beta2 + gradient * gradient * by->rest2;
    float change = *mean * by->step_size / (sqrtf(*variance) * by->root_scale + by->epsilon);
    on->weights[i] = on->weights[i] * by->decay_factor - change;
    on->cleared[i] = 0;
}

KERNEL(adamw) {
    for (int64_t i = 0; i < args->on.count; i++)
        adamw_element(&args->on, &args->by, i, &args->mean[i], &args->variance[i]);
    narrow_weights(on, &args->on);
}

KERNEL(adamw8bit) {
    for (int64_t first = 0; first < args->on.count; first += DYNAMIC8_BLOCK) {
        const int64_t count = MIN((int64_t)DYNAMIC8_BLOCK, args->on.count - first);
        float mean[DYNAMIC8_BLOCK] = {0}, variance[DYNAMIC8_BLOCK] = {0};
        dtype_widen_range(DTYPE_DYNAMIC8, args->mean, first, count, mean);
        dtype_widen_range(DTYPE_UDYNAMIC8, args->variance, first, count, variance);
        for (int64_t i = 0; i < count; i++)
            adamw_element(&args->on, &args->by, first + i, &mean[i], &variance[i]);
        dtype_narrow(DTYPE_DYNAMIC8, mean, dtype_at(DTYPE_DYNAMIC8, args->mean, first), DYNAMIC8_BLOCK);
        dtype_narrow(DTYPE_UDYNAMIC8, variance, dtype_at(DTYPE_UDYNAMIC8, args->variance, first), DYNAMIC8_BLOCK);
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
