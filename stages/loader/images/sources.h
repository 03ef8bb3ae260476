/* From the files of a part to those that hold images, and the classes that their folders name. */
#pragma once

#include "base/file.h"
#include "image/image.h"
#include "stages/loader/files/paths.h"

typedef enum { HOLDS_ONE_IMAGE, HOLDS_TAR, HOLDS_IDX } image_holder;

typedef struct {
    char *path;
    image_holder kind;
    char *label; /* of one image */
} image_source;

typedef struct {
    VECTOR(image_source) files;
    text_list strays; /* passed over */
} image_sources;

/* An image's class is the folder that holds it just below the one named, or below a split's folder there; or else its
 * own folder. The paths are borrowed. A source that has files and no image is an error. */
bool image_sources_find(const source_list *sources, image_sources *out, error *err);
void image_sources_free(image_sources *self);
