/* Images to upright 8-bit RGB at the size that a model wants. JPEG and PNG are told by their bytes.
 *
 * Colours are those of Pillow's convert("RGB"): alpha is dropped, 16 bits lose their low byte (also in grey, which
 * Pillow clips to white), and profiles and gamma are ignored. EXIF's orientation is applied, and a tag that cannot be
 * read means upright. Resizing is Pillow's too, antialiased. Only the part that is wanted is decoded, a row at a time,
 * and a JPEG at a half, a quarter or an eighth of its size while that leaves twice the pixels needed along each side.
 * Any thread may call these. Errors do not name the file. */
#pragma once

#include "base/memory.h"

enum { IMAGE_MOST_PIXELS = 1 << 27, IMAGE_LONGEST_SIDE = 65500, IMAGE_MOST_BYTES = 1 << 28 };

/* A file's content. */
typedef struct {
    const uint8_t *bytes;
    size_t size;
} image_file;

/* Pixels that need no decoding: [height, width, channels], with 1 channel or 3. */
typedef struct {
    const uint8_t *pixels;
    int width, height, channels;
} image_raster;

typedef enum { IMAGE_BILINEAR, IMAGE_BICUBIC } image_filter;

/* Along one side of the upright image: `length` pixels from `start` are resized to `resized`, of which `count` from
 * `offset` are kept. */
typedef struct {
    int64_t start, length, resized, offset, count;
} image_cut;

typedef struct {
    image_cut across, down;
    image_filter filter;
    bool flips; /* left to right, last of all */
} image_view;

/* Whether a file that starts so is a JPEG or a PNG. Eight bytes tell. */
bool image_is_known(image_file start);
/* The upright size, from the header alone. */
bool image_measure(image_file file, int *width, int *height, error *err);
/* Reads all of it and keeps nothing. An image that passes can be rendered in any view. */
bool image_verify(image_file file, error *err);

/* Both fill `out`, [down.count, across.count, 3]. The view must lie inside the image. */
bool image_render(image_file file, const image_view *view, uint8_t *out, error *err);
void image_render_raster(image_raster raster, const image_view *view, uint8_t *out);
