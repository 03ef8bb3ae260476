/* Runs each kernel of a device against `ref`, on made-up data at sizes around the vectors and tiles. Outputs and
 * workspaces start as NaN, and every array is followed by a guard. The tests and `gradpipe doctor` share this. */
#pragma once

#include "compute/device.h"

typedef struct trial trial;

typedef struct {
    const char *name;
    void (*attempt)(trial *);
} kernel_trial;

/* One for each kernel, then a zeroed one. */
extern const kernel_trial kernel_trials[];
/* At USUAL_SEED, calls like a real model's: a library that declines one of them is at fault. */
extern const kernel_trial usual_trials[];
enum { USUAL_SEED = 1 };

/* False for a kernel that the device's traits rule out. */
bool trial_applies(const kernel_trial *kernel, const device *on);

/* The seed picks the sizes and the data, which are the same on every device of one precision. Seed 0 is the largest. */
trial *trial_run(const kernel_trial *kernel, device *on, uint64_t seed);
void trial_free(trial *self);

/* Within the precision's tolerance; or bit for bit, where that is asked for or the kernel is specified so. */
bool trial_matches(const trial *got, const trial *expected, bool same_bits, error *err);

/* ---- For the files of trials ---- */

/* How an array is stored. Its values are floats in any case, rounded as that storage would round them. */
typedef enum { AS_FLOAT, AS_BF16, AS_F16, AS_ACTIVATION, AS_BITS, AS_SCRATCH } trial_storage;

typedef struct {
    trial_storage storage;
    int64_t count;
    void *on_device;
    float *result;
} trial_array;

struct trial {
    const kernel_trial *kernel;
    device *on;
    uint64_t seed;
    int64_t a, b, c; /* sizes */
    bool is_large;   /* asks the experts and the delta rule for more blocks than a GPU runs at once */
    bool exact, overran;
    bool is_beyond_device; /* as its traits say, so nothing was run */
    VECTOR(trial_array) arrays;
};

/* A number below `count`, which depends on the seed and the site. */
int64_t trial_pick(const trial *self, uint64_t site, int64_t count);

/* Each gives device memory. All but scratch is compared afterwards, so an input must stay as it is. */
void *trial_copy(trial *self, trial_storage storage, int64_t count, const void *words);
void *trial_random(trial *self, trial_storage storage, int64_t count, float deviation);

/* Attention forward and backward, over records that start at `offsets` [records + 1]. */
void trial_attend(trial *t, attention_layout layout, const int32_t *offsets, int64_t records, float grad_deviation);

/* Each list has a file of its own. */
#define DECLARE_TRIAL(name) void try_##name(trial *t);
ADAPTER_KERNELS(DECLARE_TRIAL)
BALANCE_KERNELS(DECLARE_TRIAL)
CACHE_KERNELS(DECLARE_TRIAL)
DELTA_KERNELS(DECLARE_TRIAL)
EXPERT_KERNELS(DECLARE_TRIAL)
HEAD_KERNELS(DECLARE_TRIAL)
IMAGE_KERNELS(DECLARE_TRIAL)
MIXER_KERNELS(DECLARE_TRIAL)

/* Every fourth seed tries the products on 4-bit weights. */
static inline bool trial_is_of_four_bits(const trial *t) {
    return t->seed % 4 == 3;
}

dtype trial_four_bit_type(const trial *t);
const void *trial_four_bit_weights(trial *t, dtype type, int64_t count);
void try_four_bit_matmul(trial *t);
