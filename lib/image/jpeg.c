/* JPEG, through libjpeg-turbo. */
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

#include "base/pulse.h"
#include "image/codec.h"

/* Encoders write about ten. Each is a pass over the whole image, and can be had for a few bytes. */
enum { MOST_SCANS = 256 };
/* Colour is interpolated from neighbours, which a cropped row lacks at its ends. */
enum { CROP_MARGIN = 4 };

typedef struct {
    struct jpeg_decompress_struct state; /* first, so that a callback finds the rest */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    bool has_run_out, may_lack_end;
    error *err;
} jpeg_reader;

static void give_up(j_common_ptr state) {
    jpeg_reader *self = (jpeg_reader *)state;
    char cause[JMSG_LENGTH_MAX];
    self->errors.format_message(state, cause);
    if (self->errors.msg_code == JERR_OUT_OF_MEMORY)
        error_set(self->err, ERR_SYSTEM, "there is no memory to decode the JPEG");
    else if (self->has_run_out)
        error_set(self->err, ERR_INPUT, "the JPEG is cut short");
    else
        error_set(self->err, ERR_INPUT, "the JPEG cannot be decoded: %s", cause);
    longjmp(self->escape, 1);
}

/* libjpeg only warns where it makes pixels up. Its other warnings, such as of stray bytes, are common and harmless. */
static void judge_warning(j_common_ptr state, int level) {
    jpeg_reader *self = (jpeg_reader *)state;
    const int code = level < 0 ? self->errors.msg_code : JMSG_NOMESSAGE;
    self->has_run_out |= code == JWRN_JPEG_EOF;
    if ((code == JWRN_JPEG_EOF && !self->may_lack_end) || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
        code == JWRN_MUST_RESYNC)
        give_up(state);
}

static void watch_progress(j_common_ptr state) {
    jpeg_reader *self = (jpeg_reader *)state;
    pulse();
    if (self->state.input_scan_number <= MOST_SCANS)
        return;
    error_set(self->err, ERR_INPUT, "the JPEG has more than %d scans", MOST_SCANS);
    longjmp(self->escape, 1);
}

static void start_reading(jpeg_reader *self, image_file file) {
    self->state.err = jpeg_std_error(&self->errors);
    self->errors.error_exit = give_up;
    self->errors.emit_message = judge_warning;
    jpeg_create_decompress(&self->state);
    self->progress.progress_monitor = watch_progress;
    self->state.progress = &self->progress;
    jpeg_mem_src(&self->state, file.bytes, file.size);
}

static bool try_header(jpeg_reader *self, image_file file, image_header *out) {
    if (setjmp(self->escape))
        return false;
    start_reading(self, file);
    jpeg_save_markers(&self->state, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(&self->state, TRUE);
    *out = (image_header){(int)self->state.image_width, (int)self->state.image_height, 1};
    jpeg_saved_marker_ptr marker = self->state.marker_list;
    while (marker && (marker->data_length < 6 || memcmp(marker->data, "Exif\0", 6) != 0))
        marker = marker->next;
    if (marker)
        out->orientation = exif_orientation(marker->data + 6, marker->data_length - 6);
    return true;
}

static bool read_header(image_file file, image_header *out, error *err) {
    jpeg_reader self = {.err = err};
    bool ok = try_header(&self, file, out);
    jpeg_destroy_decompress(&self.state);
    return ok;
}

/* The inks are stored inverted, as Adobe's programs began to. */
static void inks_to_light(uint8_t *pixels, int count) {
    for (uint8_t *pixel = pixels; count-- > 0; pixel += 4)
        for (int channel = 0; channel < 3; channel++)
            pixel[channel] = (uint8_t)((pixel[channel] * pixel[3] + 127) / 255);
}

static void pass_rows(struct jpeg_decompress_struct *state, resizer *to) {
    JDIMENSION left = 0, end = to ? (JDIMENSION)to->down.end : state->output_height;
    if (to) {
        left = (JDIMENSION)MAX(to->across.first - CROP_MARGIN, 0);
        JDIMENSION width = MIN((JDIMENSION)to->across.end + CROP_MARGIN, state->output_width) - left;
        jpeg_crop_scanline(state, &left, &width);
        jpeg_skip_scanlines(state, (JDIMENSION)to->down.first);
    }
    JSAMPARRAY row = state->mem->alloc_sarray((j_common_ptr)state, JPOOL_IMAGE, (state->output_width + 1) * 4, 1);
    row[0] += 4; /* an aligned row is written past the cache, and would have to be fetched back at once */
    while (state->output_scanline < end) {
        CHECK(jpeg_read_scanlines(state, row, 1) == 1);
        if (!to)
            continue;
        uint8_t *needed = row[0] + 4 * ((size_t)to->across.first - left);
        if (state->out_color_space == JCS_CMYK)
            inks_to_light(needed, to->across.end - to->across.first);
        resizer_take_row(to, (int)state->output_scanline - 1, needed);
    }
}

static bool try_rows(jpeg_reader *self, image_file file, int reduction, resizer *to) {
    if (setjmp(self->escape))
        return false;
    struct jpeg_decompress_struct *state = &self->state;
    start_reading(self, file);
    jpeg_read_header(state, TRUE);
    /* In a single scan, missing pixels have a warning of their own. */
    self->may_lack_end = !jpeg_has_multiple_scans(state) && !state->arith_code;
    if (state->out_color_space != JCS_CMYK)
        state->out_color_space = JCS_EXT_RGBX;
    state->scale_num = 1;
    state->scale_denom = (unsigned)reduction;
    jpeg_start_decompress(state);
    pass_rows(state, to);
    return true;
}

static bool read_rows(image_file file, int reduction, resizer *to, error *err) {
    jpeg_reader self = {.err = err};
    bool ok = try_rows(&self, file, reduction, to);
    jpeg_destroy_decompress(&self.state);
    return ok;
}

const image_codec jpeg_codec = {8, read_header, read_rows};
