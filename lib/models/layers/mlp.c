#include "models/layers/mlp.h"

#include "base/text.h"
#include "nn/ops/chunks.h"

gate_kind mlp_read_kind(config_reader *reader, const json_t *json, const char *key, const char *fallback, bool gated) {
    static const struct {
        const char *name;
        gate_kind plain, gated; /* GATE_KINDS if it is not built */
    } known[] = {{"silu", GATE_KINDS, GATE_SWIGLU},
                 {"swish", GATE_KINDS, GATE_SWIGLU},
                 {"sigmoid", GATE_KINDS, GATE_SIGMOID},
                 {"gelu", GATE_GELU_EXACT, GATE_GEGLU_EXACT},
                 {"gelu_python", GATE_GELU_EXACT, GATE_GEGLU_EXACT},
                 {"gelu_pytorch_tanh", GATE_GELU, GATE_GEGLU},
                 {"gelu_python_tanh", GATE_GELU, GATE_GEGLU},
                 {"gelu_new", GATE_GELU, GATE_GEGLU},
                 {"gelu_fast", GATE_GELU, GATE_GEGLU},
                 {"gelu_accurate", GATE_GELU, GATE_GEGLU},
                 {"relu", GATE_RELU, GATE_KINDS},
                 {"tanh", GATE_TANH, GATE_KINDS}};
    const char *name = config_text(reader, json, key, fallback);
    for (size_t i = 0; i < COUNT(known); i++) {
        const gate_kind kind = gated ? known[i].gated : known[i].plain;
        if (text_equal(name, known[i].name) && kind != GATE_KINDS)
            return kind;
    }
    config_refuse(reader, key, "\"%s\" is not supported; %s are", name,
                  gated ? "silu, gelu, gelu_pytorch_tanh and sigmoid" : "gelu, gelu_new, relu and tanh");
    return gated ? GATE_SWIGLU : GATE_GELU;
}

static tensor *mlp_forward(tape *t, const void *weights, tensor *x, tensor *second, tensor *residual) {
    const mlp_layer *layer = weights;
    (void)second;
    tensor *hidden = op_gate(t, consume(op_linear(t, x, &layer->up, NULL)), layer->kind);
    dropout_site dropout = layer->hidden_dropout;
    dropout.on_targets = layer->down.on_targets;
    if (tape_mask(t, dropout).rate > 0)
        hidden = op_dropout(t, consume(hidden), dropout, NULL);
    return op_linear_dropout(t, consume(hidden), &layer->down, layer->output_dropout, residual);
}

tensor *mlp_apply(tape *t, const mlp_layer *layer, tensor *x, tensor *residual) {
    if (!tape_takes_chunks(t))
        return mlp_forward(t, layer, x, NULL, residual);
    return op_in_chunks(t, (rowwise_part){mlp_forward, layer, &layer->down, layer->down.on_targets}, x, NULL, residual);
}

void mlp_declare(const scope *in, mlp_layer *layer, const mlp_options *options) {
    const int64_t width = in->model->architecture->width, hidden = options->hidden_width;
    const int64_t inputs = gate_inputs(options->kind);
    CHECK(inputs == 2 ? !options->transposed : !options->gate);
    layer->kind = options->kind;
    layer->hidden_dropout = declare_dropout(in, options->up, options->hidden_dropout);
    layer->hidden_dropout.first_column = (uint32_t)rank_first(in->model->parameters.place, hidden);
    layer->output_dropout = declare_dropout(in, options->down, options->output_dropout);
    layer->up.transposed = layer->down.transposed = options->transposed;
    declare_linear(in, &layer->up, inputs == 2 && !options->gate ? SHARE_HALVES : SHARE_OUTPUTS, width, options->bias,
                   options->gate ? MODULES({options->gate, hidden, 0}, {options->up, hidden, 0})
                                 : MODULES({options->up, inputs * hidden, 0}));
    declare_linear(in, &layer->down, SHARE_INPUTS, hidden, options->bias,
                   MODULES({options->down, width, options->output_gain}));
}
