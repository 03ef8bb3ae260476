/* A model: a config.json made into parameters and blocks. To add a family, write its file and list it in model.c. */
#pragma once

#include "formats/adapter.h"
#include "models/config.h"
#include "nn/ops/ops.h"
#include "nn/tape/blocks.h"

typedef struct model model;
typedef struct model_config model_config;

typedef struct {
    const char *type;                      /* config.json's model_type */
    const char *architecture, *classifier; /* transformers' classes */
    const void *traits;                    /* the family's own */
    /* Fills in the config, and returns the family's reading of it: one allocation. */
    void *(*read)(config_reader *reader, model_config *config);
    /* Declares the parameters and the blocks, for records of up to `positions` tokens. */
    void (*build)(model *self, int64_t positions);
} model_family;

/* Layers `first` to `end` - 1, which users write as first:end. */
typedef struct {
    int64_t first, end;
} layer_range;

struct model_config {
    const model_family *family;
    json_t *json; /* as an export writes it */
    int64_t vocabulary, max_positions, width, layers, heads, kv_heads, head_width, mlp_width;
    bool learns_positions; /* so max_positions cannot be passed */
    float init_deviation;
    const char *base_prefix;        /* that files of the model without its head leave out of their names */
    const char *tied_source;        /* the tensor that the language head is tied to, or NULL */
    const char *buffer_suffixes[2]; /* end the names of tensors that older files hold and the model derives */
    void *shape;
    json_t *saved_classes; /* the labels of the files' own classification head, or NULL */
    /* A vision model has no vocabulary, positions or heads. preprocessor.h completes these. */
    bool images;
    pixel_rule pixels;
    json_t *preprocessor; /* or NULL */

    /* The caller's choices. */
    json_t *classes; /* see model_config_classify; NULL for a language head */
    adapter_settings adapter;
    bool frozen; /* the base is never to train, adapter or not */
    /* Under tensor parallelism, after model_check_split. The tape that runs the model then needs its `tensor_group`. */
    parallel_rank place;
    sharding sharding; /* the tape then needs its `shard_prefetch` */
    bool recomputes;   /* its layers */
    /* Under remote blocks a client has all but the layers, and a server only the layers that it has `served`. */
    bool layers_are_remote;
    layer_range served;
};

bool model_config_read(const char *path, model_config *out, error *err);
void model_config_free(model_config *config);
/* Keeps a reference; `classes` may be NULL. */
void model_config_set_saved_classes(model_config *config, json_t *classes);
/* Asks for a classification head with these labels. */
void model_config_classify(model_config *config, const json_t *classes);

/* Whether a vision model's files have a head for other classes than it is to tell apart. */
bool model_config_replaces_head(const model_config *config);

/* Whether the model can be split over this many processes; if not, the error has the numbers and the sizes that work.
 */
bool model_check_split(const model_config *config, int64_t ranks, error *err);

/* Whether the device's kernels can run it. */
bool model_check_device(const model_config *config, const device *on, error *err);

/* A linear layer as the files know it: some outputs of one of ours. */
typedef struct {
    char *name;
    linear_layer *layer;
    int64_t first_output; /* among this rank's */
    int64_t outputs;      /* of all ranks */
    size_t block;
} linear_module;

struct model {
    const model_config *config;
    parameter_store parameters;
    block_list blocks;
    VECTOR(linear_module) modules;
    size_t first_layer; /* among the blocks */
    device *own_device; /* an outline's; else NULL */
};

/* The weights are allocated and zero. The config and the device must outlive the model. */
model *model_new(const model_config *config, device *on, int64_t positions, frozen_home frozen);
/* Its names, shapes and blocks, on a counting device of its own, so with no memory behind them. */
model *model_outline(const model_config *config);
void model_free(model *self);
/* How many logits the head gives. */
int64_t model_outputs(const model_config *config);
