/* What transformers' ResNets and timm's share: all but the config and the names of the tensors. */
#pragma once

#include "models/architecture.h"

enum { RESNET_MOST_STAGES = 16, RESNET_MOST_CHANNELS = 1 << 16, BOTTLENECK_EXPANSION = 4 };

/* The modules of a convolution and of its batch norm. */
typedef struct {
    const char *convolution, *norm;
} convolution_names;

typedef struct {
    const char *stem_prefix;
    /* A layer's prefix is `before_stage`, its stage's number, `before_layer` and its own number. */
    const char *before_stage, *before_layer;
    int first_stage;
    convolution_names stem, shortcut, path[3];
    const char *classifier;
} resnet_names;

typedef struct {
    const resnet_names *names;
    int64_t stem_width, stages, widths[RESNET_MOST_STAGES], depths[RESNET_MOST_STAGES];
    int64_t narrow_widths[RESNET_MOST_STAGES]; /* within a bottleneck */
    bool bottleneck, first_stage_halves, strides_early;
    bool starts_as_shortcuts; /* among random weights, each layer's last norm multiplies by 0 */
} resnet_shape;

/* A number for each stage. Leaves `sizes` alone if the key is missing. Returns how many there are, or else 4. */
int64_t resnet_read_sizes(config_reader *reader, const json_t *json, const char *key, int64_t least, int64_t most,
                          int64_t *sizes);
/* Fills in the common fields that follow from the shape. */
void resnet_describe(const resnet_shape *shape, model_architecture *architecture);
void resnet_build(model *self, int64_t positions);
