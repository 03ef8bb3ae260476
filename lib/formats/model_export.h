/* Writing a Hugging Face model or adapter folder. */
#pragma once

#include "base/json.h"
#include "formats/dtype.h"

/* Streams the weights of `source`, a checkpoint or a model or adapter folder, to the folder `out` as one model of
 * type `type`, with its config, tokenizer and model card. Experts are stored as the family is published, and a wrapped
 * model's towers keep their own types. `out` is a folder of a run, and is replaced as run/own_folder.h says; `stamp` is
 * added as gradpipe.json. `restated` is NULL, or has JSON files by name, to write in place of the source's. */
bool model_export(const char *source, const char *out, dtype type, const json_t *stamp, const json_t *restated,
                  error *err);

/* Whether an export takes that file along with the weights and the config. `listed` is a folder's `files`, or NULL. */
bool model_export_is_companion(const char *name, const json_t *listed);

/* For the `fill` of new_folder_write: the same, without a stamp. */
bool model_export_fill(const char *source, const char *draft, dtype type, const json_t *restated, error *err);
/* For a `fill`: names `type` in the config, and writes it as the folder's config.json. */
bool model_export_config(json_t *config, const char *folder, dtype type, error *err);
/* For a `fill`: copies one small file between folders, if model_file_check allows. */
bool model_export_copy(const char *from, const char *name, const char *to, error *err);
