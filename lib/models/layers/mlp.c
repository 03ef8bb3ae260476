#include "models/layers/mlp.h"

tensor *mlp_apply(tape *t, const mlp_layer *layer, tensor *x, tensor *residual) {
    tensor *hidden = op_gate(t, consume(op_linear(t, x, &layer->up, NULL)), layer->kind);
    return op_linear_dropout(t, consume(hidden), &layer->down, layer->output_dropout, residual);
}

void mlp_declare(const scope *in, mlp_layer *layer, const mlp_options *options) {
    const int64_t width = in->model->architecture->width, hidden = options->hidden_width;
    const int64_t inputs = gate_inputs(options->kind);
    CHECK(inputs == 2 ? !options->transposed : !options->gate);
    layer->kind = options->kind;
    layer->output_dropout = declare_dropout(in, options->down, options->output_dropout);
    layer->up.transposed = layer->down.transposed = options->transposed;
    declare_linear(in, &layer->up, inputs == 2 && !options->gate ? SHARE_HALVES : SHARE_OUTPUTS, width, options->bias,
                   options->gate ? MODULES({options->gate, hidden, 0}, {options->up, hidden, 0})
                                 : MODULES({options->up, inputs * hidden, 0}));
    declare_linear(in, &layer->down, SHARE_INPUTS, hidden, options->bias,
                   MODULES({options->down, width, options->output_gain}));
}
