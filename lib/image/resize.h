/* Pillow's antialiased resizing, in fixed point, fed a row at a time so that the source need never be held whole.
 * Rows have four bytes a pixel: red, green, blue and one that is ignored. */
#pragma once

#include "image/image.h"

/* Along one side: `count` pixels cover `length` of the source from `start`, and draw only on [first, end). */
typedef struct {
    double start, length;
    int first, end, count;
} resize_span;

/* Result pixel i is the sum over k < width of weights[i][k] * source[first + starts[i] + k]. */
typedef struct {
    int first, end; /* the source pixels that are needed */
    int count, width;
    int *starts;
    int16_t *weights;
} resize_taps;

typedef struct {
    resize_taps across, down;
    void *spread_weights, *pairs, *narrowed; /* its own */
} resizer;

resizer resizer_new(resize_span across, resize_span down, image_filter filter);
void resizer_free(resizer *self);

/* Each row in [down.first, down.end) must be given. `pixels` are those in [across.first, across.end). */
void resizer_take_row(resizer *self, int row, const uint8_t *pixels);
/* Writes the three bytes of pixel (x, y) at out + x * across_bytes + y * down_bytes, which may be negative. */
void resizer_finish(const resizer *self, uint8_t *out, ptrdiff_t across_bytes, ptrdiff_t down_bytes);
