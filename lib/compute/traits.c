#include "compute/traits.h"

#include "base/text.h"
#include "compute/gpu.h"

static const device_traits cpu_traits = {.name = "cpu", .label = "CPU", .row_alignment = 1};

static const device_traits cuda_traits = {.name = "cuda",
                                          .label = "GPU",
                                          .has_streams = true,
                                          .has_own_memory = true,
                                          .margin_bytes = GPU_MARGIN_BYTES,
                                          .has_graphs = true,
                                          .has_libraries = true,
                                          .stores_narrow_activations = true,
                                          .wants_long_passes = true,
                                          .row_alignment = 128,
                                          .widest_head = GPU_WIDEST_HEAD};

const device_traits *device_traits_of(const char *table) {
    return text_equal(table, cuda_traits.name) ? &cuda_traits : &cpu_traits;
}
