/* One convolution or gradient on a GPU, and the parts that convolution.cpp makes it from. */
#pragma once

#include "compute/cuda/common.h"

namespace cuda_plugin {

/* Between the files' order of the weights and [outputs, kernel, kernel, inputs], in the activations' type. The gradient
 * is added to, from an array of the type `type`. */
void filters_put_channels_last(const device *on, const window_shape &shape, const void *weights, void *filters);
void filters_add_gradient(const device *on, const window_shape &shape, const void *filters, dtype type, float factor,
                          float *weight_grad);

/* windows[output pixels, kernel, kernel, inputs] gets what each sees of x; folding is the gradient of that. */
void windows_unfold(const device *on, const window_shape &shape, const activation *x, activation *windows);
void windows_fold(const device *on, const window_shape &shape, const activation *windows, bool accumulate,
                  activation *x_grad);

} // namespace cuda_plugin
