#include "models/layers/norm.h"

static parameter *declare_vector(const scope *in, const char *name, const char *part, int64_t width, view_init init) {
    parameter *vector = parameters_add(in->group, 0);
    parameters_add_view(&in->model->parameters, vector, width, init, "%s%s.%s", in->prefix, name, part);
    return vector;
}

norm_layer norm_declare(const scope *in, const char *name, int64_t width, norm_options options) {
    norm_layer layer = {.weight = declare_vector(in, name, "weight", width, INIT_ONES), .epsilon = options.epsilon};
    if (options.kind == NORM_LAYER)
        layer.bias = declare_vector(in, name, "bias", width, INIT_ZEROS);
    return layer;
}
