#include "models/layers/short_convolution.h"

tensor *short_convolution_apply(tape *t, const short_convolution_layer *layer, tensor *x, tensor *residual) {
    tensor *mixed = op_causal_convolution(t, consume(op_linear(t, x, &layer->input, NULL)), &layer->convolution);
    return op_linear(t, consume(mixed), &layer->output, residual);
}

void short_convolution_declare(const scope *in, short_convolution_layer *layer,
                               const short_convolution_options *options) {
    const int64_t width = in->model->architecture->width;
    declare_linear(in, &layer->input, SHARE_THIRDS, width, options->bias, MODULES({options->input, 3 * width, 0}));
    layer->convolution.gated = true;
    layer->convolution.weight = declare_taps(in, options->convolution, width, options->taps, (row_sections){0});
    layer->convolution.cached_state =
        cache_plan_add_state(&in->model->cache, (options->taps - 1) * layer->convolution.weight->rows);
    if (options->bias)
        layer->convolution.bias =
            declare_split_vector(in, path_format("%s.bias", options->convolution).text, width, INIT_ZEROS);
    declare_linear(in, &layer->output, SHARE_INPUTS, width, options->bias, MODULES({options->output, width, 0}));
}
