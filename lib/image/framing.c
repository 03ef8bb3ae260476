#include "image/framing.h"

#include "base/file.h"
#include "image/processor.h"
#include "wire/batch.h"

enum { PILLOW_BILINEAR = 2, PILLOW_BICUBIC = 3 };
/* ResNets use ConvNeXT's preprocessor, which from this size on warps and does not crop. */
enum { CONVNEXT_WARPS_FROM = 384 };

static const json_t *stated(const json_t *preprocessor, const char *key) {
    const json_t *value = json_object_get(preprocessor, key);
    return json_is_null(value) ? NULL : value;
}

/* A number, {shortest_edge} or {height, width}. Leaves `side` alone if the key is absent. */
static bool read_side(const json_t *preprocessor, const char *key, int64_t *side, error *err) {
    const json_t *value = stated(preprocessor, key);
    if (!value)
        return true;
    const int64_t height = json_get_integer(value, "height", 0);
    *side = json_is_integer(value) ? json_integer_value(value) : json_get_integer(value, "shortest_edge", height);
    return (*side >= 1 && *side <= LARGEST_IMAGE_SIZE && height == json_get_integer(value, "width", 0)) ||
           fail(err, ERR_INPUT, PREPROCESSOR_FILE ": %s must be a square's side, from 1 to %d", key,
                LARGEST_IMAGE_SIZE);
}

static bool read_filter(const json_t *preprocessor, image_filter *filter, error *err) {
    const json_t *given = stated(preprocessor, "resample");
    const int64_t number = given ? json_integer_value(given) : PILLOW_BILINEAR;
    *filter = number == PILLOW_BICUBIC ? IMAGE_BICUBIC : IMAGE_BILINEAR;
    return number == PILLOW_BILINEAR || number == PILLOW_BICUBIC ||
           fail(err, ERR_INPUT, PREPROCESSOR_FILE ": resample must be 2 (bilinear) or 3 (bicubic)");
}

/* ConvNeXT's processor resizes to more than `side`, and crops to that. */
static bool read_crop_share(const json_t *settings, int64_t side, image_framing *out, error *err) {
    const double share = json_get_figure(settings, "crop_pct");
    if (!(share >= 0.1 && share <= 1))
        return fail(err, ERR_INPUT, PREPROCESSOR_FILE ": crop_pct must be from 0.1 to 1");
    out->warps = side >= CONVNEXT_WARPS_FROM;
    out->resized = out->warps ? side : (int64_t)((double)side / share);
    return true;
}

static bool read_framing(const json_t *settings, int64_t size, image_framing *out, error *err) {
    int64_t resized = USUAL_IMAGE_SIZE;
    *out = (image_framing){0};
    if (!read_side(settings, "size", &resized, err) || !read_filter(settings, &out->filter, err))
        return false;
    int64_t cropped = resized;
    const bool resizes = !json_is_false(stated(settings, "do_resize")),
               crops = !json_is_false(stated(settings, "do_center_crop")) && stated(settings, "crop_size");
    if (crops && !read_side(settings, "crop_size", &cropped, err))
        return false;
    if (resizes && cropped > resized)
        return fail(err, ERR_INPUT, PREPROCESSOR_FILE ": crop_size is greater than size");
    out->size = out->resized = size >= 1 ? size : cropped;
    if (!resizes) {
        out->keeps_scale = out->size == cropped;
        out->crops = crops;
        return true;
    }
    out->resized = out->size * resized / cropped;
    out->warps = stated(stated(settings, "size"), "height") != NULL;
    return !stated(settings, "crop_pct") || read_crop_share(settings, out->resized, out, err);
}

bool image_framing_read(const json_t *preprocessor, int64_t size, image_framing *out, error *err) {
    json_t *settings;
    const bool ok = image_processor_settings(preprocessor, &settings, err) && read_framing(settings, size, out, err);
    json_decref(settings);
    return ok;
}

static bool only_crops(const image_framing *framing, int short_side) {
    return framing->keeps_scale && framing->crops && short_side >= framing->size;
}

static image_cut centre_cut(const image_framing *framing, int side, int short_side) {
    const int64_t resized = only_crops(framing, short_side) ? side
                            : framing->warps                ? framing->resized
                                                            : framing->resized * side / short_side;
    const int64_t spare = resized - framing->size;
    return (image_cut){0, side, resized, spare / 2 + (framing->rounds_to_even && spare % 4 == 3), framing->size};
}

image_view image_framing_view(const image_framing *framing, int width, int height) {
    return (image_view){centre_cut(framing, width, MIN(width, height)), centre_cut(framing, height, MIN(width, height)),
                        framing->filter, .flips = false};
}

/* In Pillow's order, whole and upright before it is resized: the loader's short cuts change a few levels, which can
 * swap two classes that are nearly level. */
static bool render_framed(image_file file, const image_framing *framing, uint8_t *out, error *err) {
    int width, height;
    if (!image_measure(file, &width, &height, err))
        return false;
    if (framing->keeps_scale && !only_crops(framing, MIN(width, height)) &&
        (width != framing->size || height != framing->size))
        return fail(err, ERR_INPUT,
                    "it has %d x %d pixels, and the model takes %" PRId64 " x %" PRId64 "; its " PREPROCESSOR_FILE
                    " has do_resize false",
                    width, height, framing->size, framing->size);
    const image_view whole = {{0, width, width, 0, width}, {0, height, height, 0, height}, .filter = IMAGE_BILINEAR};
    const image_view framed = image_framing_view(framing, width, height);
    uint8_t *upright = allocate((size_t)width * (size_t)height, 3);
    const bool ok = image_render(file, &whole, upright, err);
    if (ok)
        image_render_raster((image_raster){upright, width, height, 3}, &framed, out);
    free(upright);
    return ok;
}

bool image_load(const char *path, const image_framing *framing, uint8_t *out, error *err) {
    buffer content = {0};
    bool ok = file_read(path, &content, err) &&
              (render_framed((image_file){(const uint8_t *)content.items, content.count}, framing, out, err) ||
               wrap(err, "%s", path));
    free(content.items);
    return ok;
}
