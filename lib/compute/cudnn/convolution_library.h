/* The cuDNN plug-in's convolutions, through the library's plain C calls. As with fused_library.h, it knows nothing of
 * the rest of gradpipe, and a failure leaves its cause in `why`. */
#pragma once

#include "compute/cudnn/fused_library.h"

enum : int64_t { CONVOLUTION_FORWARD, CONVOLUTION_INPUT_GRAD, CONVOLUTION_WEIGHT_GRAD };
enum : int64_t { CONVOLUTION_FP32, CONVOLUTION_BF16, CONVOLUTION_FP16 };

/* Images and filters have their channels last, and are all of one type. All fields are too, to compare as bytes. */
struct convolution_request {
    int64_t direction, type, deterministic;
    int64_t images, side, inputs, outputs, kernel, stride;
    int64_t room_bytes; /* of the workspace */
};

/* Device memory. Of the first three, the direction says which is the result, and `out` is a gradient unless it is. */
struct convolution_buffers {
    void *x, *filters, *out;
    void *workspace;
    bool accumulate; /* add to the result rather than overwrite it */
};

struct convolution_handle;
struct convolution_plan;

struct convolution_library {
    convolution_handle *(*open)(void *stream, fused_cause &why);
    void (*close)(convolution_handle *); /* with its plans */
    /* By cuDNN's heuristics and never by timing, so that a resumed run chooses the same. */
    convolution_plan *(*plan)(convolution_handle *, const convolution_request &, fused_cause &why);
    bool (*run)(convolution_handle *, const convolution_plan *, const convolution_buffers &, fused_cause &why);
};

extern const convolution_library cudnn_convolutions;
