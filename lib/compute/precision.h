/* A precision: the policy that says which types a device computes with. A zeroed policy is fp32. */
#pragma once

#include "formats/dtype.h"

typedef struct {
    dtype activations; /* what kernels round activations and their gradients to */
    dtype matrices;   /* what the ops read weight matrices as; vectors, master weights and their gradients are floats */
    bool scales_loss; /* the activations' range is too short for small gradients: see nn/optim/loss_scale.h */
} precision_policy;

typedef enum { PRECISION_FP32, PRECISION_BF16, PRECISION_FP16, PRECISION_COUNT } precision_kind;

/* For an option's `choices`, in the enum's order. */
#define PRECISION_NAMES "fp32|bf16|fp16"

precision_policy precision_of(precision_kind kind);
const char *precision_name(precision_policy policy);
bool precision_from_name(const char *name, precision_kind *out);

/* Whether activations are rounded to fewer bits than a float has. */
static inline bool precision_is_mixed(precision_policy policy) {
    return policy.activations != DTYPE_F32;
}
