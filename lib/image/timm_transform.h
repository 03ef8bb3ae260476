/* How a timm model's images are prepared. Its folder has no preprocessor_config.json, and says so in config.json. */
#pragma once

#include "image/framing.h"

#define TIMM_TRANSFORM "pretrained_cfg" /* the key of that object */

/* timm's transform for evaluation. A `size` below 1 is the one that the model was trained at. */
bool timm_transform_framing(const json_t *transform, int64_t size, image_framing *out, error *err);
/* Makes it state that the model was trained at `size`. */
void timm_transform_resize(json_t *transform, int64_t size);
