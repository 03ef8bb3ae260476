#include "augment.h"

#include <math.h>
#include <string.h>

#include "base/random.h"

enum { DRAW_FLIP, DRAW_LEFT, DRAW_TOP, DRAW_ATTEMPTS /* and on, two for each */ };
enum { CROP_ATTEMPTS = 10 };

static const double LEAST_AREA = 0.08, WIDEST = 4.0 / 3;

/* From 0 to `most`. */
static int64_t draw_up_to(uint64_t key, uint64_t counter, int64_t most) {
    return (int64_t)(random_bits(key, counter) % (uint64_t)(most + 1));
}

static image_view crop_view(int64_t left, int64_t top, int64_t width, int64_t height, int64_t size) {
    return (image_view){{left, width, size, 0, size}, {top, height, size, 0, size}, .filter = IMAGE_BILINEAR};
}

static image_view random_resized_crop(uint64_t key, int64_t size, int width, int height) {
    for (uint64_t draw = DRAW_ATTEMPTS; draw < DRAW_ATTEMPTS + 2 * CROP_ATTEMPTS; draw += 2) {
        const double area = (double)width * height * (LEAST_AREA + (1 - LEAST_AREA) * random_uniform(key, draw));
        const double ratio = pow(WIDEST, 2 * random_uniform(key, draw + 1) - 1);
        const int64_t across = llrint(sqrt(area * ratio)), down = llrint(sqrt(area / ratio));
        if (across > 0 && across <= width && down > 0 && down <= height)
            return crop_view(draw_up_to(key, DRAW_LEFT, width - across), draw_up_to(key, DRAW_TOP, height - down),
                             across, down, size);
    }
    const int64_t across = MIN(width, llrint(height * WIDEST)), down = MIN(height, llrint(width * WIDEST));
    return crop_view((width - across) / 2, (height - down) / 2, across, down, size);
}

augmentation augment_draw(int kind, uint64_t key, const image_framing *framing, int width, int height) {
    augmentation drawn = {.view = kind == AUGMENT_IMAGENET ? random_resized_crop(key, framing->size, width, height)
                                                           : image_framing_view(framing, width, height)};
    drawn.view.flips = kind != AUGMENT_NONE && draw_up_to(key, DRAW_FLIP, 1);
    if (kind == AUGMENT_CROP_FLIP) {
        const int64_t padding = (framing->size + 4) / 8;
        drawn.right = (int)(draw_up_to(key, DRAW_LEFT, 2 * padding) - padding);
        drawn.down = (int)(draw_up_to(key, DRAW_TOP, 2 * padding) - padding);
    }
    return drawn;
}

/* Moves `size` bytes within themselves, and zeroes what they leave. */
static void slide(uint8_t *bytes, ptrdiff_t size, ptrdiff_t by) {
    const ptrdiff_t gap = labs(by);
    memmove(bytes + MAX(by, 0), bytes + MAX(-by, 0), (size_t)(size - gap));
    memset(by > 0 ? bytes : bytes + size - gap, 0, (size_t)gap);
}

void augment_shift(const augmentation *drawn, uint8_t *pixels) {
    const ptrdiff_t row_bytes = 3 * drawn->view.across.count, rows = drawn->view.down.count;
    if (drawn->down)
        slide(pixels, rows * row_bytes, drawn->down * row_bytes);
    for (ptrdiff_t y = 0; drawn->right && y < rows; y++)
        slide(pixels + y * row_bytes, row_bytes, 3 * (ptrdiff_t)drawn->right);
}
