/* A vision model's preprocessor_config.json: how bytes become its input. image/framing.h reads the rest. */
#pragma once

#include "image/processor.h"
#include "models/model.h"

/* Fills in the config's `preprocessor` and `pixels`. A folder without the file gets ImageNet's figures. One that
 * the first release wrote is read as it was trained. */
bool preprocessor_read(const char *folder, model_config *config, error *err);

/* The file for a model that was trained at this size: its own if that says so, else one that makes transformers do
 * what the loader did. A `size` of 0 is the model's own. */
json_t *preprocessor_export(const model_config *config, int64_t size);
