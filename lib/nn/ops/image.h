/* The ops that read images. In a convolutional network, a tensor has a row for each image: [side, side, channels]. */
#pragma once

#include "nn/ops/ops.h"

/* A convolution, and the batch norm that follows it. */
typedef struct {
    parameter *filters; /* [outputs, inputs * kernel * kernel] */
    int64_t kernel, stride;
    parameter *weight, *bias;
    parameter *running; /* in the store's tracked group: the means, the variances, and how many passes they have seen */
} convolution_layer;

/* The images of the tape's rows. */
tensor *op_pixels(tape *t, const pixel_rule *rule);

/* batch_norm(convolution(x)), + residual unless that is NULL, and then ReLU if it `rectifies`. When recording, the norm
 * uses the pass's own statistics, and advances the store's copy of the running statistics. Otherwise it uses the
 * running statistics. */
tensor *op_convolve(tape *t, tensor *x, const convolution_layer *layer, tensor *residual, bool rectifies);

tensor *op_max_pool(tape *t, tensor *x, int64_t kernel, int64_t stride);
/* Leaves one pixel. */
tensor *op_average_pool(tape *t, tensor *x);

typedef struct {
    const pixel_rule *pixels;
    int64_t image_size, patch_size;
    linear_layer projection; /* of a patch, [channels, patch_size, patch_size] */
    parameter *class_token;
} patch_layer;

/* The images of the tape's rows as a vision transformer's tokens: the class token, and then each patch's projection. */
tensor *op_embed_patches(tape *t, const patch_layer *layer);
