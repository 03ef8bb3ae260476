/* transformers' image processors: the values that each assumes where its preprocessor_config.json is silent. */
#pragma once

#include "base/json.h"

#define PREPROCESSOR_FILE "preprocessor_config.json"

/* The class that the file names, or NULL. `preprocessor` may be NULL. */
const char *image_processor_name(const json_t *preprocessor);

/* A new object: the file's settings over those of its class. A class, or a key, that is not built is refused by name.
 * A file that names no class gets only the mean and deviation of ConvNeXT's, which transformers takes for a ResNet. */
bool image_processor_settings(const json_t *preprocessor, json_t **out, error *err);

/* Rewrites a file that the first release trained with, so that it names no class and gives the pixels that it gave. */
void image_processor_restate_first_release(json_t *preprocessor);
