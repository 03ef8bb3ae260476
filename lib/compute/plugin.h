/* Plug-ins hold all that links NVIDIA's libraries: cuda.so, cudnn.so and nccl.so, in lib/gradpipe beside the programs'
 * folder. Each exports one table, `gradpipe_plugin`, and may call the functions listed in plugin.symbols. */
#pragma once

#include "base/error.h"

/* Names another folder; the tests point it at the host runner. */
#define PLUGIN_FOLDER_VARIABLE "GRADPIPE_PLUGINS"

#define PLUGIN_EXPORT __attribute__((visibility("default")))

/* It stays loaded, as do NVIDIA's libraries that nvidia/library_choice.h picks for it. */
bool plugin_load(const char *name, const void **table, error *err);

/* Whether GRADPIPE_CUDA_OFF, a list for narrowing down a fault, names `feature`. */
bool plugin_feature_is_off(const char *feature);
/* Whether it names nothing else. */
bool plugin_check_features(error *err);
