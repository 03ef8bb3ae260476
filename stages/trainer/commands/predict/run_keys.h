/* The loader's keys in the run that a model is from. */
#pragma once

#include "models/load.h"

/* A new object of texts, by names such as loader.text_field; empty for weights that are from no run. */
json_t *run_keys_read(const model_source *source);
