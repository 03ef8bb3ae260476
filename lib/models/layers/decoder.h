/* A transformer decoder's layer: a mixer, such as attention, and then an MLP, each with a norm and a residual. */
#pragma once

#include "models/layers/attention.h"
#include "models/layers/deltanet.h"
#include "models/layers/experts.h"
#include "models/layers/short_convolution.h"

typedef enum {
    NORM_BEFORE_BRANCH,        /* x + branch(norm(x)) */
    NORM_BEFORE_RESIDUAL,      /* norm(x) + branch(norm(x)) */
    NORM_AFTER_BRANCH,         /* x + post_norm(branch(x)) */
    NORM_AROUND_BRANCH,        /* x + post_norm(branch(norm(x))) */
    NORM_BEFORE_SCALED_BRANCH, /* x + branch_scale * branch(norm(x)) */
} norm_placement;

/* What carries information between a record's tokens. */
typedef enum { MIXER_ATTENTION, MIXER_DELTANET, MIXER_SHORT_CONVOLUTION } mixer_kind;

typedef struct {
    /* The names in the model's files of the norms that the placement has. */
    const char *attention_norm, *mlp_norm, *attention_post_norm, *mlp_post_norm;
    norm_options norm;
    norm_placement placement;
    float branch_scale;
    mixer_kind mixer; /* only its options are read */
    attention_options attention;
    deltanet_options deltanet;
    short_convolution_options short_convolution;
    bool has_experts; /* in place of the MLP */
    mlp_options mlp;
    experts_options experts;
} decoder_options;

/* Pushes the block of layer `index`, whose tensors' names start with `stack`.`index`. Call it for each layer in turn.
 */
void decoder_declare(model *self, const char *stack, int64_t index, const decoder_options *options);
