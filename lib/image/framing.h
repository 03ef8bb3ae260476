/* How a whole image becomes the square that a model is evaluated on, as its preprocessor_config.json says. */
#pragma once

#include "base/json.h"
#include "image/image.h"

enum { USUAL_IMAGE_SIZE = 224 };

/* The short side is resized to `resized`, and the centre of `size` x `size` is cropped. */
typedef struct {
    int64_t size, resized;
    bool warps; /* the long side is resized to the same */
    image_filter filter;
    /* Under do_resize: false. With `crops` the centre is cut from the image as it is. Any other image of another size
     * is resized after all for training, and refused by image_load. */
    bool keeps_scale, crops;
    bool rounds_to_even; /* the crop's start, as torchvision does; else it is rounded down */
} image_framing;

/* A `size` below 1 is the file's own; another keeps the file's proportions. `preprocessor` may be NULL: then the size
 * is USUAL_IMAGE_SIZE, nothing of the short side is cropped, and the filter is bilinear. */
bool image_framing_read(const json_t *preprocessor, int64_t size, image_framing *out, error *err);
image_view image_framing_view(const image_framing *framing, int width, int height);

/* Reads the file into `out`, [size, size, 3]. Errors name the path. */
bool image_load(const char *path, const image_framing *framing, uint8_t *out, error *err);
