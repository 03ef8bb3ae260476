#include "compute/gpu.h"

#include <dlfcn.h>

#include "base/text.h"
#include "compute/device.h"
#include "compute/plugin.h"

bool gpu_find(const gpu_backend **backend, int *gpus, error *err) {
    *gpus = 0;
    /* Asked first, since the plug-in's libraries are large and most machines without a driver lack them too. */
    if (!getenv(PLUGIN_FOLDER_VARIABLE) && !dlopen("libcuda.so.1", RTLD_LAZY))
        return fail(err, ERR_INPUT, "no NVIDIA driver was found: libcuda.so.1 is missing");
    return plugin_load("cuda", (const void **)backend, err) && (*backend)->count(gpus, err);
}

int64_t gpu_attention_workspace_floats(const device *on, const attention_shape *shape, bool gradient) {
    const attention_layout *layout = &shape->layout;
    if (on->settings.precision == DTYPE_F32 || layout->alibi)
        return gradient ? shape->tokens * layout->heads : 0;
    const int64_t longest_scores = 8192, fixed_floats = 4 << 20, tokens = gpu_size_bucket(shape->tokens);
    int64_t floats = fixed_floats + tokens * (8 * layout->heads + 16);
    if (!gradient)
        return floats;
    if (layout->heads > layout->kv_heads) /* the keys' and values' gradients, for each query head and summed */
        floats += tokens * (2 * layout->heads + layout->kv_heads) * layout->head_width;
    /* Then the queries' gradient in floats; or, to add in a fixed order, every score's in 16 bits. */
    const int64_t length = MIN(gpu_length_bucket(shape->longest_record), longest_scores);
    const int64_t scores = on->settings.may_vary ? 0 : MAX(tokens, length) * layout->heads * length / 2;
    return floats + MAX(tokens * attention_qkv_width(layout), scores);
}

int64_t gpu_convolution_workspace_floats(const device *on, const window_shape *shape) {
    const int64_t most_bytes = 256 << 20, side = window_out_side(shape);
    const int64_t image_bytes = activation_bytes(on, side * side * window_depth(shape));
    const int64_t split_sums = 16 * gpu_filter_floats(shape) * (int64_t)sizeof(float); /* of cuDNN's weight gradient */
    const int64_t room = MAX(image_bytes, MIN(shape->images * image_bytes + split_sums, most_bytes));
    return gpu_filter_floats(shape) + divide_up(room, sizeof(float));
}
