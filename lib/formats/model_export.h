/* Writing a Hugging Face model or adapter folder. It appears whole or not at all, and replaces what was there. */
#pragma once

#include "base/json.h"
#include "formats/dtype.h"

/* Streams the weights of `source`, a checkpoint or a model or adapter folder, to the folder `out` as one model of
 * type `type`, with its config and tokenizer. `stamp`, unless NULL, is added as gradpipe.json. */
bool model_export(const char *source, const char *out, dtype type, const json_t *stamp, error *err);

/* For weights that the caller makes: has `fill` write into a draft folder, which then becomes `out`. */
bool model_export_with(const char *out, bool (*fill)(void *context, const char *draft, error *err), void *context,
                       error *err);
/* For a `fill`: names `type` in the config, and writes it as the folder's config.json. */
bool model_export_config(json_t *config, const char *folder, dtype type, error *err);
/* For a `fill`: copies one small file between folders, if model_file_check allows. */
bool model_export_copy(const char *from, const char *name, const char *to, error *err);
