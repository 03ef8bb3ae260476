/* PNG, through libpng. */
#include <png.h>
#include <string.h>

#include "base/pulse.h"
#include "image/codec.h"

enum { SIGNATURE_BYTES = 8, CHUNK_FRAME_BYTES = 12, HEADER_BYTES = 13 };

typedef struct {
    image_file rest;
    png_structp state;
    png_infop info;
    uint8_t *rows;
    error *err;
} png_reader;

/* Walks the chunks itself, since libpng comes to an eXIf after the pixels only by decoding them. */
static bool read_header(image_file file, image_header *out, error *err) {
    if (file.size < SIGNATURE_BYTES + CHUNK_FRAME_BYTES + HEADER_BYTES)
        return fail(err, ERR_INPUT, "the PNG is cut short");
    const uint8_t *first = file.bytes + SIGNATURE_BYTES;
    const png_uint_32 width = png_get_uint_32(first + 8), height = png_get_uint_32(first + 12);
    if (memcmp(first + 4, "IHDR", 4) != 0 || width > INT32_MAX || height > INT32_MAX)
        return fail(err, ERR_INPUT, "the PNG cannot be decoded: it has no sound header");
    *out = (image_header){(int)width, (int)height, 1};
    for (size_t at = SIGNATURE_BYTES, size; at + CHUNK_FRAME_BYTES <= file.size; at += CHUNK_FRAME_BYTES + size) {
        size = png_get_uint_32(file.bytes + at);
        if (memcmp(file.bytes + at + 4, "eXIf", 4) == 0)
            out->orientation = exif_orientation(file.bytes + at + 8, MIN(size, file.size - at - 8));
    }
    return true;
}

static void give_up(png_structp state, const char *cause) {
    const png_reader *self = png_get_error_ptr(state);
    error_set(self->err, ERR_INPUT, "the PNG cannot be decoded: %s", cause);
    png_longjmp(state, 1);
}

static void ignore_warning(png_structp state, const char *cause) {
    (void)state, (void)cause;
}

static void take_bytes(png_structp state, png_bytep out, size_t size) {
    png_reader *self = png_get_io_ptr(state);
    if (size > self->rest.size) {
        error_set(self->err, ERR_INPUT, "the PNG is cut short");
        png_longjmp(state, 1);
    }
    memcpy(out, self->rest.bytes, size);
    self->rest = (image_file){self->rest.bytes + size, self->rest.size - size};
}

/* Returns the number of passes. */
static int start_reading(png_reader *self) {
    png_set_read_fn(self->state, self, take_bytes);
    png_set_keep_unknown_chunks(self->state, PNG_HANDLE_CHUNK_NEVER, NULL, -1); /* texts and profiles, however large */
    png_read_info(self->state, self->info);
    png_set_expand(self->state);
    png_set_strip_16(self->state);
    png_set_gray_to_rgb(self->state);
    png_set_filler(self->state, 0, PNG_FILLER_AFTER);
    const int passes = png_set_interlace_handling(self->state);
    png_read_update_info(self->state, self->info);
    CHECK(png_get_rowbytes(self->state, self->info) == 4 * (size_t)png_get_image_width(self->state, self->info));
    return passes;
}

/* An interlaced image's rows fill up over all passes, so those that are needed are all held. */
static void pass_rows(png_reader *self, int passes, resizer *to) {
    const size_t row_bytes = png_get_rowbytes(self->state, self->info), stride = passes > 1 ? row_bytes : 0;
    const int height = (int)png_get_image_height(self->state, self->info);
    const int first = to ? to->down.first : 0, end = to ? to->down.end : 0;
    self->rows = allocate(1, row_bytes + stride * (size_t)(end - first));
    for (int pass = 1; pass <= passes; pass++) {
        for (int y = 0; y < (to && pass == passes ? end : height); y++) {
            uint8_t *row = y >= first && y < end ? self->rows + stride * (size_t)(y - first) : NULL;
            png_read_row(self->state, row, NULL);
            if (row && pass == passes)
                resizer_take_row(to, y, row + 4 * (size_t)to->across.first);
            pulse();
        }
    }
}

static bool try_rows(png_reader *self, resizer *to) {
    if (setjmp(png_jmpbuf(self->state)))
        return false;
    pass_rows(self, start_reading(self), to);
    return true;
}

static bool read_rows(image_file file, int reduction, resizer *to, error *err) {
    CHECK(reduction == 1);
    png_reader self = {file, .err = err};
    self.state = png_create_read_struct(PNG_LIBPNG_VER_STRING, &self, give_up, ignore_warning);
    self.info = png_create_info_struct(self.state);
    bool ok = self.info ? try_rows(&self, to) : fail(err, ERR_SYSTEM, "there is no memory to decode the PNG");
    png_destroy_read_struct(&self.state, &self.info, NULL);
    free(self.rows);
    return ok;
}

const image_codec png_codec = {1, read_header, read_rows};
