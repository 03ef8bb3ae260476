/* Where a model's weights come from, and reading them. */
#pragma once

#include "formats/model_folder.h"
#include "models/model.h"

/* What a user named as a model: a whole one, or an adapter, which names its base. */
typedef struct {
    model_location base;
    file_path base_name;      /* as an adapter that is made from it should name it; a hub id has its commit */
    file_path adapter_folder; /* empty if there is none */
    file_path companions;     /* the folder with the tokenizer.json: the adapter's if that has one */
    int64_t base_seed;        /* of a base with random weights, if an adapter states it; else -1 */
    figure base_hash;         /* that loading requires of the base's weights; or empty */
    adapter_settings adapter; /* as its folder has them; of kind ADAPTER_NONE without one */
    json_t *classes;          /* the labels of the classification head in these files, or NULL */
    head_problem problem;     /* of that head */
    head_texts texts;         /* that it was trained on */
    /* See frozen_base.h. */
    json_t *quantized_views; /* as frozen_home has it */
    const char *filed_as;    /* nf4, fp4 or mxfp4, if the base's files have any such tensor; else NULL */
    bool to_nf4;
} model_source;

/* Reads the architecture, with the settings of the adapter if there is one. `adapter` is NULL, or names an adapter for
 * the whole model `typed`. Without `with_weights`, a hub's are not fetched. A failure leaves nothing to free. */
bool model_source_open(const char *typed, const char *adapter, bool with_weights, model_source *out,
                       model_architecture *architecture, error *err);
void model_source_free(model_source *source);
/* Keeps a reference; `classes` may be NULL. A head with one output is a regression, unless `problem` settles it. */
void model_source_set_head(model_source *source, json_t *classes, head_problem problem);
/* The model as its files have it, with their head and adapter, and frozen. It points into `source`. */
model_tuning model_source_tuning(const model_source *source);
/* The folder whose generation_config.json counts, if there is one: the adapter's, else the base's. */
const char *model_source_generation_folder(const model_source *source);

/* The tensor in `files` that is the model's `name`, however they spell it; or NULL. */
const stored_tensor *model_find_tensor(const model_architecture *architecture, const tensor_store *files,
                                       const char *name);

/* Before any memory is taken: holds the names, shapes and types in the base's files against the config. */
bool model_check_base(const model_spec *spec, const model_source *source, error *err);

/* Gives every weight its first value: from the files, and at random where they have none. */
bool model_start(model *self, const model_source *source, int64_t seed, error *err);
/* The same for the frozen weights alone. */
bool model_start_frozen(model *self, const model_source *source, int64_t seed, error *err);
/* Reads what trains from a checkpoint or an export. */
bool model_load_trained(model *self, const char *folder, error *err);
