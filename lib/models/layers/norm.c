#include "models/layers/norm.h"

static norm_layer declare(const scope *in, const char *name, int64_t width, norm_options options,
                          parameter_split split) {
    parameter_store *store = &in->model->parameters;
    norm_layer layer = {
        .epsilon = options.epsilon, .offset = options.kind == NORM_OFFSET, .centred = options.kind == NORM_CENTRED};
    layer.weight = parameters_add_split(store, in->group, 0, split);
    parameters_add_view(store, layer.weight, width, layer.offset ? INIT_ZEROS : INIT_ONES, "%s%s.weight", in->prefix,
                        name);
    if (options.kind == NORM_LAYER) {
        layer.bias = parameters_add(in->group, 0);
        parameters_add_view(store, layer.bias, width, INIT_ZEROS, "%s%s.bias", in->prefix, name);
    }
    return layer;
}

norm_layer norm_declare(const scope *in, const char *name, int64_t width, norm_options options) {
    return declare(in, name, width, options, (parameter_split){.axis = SPLIT_NONE});
}

norm_layer norm_declare_split(const scope *in, const char *name, int64_t width, norm_options options) {
    CHECK(options.kind == NORM_RMS || options.kind == NORM_OFFSET);
    return declare(in, name, width, options, (parameter_split){.axis = SPLIT_ROWS});
}
