/* IDX files of bytes, as MNIST and its kin come in, gzipped or not. They are small, and are held in memory. */
#pragma once

#include "image/image.h"

typedef struct {
    int64_t count;
    image_raster first; /* the others follow it */
    const uint8_t *labels;
    char *files[2]; /* the memory that holds both */
} idx_set;

/* Of a file that starts with these four bytes; 0 if it is no IDX file of labels or images. */
int idx_dimensions(const uint8_t start[4]);

/* Reads the images, and the labels from the file beside them whose name has `labels` for `images`. Both last until
 * `files` are freed. */
bool idx_read(const char *path, idx_set *out, error *err);
image_raster idx_image(const idx_set *set, int64_t index);
