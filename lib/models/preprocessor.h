/* A vision model's preprocessor_config.json: how bytes become its input. image/framing.h reads the rest. */
#pragma once

#include "compute/device.h"
#include "image/processor.h"

typedef struct {
    json_t *json; /* NULL without the file */
    pixel_rule pixels;
} image_preprocessor;

/* For a model with this many channels. A folder without the file gets ImageNet's figures. A folder that the first
 * release wrote is read as it was trained. A failure leaves nothing to free. */
bool preprocessor_read(const char *folder, int64_t channels, image_preprocessor *out, error *err);
void preprocessor_free(image_preprocessor *self);

/* The file for a model that was trained at this size: its own if that says so, else one that makes transformers do
 * what the loader did. A `size` of 0 is the model's own. */
json_t *preprocessor_export(const image_preprocessor *self, int64_t size);
