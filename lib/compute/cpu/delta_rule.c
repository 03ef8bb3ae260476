/* The gated delta rule, token by token. */
#include "compute/cpu/cpu.h"

int64_t NAMED(delta_workspace_floats)(const device *on, const delta_shape *shape, bool gradient) {
    return ref_kernels.delta_workspace_floats(on, shape, gradient);
}

KERNEL(delta_rule) {
    ref_kernels.delta_rule(on, args);
}

KERNEL(delta_rule_grad) {
    ref_kernels.delta_rule_grad(on, args);
}
