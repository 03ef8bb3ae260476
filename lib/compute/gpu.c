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
    return plugin_check_features(err) && plugin_load("cuda", (const void **)backend, err) &&
           (*backend)->count(gpus, err);
}

/* Each query head, key head and value head has a sum in floats, and 8 more words hold its facts and turns. */
static int64_t own_gradient_floats(const attention_shape *shape) {
    const attention_layout *layout = &shape->layout;
    return shape->tokens * (layout->heads + 2 * layout->kv_heads) * (round_up(layout->head_width, 16) + 8) + 4;
}

bool gpu_cudnn_takes_heads(const device *on, const attention_layout *layout) {
    const int64_t widest = on->settings.capability == 0 || on->settings.capability / 10 == 9 ? 256 : 128;
    return precision_is_mixed(on->settings.precision) && !gpu_is_turing(on->settings.capability) && !layout->alibi &&
           !layout->interleaved && layout->score_cap == 0 && layout->head_width % 8 == 0 &&
           layout->head_width <= widest;
}

int64_t gpu_cudnn_usual_floats(const attention_shape *shape, bool gradient) {
    const attention_layout *layout = &shape->layout;
    const int64_t fixed_floats = 4 << 20, tokens = gpu_token_bucket(shape->tokens);
    const int64_t floats = fixed_floats + tokens * (8 * layout->heads + 16);
    if (!gradient || layout->heads == layout->kv_heads)
        return floats;
    /* The keys' and values' gradients, for each query head and summed. */
    return floats + tokens * (2 * layout->heads + layout->kv_heads) * layout->head_width;
}

int64_t gpu_attention_workspace_floats(const device *on, const attention_shape *shape, bool gradient) {
    const attention_layout *layout = &shape->layout;
    const bool keeps_order = gradient && !on->settings.may_vary;
    const int64_t own = gradient ? own_gradient_floats(shape) : 0;
    if (!gpu_cudnn_takes_heads(on, layout) || (keeps_order && !gpu_has_hopper_backward(on->settings.capability)))
        return own;
    const int64_t tokens = gpu_token_bucket(shape->tokens), sums = gradient ? tokens * attention_qkv_width(layout) : 0;
    /* The scores grow with the square of the length. Past 1 GiB, records go a few at a time or take another way. */
    const int64_t most_scores = 1 << 28, length = gpu_length_bucket(shape->longest_record);
    /* Two go into a float. Ragged records all count as the longest, so there is room for twice the tokens. */
    const int64_t wanted = MAX(MAX(tokens, length) * layout->heads * length, 1 << 23);
    const int64_t scores = keeps_order ? MIN(wanted, most_scores) : 0;
    return MAX(own, gpu_cudnn_usual_floats(shape, gradient) + MAX(sums, scores));
}

int64_t gpu_convolution_workspace_floats(const device *on, const window_shape *shape) {
    const int64_t most_bytes = 256 << 20, side = window_out_side(shape);
    const int64_t image_bytes = activation_bytes(on, side * side * window_depth(shape));
    const int64_t split_sums = 16 * gpu_filter_floats(shape) * (int64_t)sizeof(float); /* of cuDNN's weight gradient */
    const int64_t room = MAX(image_bytes, MIN(shape->images * image_bytes + split_sums, most_bytes));
    return gpu_filter_floats(shape) + divide_up(room, sizeof(float));
}
