#include "image/processor.h"

#include "base/file.h"

#define HALVES "\"image_mean\": [0.5, 0.5, 0.5], \"image_std\": [0.5, 0.5, 0.5]"
#define OF_CLIP \
    "\"image_mean\": [0.48145466, 0.4578275, 0.40821073], \"image_std\": [0.26862954, 0.26130258, 0.27577711]"
#define CROPPED "\"do_center_crop\": true, \"crop_size\": 224"
#define SQUARE "\"default_to_square\": true"

static const struct {
    const char *family, *assumed;
} processors[] = {
    {"ConvNext", "{" HALVES ", \"size\": 384, \"resample\": 3, \"crop_pct\": 0.875}"},
    {"Bit", "{" OF_CLIP ", " CROPPED ", \"size\": 224, \"resample\": 3}"},
    {"CLIP", "{" OF_CLIP ", " CROPPED ", \"size\": 224, \"resample\": 3}"},
    {"ViT", "{" HALVES ", " SQUARE ", \"size\": 224, \"resample\": 2}"},
    {"Beit", "{" HALVES ", " SQUARE ", \"size\": 224, \"crop_size\": 224, \"resample\": 3}"},
    {"DeiT", "{" HALVES ", " SQUARE ", " CROPPED ", \"size\": 256, \"resample\": 3}"},
    {"MobileNetV2", "{" HALVES ", " CROPPED ", \"size\": 256, \"resample\": 2}"},
};

const char *image_processor_name(const json_t *preprocessor) {
    const char *name = json_get_text(preprocessor, "image_processor_type");
    return name ? name : json_get_text(preprocessor, "feature_extractor_type");
}

static bool find_assumed(const char *name, const char **out, error *err) {
    buffer known = {0};
    *out = name ? NULL : "{" HALVES "}";
    for (size_t i = 0; name && i < COUNT(processors); i++) {
        const char *family = processors[i].family;
        if (text_starts(name, path_format("%sImageProcessor", family).text) ||
            text_equal(name, path_format("%sFeatureExtractor", family).text))
            *out = processors[i].assumed;
        buffer_print(&known, "%s%s", i ? ", " : "", family);
    }
    if (!*out)
        error_set(err, ERR_INPUT,
                  PREPROCESSOR_FILE ": image_processor_type \"%.60s\" is not supported; those of %s are", name,
                  known.items);
    free(known.items);
    return *out;
}

/* Gives `size` its meaning under the class, and takes away what the class does not read. */
static void spell_out(json_t *settings, bool reads_crop_share) {
    json_t *size = json_object_get(settings, "size");
    if (json_is_integer(size) && json_get_flag(settings, "default_to_square"))
        json_object_set_new(settings, "size", json_build("{sO sO}", "height", size, "width", size));
    if (!json_get_flag(settings, "do_center_crop"))
        json_object_set_new(settings, "do_center_crop", json_false());
    if (!reads_crop_share)
        json_object_del(settings, "crop_pct");
}

/* A model takes squares, so the processor must make them. */
static bool check_square(const json_t *settings, error *err) {
    const json_t *size = json_object_get(settings, "size");
    return json_get_flag(settings, "do_center_crop") || json_object_get(settings, "crop_pct") ||
           json_is_integer(json_object_get(size, "height")) || json_is_false(json_object_get(settings, "do_resize")) ||
           fail(err, ERR_INPUT, PREPROCESSOR_FILE ": do_center_crop must be true unless size has a height and a width");
}

static const char *const bounds[] = {"longest_edge", "max_height", "max_width"};

static bool check_built(const json_t *preprocessor, error *err) {
    for (size_t i = 0; i < COUNT(bounds); i++)
        if (json_is_number(json_object_get(json_object_get(preprocessor, "size"), bounds[i])))
            return fail(err, ERR_INPUT, PREPROCESSOR_FILE ": the %s of size is not supported", bounds[i]);
    return !json_get_flag(preprocessor, "do_pad") ||
           fail(err, ERR_INPUT, PREPROCESSOR_FILE ": do_pad is not supported");
}

bool image_processor_settings(const json_t *preprocessor, json_t **out, error *err) {
    const char *name = image_processor_name(preprocessor), *assumed, *key;
    json_t *value;
    *out = NULL;
    if (!check_built(preprocessor, err) || !find_assumed(name, &assumed, err))
        return false;
    *out = json_loads(preprocessor ? assumed : "{}", 0, NULL);
    CHECK(*out);
    const bool reads_crop_share = json_object_get(*out, "crop_pct");
    json_object_foreach ((json_t *)preprocessor, key, value)
        if (!json_is_null(value))
            json_object_set(*out, key, value);
    if (name)
        spell_out(*out, reads_crop_share);
    if (!name || check_square(*out, err))
        return true;
    json_decref(*out);
    *out = NULL;
    return false;
}

static json_t *stated(json_t *preprocessor, const char *key) {
    json_t *value = json_object_get(preprocessor, key);
    return json_is_null(value) ? NULL : value;
}

/* It knew ConvNeXT's class alone, and resized every image. Under `crop_pct`, or without `do_resize`, it took the size
 * of the crop for the size. */
void image_processor_restate_first_release(json_t *preprocessor) {
    const char *name = image_processor_name(preprocessor);
    const bool is_convnext = name && text_starts(name, "ConvNext"),
               resizes = !json_is_false(stated(preprocessor, "do_resize")),
               crops = !json_is_false(stated(preprocessor, "do_center_crop")) && stated(preprocessor, "crop_size");
    if (is_convnext && !stated(preprocessor, "resample"))
        json_object_set_new(preprocessor, "resample", json_integer(3));
    if (is_convnext && !stated(preprocessor, "crop_pct"))
        json_object_set_new(preprocessor, "crop_pct", json_real(0.875));
    const json_t *size = stated(preprocessor, crops ? "crop_size" : "size");
    if (size && (!resizes || stated(preprocessor, "crop_pct")))
        json_object_set_new(
            preprocessor, "size",
            json_integer(json_is_integer(size)
                             ? json_integer_value(size)
                             : json_get_integer(size, "shortest_edge", json_get_integer(size, "height", 0))));
    if (!resizes)
        json_object_del(preprocessor, "crop_pct");
    static const char *const unread[] = {"image_processor_type", "feature_extractor_type", "do_resize", "do_pad"};
    for (size_t i = 0; i < COUNT(unread); i++)
        json_object_del(preprocessor, unread[i]);
    for (size_t i = 0; i < COUNT(bounds); i++)
        json_object_del(json_object_get(preprocessor, "size"), bounds[i]);
}
