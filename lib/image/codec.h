/* What image.c asks of each file format. Everything here is as the file stores it, before any EXIF orientation. */
#pragma once

#include "image/image.h"
#include "image/resize.h"

typedef struct {
    int width, height;
    int orientation; /* EXIF's, 1 to 8 */
} image_header;

typedef struct {
    int most_reduction; /* a power of two */
    bool (*read_header)(image_file file, image_header *out, error *err);
    /* Gives `to` the rows that it needs of the image, whose sides are divided by `reduction`, rounding up. Without
     * `to`, it reads to the image's end. */
    bool (*read_rows)(image_file file, int reduction, resizer *to, error *err);
} image_codec;

extern const image_codec jpeg_codec, png_codec;

/* From EXIF data that starts with its TIFF header; 1 if it has no sound tag. */
int exif_orientation(const uint8_t *tiff, size_t size);
