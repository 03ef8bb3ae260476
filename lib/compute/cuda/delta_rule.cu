#include "compute/cuda/common.h"

namespace cuda_plugin {

void cuda_delta_rule(device *, const delta_rule_args *) {
    die("the gated delta rule has no CUDA kernel yet");
}

void cuda_delta_rule_grad(device *, const delta_rule_grad_args *) {
    die("the gated delta rule has no CUDA kernel yet");
}

} // namespace cuda_plugin
