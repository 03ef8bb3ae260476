/* From what a manifest says to the files that hold images, and the classes that their folders name. */
#pragma once

#include "base/file.h"
#include "formats/image.h"

typedef enum { HOLDS_ONE_IMAGE, HOLDS_TAR, HOLDS_IDX } image_holder;

typedef struct {
    char *path;
    image_holder kind;
    char *label; /* of one image */
} image_source;

typedef struct {
    VECTOR(image_source) files;
    text_list strays; /* passed over, other than names that start with a dot */
} image_sources;

/* An image's class is the folder that holds it just below the one named, or else its own folder. Where a folder has IDX
 * files of both a training and a test set, `is_held_out` chooses. A pattern that gives no image is an error. */
bool image_sources_find(const text_list *patterns, bool is_held_out, image_sources *out, error *err);

/* Whether the name promises an image, of any format. One that then cannot be decoded is bad, and not a stray file. */
bool name_is_of_image(const char *name);
