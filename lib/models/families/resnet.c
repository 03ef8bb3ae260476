#include "models/families/resnet.h"

#include "formats/safetensors.h"
#include "models/families/families.h"
#include "models/layers/norm.h"
#include "nn/ops/image.h"
#include "nn/store/tracking.h"

enum { STEM_KERNEL = 7, POOL_KERNEL = 3 };

typedef struct {
    const pixel_rule *pixels;
    convolution_layer convolution;
} stem_weights;

static tensor *stem_forward(tape *t, const void *weights, tensor *x) {
    const stem_weights *w = weights;
    (void)x;
    return op_max_pool(t, op_convolve(t, op_pixels(t, w->pixels), &w->convolution, NULL, true), POOL_KERNEL, 2);
}

typedef struct {
    convolution_layer shortcut; /* without filters where the shape stays */
    convolution_layer path[3];
    int length;
} layer_weights;

static tensor *layer_forward(tape *t, const void *weights, tensor *x) {
    const layer_weights *w = weights;
    tensor *residual = w->shortcut.filters ? consume(op_convolve(t, x, &w->shortcut, NULL, false)) : x;
    for (int i = 0; i < w->length; i++)
        x = op_convolve(t, x, &w->path[i], i == w->length - 1 ? residual : NULL, true);
    return x;
}

static tensor *pool_forward(tape *t, const void *weights, tensor *x) {
    (void)weights;
    return op_average_pool(t, x);
}

/* The rest is the config, and the table from the files' tensors to these weights. */

static convolution_layer declare_convolution(const scope *in, convolution_names name, int64_t inputs, int64_t outputs,
                                             int64_t kernel, int64_t stride) {
    parameter_store *store = &in->model->parameters;
    convolution_layer layer = {parameters_add(in->group, inputs * kernel * kernel), kernel, .stride = stride};
    tensor_view *filters =
        parameters_add_view(store, layer.filters, outputs, INIT_NORMAL, "%s%s.weight", in->prefix, name.convolution);
    filters->kernel = kernel;
    filters->gain = sqrtf(2 / (float)(outputs * kernel * kernel));
    const norm_layer norm = norm_declare(in, name.norm, outputs, (norm_options){.kind = NORM_LAYER});
    layer.weight = norm.weight, layer.bias = norm.bias;
    layer.running = parameters_add(tracking_group(store), 0);
    parameters_add_view(store, layer.running, outputs, INIT_ZEROS, "%s%s.running_mean", in->prefix, name.norm);
    parameters_add_view(store, layer.running, outputs, INIT_ONES, "%s%s.running_var", in->prefix, name.norm);
    parameters_add_view(store, layer.running, 1, INIT_ZEROS, "%s%s." PASS_COUNTER_NAME, in->prefix, name.norm)
        ->is_counter = true;
    return layer;
}

static void declare_stem(model *self) {
    const resnet_shape *s = self->architecture->shape;
    const scope in = scope_new(self, "%s", s->names->stem_prefix);
    stem_weights *w = NEW(stem_weights);
    w->pixels = &self->tuning.pixels;
    w->convolution =
        declare_convolution(&in, s->names->stem, self->architecture->channels, s->stem_width, STEM_KERNEL, 2);
    PUSH(&self->blocks, (block){stem_forward, w, .groups = {in.group}});
}

static void declare_layer(model *self, int64_t stage, int64_t index, int64_t inputs) {
    const resnet_shape *s = self->architecture->shape;
    const resnet_names *names = s->names;
    const scope in = scope_new(self, "%s%" PRId64 "%s%" PRId64 ".", names->before_stage, names->first_stage + stage,
                               names->before_layer, index);
    const int64_t outputs = s->widths[stage], narrow = s->narrow_widths[stage];
    const int64_t stride = index == 0 && (stage > 0 || s->first_stage_halves) ? 2 : 1;
    const bool early = s->strides_early;
    layer_weights *w = NEW(layer_weights);
    if (inputs != outputs || stride > 1)
        w->shortcut = declare_convolution(&in, names->shortcut, inputs, outputs, 1, stride);
    if (s->bottleneck) {
        w->path[w->length++] = declare_convolution(&in, names->path[0], inputs, narrow, 1, early ? stride : 1);
        w->path[w->length++] = declare_convolution(&in, names->path[1], narrow, narrow, 3, early ? 1 : stride);
        w->path[w->length++] = declare_convolution(&in, names->path[2], narrow, outputs, 1, 1);
    } else {
        w->path[w->length++] = declare_convolution(&in, names->path[0], inputs, outputs, 3, stride);
        w->path[w->length++] = declare_convolution(&in, names->path[1], outputs, outputs, 3, 1);
    }
    EACH (view, &self->parameters.views)
        if (s->starts_as_shortcuts && view->owner == w->path[w->length - 1].weight)
            view->init = INIT_ZEROS;
    PUSH(&self->blocks, (block){layer_forward, w, .groups = {in.group}});
}

/* A plan may be made before the classes are known. */
static void declare_classifier(model *self) {
    parameter_store *store = &self->parameters;
    const char *name = ((const resnet_shape *)self->architecture->shape)->names->classifier;
    parameter_group *group = parameters_add_group(store);
    const int64_t classes = MAX(model_outputs(self), 2), width = self->architecture->width;
    parameter *weight = parameters_add(group, width), *biases = parameters_add(group, 0);
    weight->role = ROLE_HEAD;
    parameters_add_view(store, weight, classes, INIT_UNIFORM, "%s.weight", name)->of_classifier = true;
    tensor_view *bias = parameters_add_view(store, biases, classes, INIT_UNIFORM, "%s.bias", name);
    bias->of_classifier = true;
    bias->gain = 1 / sqrtf((float)width);
    self->output = (output_layer){.weight = weight, .bias = biases};
    PUSH(&self->blocks, (block){pool_forward, NULL, .groups = {group}});
}

void resnet_build(model *self, int64_t positions) {
    const resnet_shape *s = self->architecture->shape;
    (void)positions;
    declare_stem(self);
    self->first_layer = self->blocks.count;
    for (int64_t stage = 0, inputs = s->stem_width; stage < s->stages; stage++)
        for (int64_t index = 0; index < s->depths[stage]; index++, inputs = s->widths[stage])
            declare_layer(self, stage, index, inputs);
    declare_classifier(self);
}

int64_t resnet_read_sizes(config_reader *reader, const json_t *json, const char *key, int64_t least, int64_t most,
                          int64_t *sizes) {
    const json_t *list = config_get(json, key);
    const size_t count = json_array_size(list);
    bool valid = count >= 1 && count <= RESNET_MOST_STAGES;
    for (size_t i = 0; valid && i < count; i++) {
        const int64_t size = json_integer_value(json_array_get(list, i));
        valid = size >= least && size <= most;
        sizes[i] = valid ? size : least;
    }
    if (list && !valid)
        config_refuse(reader, key, "must list 1 to %d whole numbers from %" PRId64 " to %" PRId64, RESNET_MOST_STAGES,
                      least, most);
    return valid ? (int64_t)count : 4;
}

void resnet_describe(const resnet_shape *shape, model_architecture *architecture) {
    for (int64_t stage = 0; stage < shape->stages; stage++)
        architecture->layers += shape->depths[stage];
    architecture->input = INPUT_PIXELS;
    architecture->width = shape->widths[shape->stages - 1];
    architecture->init_deviation = 1; /* each tensor has its own gain */
}

#define WITHIN(module) \
    { module ".convolution", module ".normalization" }
static const resnet_names transformers_names = {
    .stem_prefix = "resnet.embedder.",
    .before_stage = "resnet.encoder.stages.",
    .before_layer = ".layers.",
    .stem = WITHIN("embedder"),
    .shortcut = WITHIN("shortcut"),
    .path = {WITHIN("layer.0"), WITHIN("layer.1"), WITHIN("layer.2")},
    .classifier = "classifier.1",
};

static void *resnet_read(config_reader *reader, model_architecture *architecture) {
    const json_t *json = architecture->json;
    resnet_shape *s = NEW(resnet_shape);
    *s = (resnet_shape){&transformers_names, .widths = {256, 512, 1024, 2048}, .depths = {3, 4, 6, 3}};
    const char *type = config_text(reader, json, "layer_type", "bottleneck");
    s->bottleneck = text_equal(type, "bottleneck");
    if (!s->bottleneck && !text_equal(type, "basic"))
        config_refuse(reader, "layer_type", "\"%s\" is not supported; basic and bottleneck are", type);
    const char *gate = config_text(reader, json, "hidden_act", "relu");
    if (!text_equal(gate, "relu"))
        config_refuse(reader, "hidden_act", "\"%s\" is not supported; relu is", gate);
    architecture->channels = config_size(reader, json, "num_channels", PIXEL_CHANNELS);
    if (architecture->channels != 1 && architecture->channels != PIXEL_CHANNELS)
        config_refuse(reader, "num_channels", "must be 3 (RGB) or 1 (grey)");
    s->stem_width = config_bounded(reader, json, "embedding_size", 64, RESNET_MOST_CHANNELS);
    s->stages = resnet_read_sizes(reader, json, "hidden_sizes", s->bottleneck ? BOTTLENECK_EXPANSION : 1,
                                  RESNET_MOST_CHANNELS, s->widths);
    if (resnet_read_sizes(reader, json, "depths", 1, MOST_LAYERS / RESNET_MOST_STAGES, s->depths) != s->stages)
        config_refuse(reader, "depths", "must have a number for each of the %" PRId64 " hidden_sizes", s->stages);
    s->first_stage_halves = config_flag(reader, json, "downsample_in_first_stage", false);
    s->strides_early = config_flag(reader, json, "downsample_in_bottleneck", false);
    for (int64_t stage = 0; stage < s->stages; stage++)
        s->narrow_widths[stage] = s->widths[stage] / BOTTLENECK_EXPANSION;
    resnet_describe(s, architecture);
    architecture->base_prefix = "resnet.";
    return s;
}

const model_family resnet_family = {"resnet", "ResNetForImageClassification", "ResNetForImageClassification",
                                    resnet_read, resnet_build};
