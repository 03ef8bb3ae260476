#include "compute/precision.h"

#include "base/text.h"

static const struct {
    const char *name;
    precision_policy policy;
} precisions[PRECISION_COUNT] = {
    [PRECISION_FP32] = {"fp32", {.activations = DTYPE_F32, .matrices = DTYPE_F32}},
    [PRECISION_BF16] = {"bf16", {.activations = DTYPE_BF16, .matrices = DTYPE_BF16}},
    [PRECISION_FP16] = {"fp16", {.activations = DTYPE_F16, .matrices = DTYPE_F16, .scales_loss = true}},
};

precision_policy precision_of(precision_kind kind) {
    return precisions[kind].policy;
}

const char *precision_name(precision_policy policy) {
    for (precision_kind kind = 0;; kind++) {
        CHECK(kind < PRECISION_COUNT);
        const precision_policy each = precision_of(kind);
        if (each.activations == policy.activations && each.matrices == policy.matrices)
            return precisions[kind].name;
    }
}

bool precision_from_name(const char *name, precision_kind *out) {
    for (*out = 0; *out < PRECISION_COUNT; ++*out)
        if (text_equal(name, precisions[*out].name))
            return true;
    return false;
}
