/* An image is resized as it is stored, and turned upright only as the result is written. */
#include "image/image.h"

#include <string.h>

#include "image/codec.h"

/* Reducing in the decoder filters less well than resizing does, so it leaves this much for that. */
enum { LEAST_SHRINKING = 2 };

/* How the stored rows and columns run in the upright image. */
typedef struct {
    bool transposes, reverses_across, reverses_down;
} turning;

static const turning turnings[] = {
    [1] = {false, false, false}, [2] = {false, true, false}, [3] = {false, true, true}, [4] = {false, false, true},
    [5] = {true, false, false},  [6] = {true, false, true},  [7] = {true, true, true},  [8] = {true, true, false},
};

static bool has_mark(image_file file, size_t offset, const char *mark) {
    return file.size >= offset + strlen(mark) && memcmp(file.bytes + offset, mark, strlen(mark)) == 0;
}

static const image_codec *codec_of(image_file file) {
    return has_mark(file, 0, "\xff\xd8\xff") ? &jpeg_codec : has_mark(file, 0, "\x89PNG\r\n\x1a\n") ? &png_codec : NULL;
}

bool image_is_known(image_file start) {
    return codec_of(start) != NULL;
}

static bool refuse_format(image_file file, error *err) {
    static const struct {
        size_t offset;
        const char *mark, *name;
    } others[] = {
        {0, "GIF8", "a GIF"}, {8, "WEBP", "a WebP"},         {0, "BM", "a BMP"},
        {0, "II*", "a TIFF"}, {4, "ftyp", "a HEIC or AVIF"}, {0, "version https://git-lfs", "a Git LFS pointer"}};
    if (!file.size)
        return fail(err, ERR_INPUT, "the file is empty");
    for (size_t i = 0; i < COUNT(others); i++)
        if (has_mark(file, others[i].offset, others[i].mark))
            return fail(err, ERR_INPUT, "it is %s, and only JPEG and PNG are read", others[i].name);
    return fail(err, ERR_INPUT, "it is neither a JPEG nor a PNG");
}

static bool read_header(image_file file, image_header *header, error *err) {
    *header = (image_header){0};
    if (!codec_of(file))
        return refuse_format(file, err);
    if (!codec_of(file)->read_header(file, header, err))
        return false;
    if (!header->width || !header->height)
        return fail(err, ERR_INPUT, "the image has no pixels");
    if (MAX(header->width, header->height) > IMAGE_LONGEST_SIDE ||
        (int64_t)header->width * header->height > IMAGE_MOST_PIXELS)
        return fail(err, ERR_INPUT, "the image is too large: %d x %d pixels, and the most is %d, or %d a side",
                    header->width, header->height, IMAGE_MOST_PIXELS, IMAGE_LONGEST_SIDE);
    return true;
}

bool image_measure(image_file file, int *width, int *height, error *err) {
    image_header header;
    if (!read_header(file, &header, err))
        return false;
    const bool transposes = turnings[header.orientation].transposes;
    *width = transposes ? header.height : header.width;
    *height = transposes ? header.width : header.height;
    return true;
}

bool image_verify(image_file file, error *err) {
    image_header header;
    return read_header(file, &header, err) &&
           codec_of(file)->read_rows(file, codec_of(file)->most_reduction, NULL, err);
}

static void check_cut(image_cut cut, int side) {
    CHECK(cut.start >= 0 && cut.length > 0 && cut.start + cut.length <= side);
    CHECK(cut.offset >= 0 && cut.count > 0 && cut.offset + cut.count <= cut.resized);
}

static resize_span span_of(image_cut cut, int side, bool reverses, int reduction) {
    check_cut(cut, side);
    if (reverses) {
        cut.start = side - cut.start - cut.length;
        cut.offset = cut.resized - cut.offset - cut.count;
    }
    const double scale = (double)cut.length / (double)cut.resized;
    return (resize_span){((double)cut.start + (double)cut.offset * scale) / reduction,
                         (double)cut.count * scale / reduction, (int)(cut.start / reduction),
                         (int)divide_up(cut.start + cut.length, reduction), (int)cut.count};
}

static int reduction_for(const image_view *view, int most) {
    const int64_t shrinking = MIN(view->across.length / view->across.resized, view->down.length / view->down.resized);
    int reduction = most;
    while (reduction > 1 && shrinking < (int64_t)reduction * LEAST_SHRINKING)
        reduction /= 2;
    return reduction;
}

static resizer resizer_for(const image_header *header, const image_view *view, int reduction) {
    const turning turn = turnings[header->orientation];
    return resizer_new(
        span_of(turn.transposes ? view->down : view->across, header->width, turn.reverses_across, reduction),
        span_of(turn.transposes ? view->across : view->down, header->height, turn.reverses_down, reduction),
        view->filter);
}

static void write_upright(const resizer *from, turning turn, const image_view *view, uint8_t *out) {
    const ptrdiff_t right = view->flips ? -3 : 3, below = 3 * view->across.count;
    ptrdiff_t across = turn.transposes ? below : right, down = turn.transposes ? right : below;
    across = turn.reverses_across ? -across : across;
    down = turn.reverses_down ? -down : down;
    resizer_finish(from, out - MIN(across, 0) * (from->across.count - 1) - MIN(down, 0) * (from->down.count - 1),
                   across, down);
}

bool image_render(image_file file, const image_view *view, uint8_t *out, error *err) {
    image_header header;
    if (!read_header(file, &header, err))
        return false;
    const int reduction = reduction_for(view, codec_of(file)->most_reduction);
    resizer sized = resizer_for(&header, view, reduction);
    bool ok = codec_of(file)->read_rows(file, reduction, &sized, err);
    if (ok)
        write_upright(&sized, turnings[header.orientation], view, out);
    resizer_free(&sized);
    return ok;
}

/* `count` pixels from (x, y), as RGB that lies `step` bytes apart. */
static void copy_pixels(image_raster from, int64_t x, int64_t y, int64_t count, uint8_t *out, ptrdiff_t step) {
    const uint8_t *in = from.pixels + (y * from.width + x) * from.channels;
    const ptrdiff_t next_channel = from.channels == 3;
    for (int64_t i = 0; i < count; i++, in += from.channels) {
        out[i * step] = in[0];
        out[i * step + 1] = in[next_channel];
        out[i * step + 2] = in[2 * next_channel];
    }
}

static void crop_raster(image_raster raster, const image_view *view, uint8_t *out) {
    const image_cut across = view->across, down = view->down;
    check_cut(across, raster.width);
    check_cut(down, raster.height);
    for (int64_t y = 0; y < down.count; y++)
        copy_pixels(raster, across.start + across.offset, down.start + down.offset + y, across.count,
                    out + 3 * (y * across.count + (view->flips ? across.count - 1 : 0)), view->flips ? -3 : 3);
}

void image_render_raster(image_raster raster, const image_view *view, uint8_t *out) {
    if (view->across.length == view->across.resized && view->down.length == view->down.resized) {
        crop_raster(raster, view, out);
        return;
    }
    resizer sized = resizer_for(&(image_header){raster.width, raster.height, 1}, view, 1);
    uint8_t *row = allocate((size_t)raster.width, 4);
    for (int y = sized.down.first; y < sized.down.end; y++) {
        copy_pixels(raster, sized.across.first, y, sized.across.end - sized.across.first, row, 4);
        resizer_take_row(&sized, y, row);
    }
    write_upright(&sized, turnings[1], view, out);
    free(row);
    resizer_free(&sized);
}
