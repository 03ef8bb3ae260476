#include "image/timm_transform.h"

#include "base/text.h"
#include "wire/batch.h"

static const json_t *stated(const json_t *transform, const char *key) {
    const json_t *value = json_object_get(transform, key);
    return json_is_null(value) ? NULL : value;
}

static bool read_side(const json_t *transform, int64_t *side, error *err) {
    const json_t *shape = stated(transform, "input_size");
    *side = shape ? json_integer_value(json_array_get(shape, 1)) : USUAL_IMAGE_SIZE;
    json_t *square = json_build("[iII]", 3, *side, *side);
    const bool is_square = !shape || json_equal(shape, square);
    json_decref(square);
    return (is_square && *side >= 1 && *side <= LARGEST_IMAGE_SIZE) ||
           fail(err, ERR_INPUT, TIMM_TRANSFORM ": input_size must be [3, N, N], with N from 1 to %d",
                LARGEST_IMAGE_SIZE);
}

/* Of two values that are built, of which the first is the default. */
static bool read_choice(const json_t *transform, const char *key, const char *usual, const char *other, bool *is_other,
                        error *err) {
    const json_t *given = stated(transform, key);
    *is_other = text_equal(json_string_value(given), other);
    return !given || *is_other || text_equal(json_string_value(given), usual) ||
           fail(err, ERR_INPUT, TIMM_TRANSFORM ": %s must be %s or %s", key, usual, other);
}

bool timm_transform_framing(const json_t *transform, int64_t size, image_framing *out, error *err) {
    *out = (image_framing){.rounds_to_even = true};
    bool is_bilinear;
    if (!read_side(transform, &out->size, err) ||
        !read_choice(transform, "interpolation", "bicubic", "bilinear", &is_bilinear, err) ||
        !read_choice(transform, "crop_mode", "center", "squash", &out->warps, err))
        return false;
    const double share = stated(transform, "crop_pct") ? json_get_figure(transform, "crop_pct") : 0.875;
    if (!(share >= 0.1 && share <= 1))
        return fail(err, ERR_INPUT, TIMM_TRANSFORM ": crop_pct must be from 0.1 to 1");
    out->size = size >= 1 ? size : out->size;
    out->resized = (int64_t)((double)out->size / share);
    out->filter = is_bilinear ? IMAGE_BILINEAR : IMAGE_BICUBIC;
    return true;
}

/* The figures for testing at a greater size, and the pool's size, were those of the former size. */
void timm_transform_resize(json_t *transform, int64_t size) {
    json_t *shape = json_build("[iII]", 3, size, size);
    if (!json_equal(shape, json_object_get(transform, "input_size"))) {
        json_object_del(transform, "test_input_size");
        json_object_del(transform, "test_crop_pct");
        json_object_del(transform, "pool_size");
    }
    json_object_set_new(transform, "input_size", shape);
}
