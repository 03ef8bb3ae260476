/* A model: a config.json made into parameters and blocks. To add a family, write its file and list it in model.c. */
#pragma once

#include "models/config.h"
#include "nn/span.h"

typedef struct model model;
typedef struct model_config model_config;

typedef struct {
    const char *type;         /* config.json's model_type */
    const char *architecture; /* transformers' class */
    const void *traits;       /* the family's own */
    /* Fills in the config, and returns the family's reading of it: one allocation. */
    void *(*read)(config_reader *reader, model_config *config);
    /* Declares the parameters and the blocks, for records of up to `positions` tokens. */
    void (*build)(model *self, int64_t positions);
} model_family;

struct model_config {
    const model_family *family;
    json_t *json; /* as an export writes it */
    int64_t vocabulary, max_positions;
    float init_deviation;
    const char *base_prefix;   /* that files of the model without its head leave out of their names */
    const char *tied_copy;     /* a tensor that files may hold although it is tied, or NULL */
    const char *tied_source;   /* the tensor that it is tied to */
    const char *buffer_suffix; /* ends the names of tensors that older files hold and the model derives */
    void *shape;
};

bool model_config_read(const char *path, model_config *out, error *err);
void model_config_free(model_config *config);

struct model {
    const model_config *config;
    parameter_store parameters;
    span blocks;
};

/* The weights are allocated and zero. The config and the device must outlive the model. */
model *model_new(const model_config *config, device *on, int64_t positions);
void model_free(model *self);

/* Reads the weights of a Hugging Face folder or a checkpoint. A tensor that is missing, misshapen or left over is an
 * error. */
bool model_load(model *self, const char *folder, error *err);
