/* Hugging Face model folders: finding one from what a user typed. model_export.h writes them. */
#pragma once

#include "base/json.h"
#include "formats/tensor_store.h"

typedef struct {
    file_path folder; /* where the tokenizer and generation settings are looked for */
    file_path config_path;
    bool has_weights;
} model_location;

/* `typed` is a model or adapter folder, a checkpoint, a run folder (its latest weights), a config file for random
 * weights, or a hub id, which is fetched (hub/hub.h). */
bool model_locate(const char *typed, model_location *out, error *err);
/* The same, but the hub's weights are not fetched and do not count: a model can be refused before they are. */
bool model_locate_config(const char *typed, model_location *out, error *err);
/* The same, where a hub id makes no sense. */
bool model_locate_on_disk(const char *typed, model_location *out, error *err);

/* `typed` is `bytes`, a file, a folder or a hub id, of which only the tokenizer is fetched. Gives what tokenizer_open
 * takes. */
bool model_locate_tokenizer(const char *typed, file_path *out, error *err);

/* Whether these take `typed` for a hub id. */
bool model_names_the_hub(const char *typed);

/* The name of the file in which an export of this model or adapter has its weights. */
const char *model_folder_weights(const char *folder);

/* Checks the hashes of a folder that is a checkpoint; any other passes. */
bool model_folder_verify(const char *folder, error *err);

/* What a run wrote down with these weights: a checkpoint's index, or the stamp of a final/ or best/; else NULL. */
json_t *model_folder_record(const char *folder);
/* The run whose final/, best/ or checkpoint this folder is. Any other folder is returned as it is. */
file_path model_folder_run(const char *folder);
