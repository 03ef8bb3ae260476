#include "compute/checks/trials.h"

#include <string.h>

#include "base/random.h"
#include "base/text.h"

enum { GUARD_BYTES = 64, GUARD_BYTE = 0x5a };

static dtype stored_type(const trial *self, trial_storage storage) {
    return storage == AS_ACTIVATION ? self->on->activation_type : storage < AS_ACTIVATION ? (dtype)storage : DTYPE_F32;
}

static int64_t stored_bytes(const trial *self, const trial_array *array) {
    return dtype_bytes(stored_type(self, array->storage), array->count);
}

/* Few sizes, so that the device can use its blocks again. */
static int64_t block_bytes(const trial *self, const trial_array *array) {
    return gpu_size_bucket(stored_bytes(self, array) + GUARD_BYTES, 128);
}

int64_t trial_pick(const trial *self, uint64_t site, int64_t count) {
    return (int64_t)(random_bits(~self->seed, site) % (uint64_t)count);
}

/* `filled` is how many of the elements `words` gives. */
static void *add_array(trial *self, trial_storage storage, int64_t count, int64_t filled, const void *words) {
    trial_array array = {storage, count, NULL, NEW_ARRAY(float, filled + 1)};
    const dtype type = stored_type(self, storage);
    char *image = allocate((size_t)filled + 1, sizeof(float)), guard[GUARD_BYTES];
    if (storage == AS_ACTIVATION) {
        dtype_narrow(self->on->settings.precision.activations, words, image, filled);
        dtype_widen(self->on->settings.precision.activations, image, array.result, filled);
        words = array.result;
    }
    dtype_narrow(type, words, image, filled);
    array.on_device = device_take(self->on, block_bytes(self, &array));
    device_write(self->on, array.on_device, image, dtype_bytes(type, filled));
    device_write(self->on, (char *)array.on_device + stored_bytes(self, &array),
                 memset(guard, GUARD_BYTE, sizeof guard), sizeof guard);
    free(image);
    PUSH(&self->arrays, array);
    return array.on_device;
}

void *trial_copy(trial *self, trial_storage storage, int64_t count, const void *words) {
    return add_array(self, storage, count, count, words);
}

void *trial_random(trial *self, trial_storage storage, int64_t count, float deviation) {
    const int64_t filled = storage == AS_SCRATCH ? MIN(count, 1 << 18) : count; /* most of a GPU's is for cuDNN */
    float *values = NEW_ARRAY(float, filled + 1);
    if (isnan(deviation))
        memset(values, 0xff, (size_t)filled * sizeof *values);
    else
        random_normals(random_bits(self->seed, self->arrays.count), 0, filled, deviation, values);
    void *array = add_array(self, storage, count, filled, values);
    free(values);
    return array;
}

static void collect(trial *self, trial_array *array) {
    const int64_t end = stored_bytes(self, array), bytes = array->storage == AS_SCRATCH ? 0 : end;
    char *image = allocate(1, (size_t)bytes + GUARD_BYTES);
    device_read(self->on, image, (char *)array->on_device + end - bytes, bytes + GUARD_BYTES);
    device_release(self->on, array->on_device, block_bytes(self, array));
    for (int i = 0; i < GUARD_BYTES; i++)
        self->overran |= image[bytes + i] != GUARD_BYTE;
    dtype_widen(stored_type(self, array->storage), image, array->result, bytes ? array->count : 0);
    free(image);
}

bool trial_applies(const kernel_trial *kernel, const device *on) {
    return !on->traits.lacks_delta_rule || !text_starts(kernel->name, "delta_rule");
}

trial *trial_run(const kernel_trial *kernel, device *on, uint64_t seed) {
    static const int64_t sizes[] = {1, 2, 5, 6, 7, 15, 16, 17, 47, 48, 49, 97, 145, 293};
    trial *self = NEW(trial);
    *self = (trial){kernel, on, seed, .a = sizes[seed * 5 % COUNT(sizes)]};
    self->b = sizes[trial_pick(self, 50, COUNT(sizes))];
    self->c = sizes[trial_pick(self, 51, COUNT(sizes))];
    if (seed % 3 == 1) /* for 16-byte accesses */
        self->b = round_up(self->b, 8);
    if (seed == 0) /* several blocks in every direction */
        self->a = 101, self->b = 613, self->c = 601;
    kernel->attempt(self);
    EACH (array, &self->arrays)
        collect(self, array);
    return self;
}

void trial_free(trial *self) {
    EACH (array, &self->arrays)
        free(array->result);
    free(self->arrays.items);
    free(self);
}

static uint32_t bits_of(const float *value) {
    uint32_t bits;
    memcpy(&bits, value, sizeof bits);
    return bits;
}

bool trial_matches(const trial *got, const trial *expected, bool same_bits, error *err) {
    /* In 16 bits, four units in the last place: a GPU also rounds what goes into its tensor cores. */
    static const float tolerances[] = {[DTYPE_F32] = 1e-5F, [DTYPE_BF16] = 0x1p-5F, [DTYPE_F16] = 0x1p-8F};
    const char *name = got->kernel->name;
    if (got->overran)
        return fail(err, ERR_SYSTEM, "%s, seed %" PRIu64 ": it wrote past the end of an array", name, got->seed);
    for (size_t which = 0; !got->is_beyond_device && which < expected->arrays.count; which++) {
        const trial_array *have = &got->arrays.items[which], *want = &expected->arrays.items[which];
        const bool exact = same_bits || expected->exact || want->storage == AS_BITS;
        const float tolerance = tolerances[got->on->settings.precision.activations];
        for (int64_t i = 0; want->storage != AS_SCRATCH && i < want->count; i++) {
            const float *a = &have->result[i], *b = &want->result[i];
            if (expected->exact && !same_bits && want->storage == AS_ACTIVATION && isnan(*a) && isnan(*b))
                continue; /* a GPU gives every NaN that it rounds the same bits */
            if (exact ? bits_of(a) != bits_of(b) : !(fabsf(*a - *b) <= tolerance * (1 + fabsf(*b))))
                return fail(err, ERR_SYSTEM, "%s, seed %" PRIu64 ": element %" PRId64 " of array %zu is %.9g, not %.9g",
                            name, got->seed, i, which, *a, *b);
        }
    }
    return true;
}
