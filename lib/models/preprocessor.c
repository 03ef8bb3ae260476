#include "models/preprocessor.h"

#include "base/file.h"
#include "formats/model_file.h"
#include "formats/model_folder.h"
#include "formats/run/checkpoint.h"
#include "image/timm_transform.h"

typedef struct {
    double rescale, mean[PIXEL_CHANNELS], deviation[PIXEL_CHANNELS];
} normalization;

static const normalization imagenet = {1.0 / 255, {0.485, 0.456, 0.406}, {0.229, 0.224, 0.225}};

/* A number, or one for each channel. timm also lists a single one. A grey model takes the first of the three that a
 * processor assumes. */
static void read_channels(config_reader *reader, const image_preprocessor *self, const json_t *settings,
                          const char *key, bool positive, double *out) {
    const json_t *given = config_get(settings, key);
    if (self->is_timm && json_array_size(given) == 1)
        given = json_array_get(given, 0);
    const bool is_list = json_array_size(given) == (size_t)self->pixels.channels || !config_get(self->json, key);
    for (size_t i = 0; given && i < (size_t)self->pixels.channels; i++) {
        const json_t *each = is_list ? json_array_get(given, i) : given;
        out[i] = json_number_value(each);
        if (!json_is_number(each) || (positive && out[i] <= 0))
            config_refuse(reader, key, "must be a number%s, or one for each of the model's %" PRId64 " channels",
                          positive ? " above 0" : "", self->pixels.channels);
    }
}

/* The framing has been read, so the file's class is known. */
static normalization read_normalization(config_reader *reader, const image_preprocessor *self) {
    static const normalization grey = {1.0 / 255, {0.449}, {0.226}}, none = {1, {0, 0, 0}, {1, 1, 1}};
    json_t *json;
    CHECK(image_processor_settings(self->json, &json, reader->err));
    const bool normalizes = config_flag(reader, json, "do_normalize", true);
    normalization found = !normalizes ? none : self->pixels.channels == 1 ? grey : imagenet;
    found.rescale = config_flag(reader, json, "do_rescale", true)
                        ? config_real(reader, json, "rescale_factor", imagenet.rescale)
                        : 1;
    if (normalizes) {
        read_channels(reader, self, json, "image_mean", false, found.mean);
        read_channels(reader, self, json, "image_std", true, found.deviation);
    }
    json_decref(json);
    return found;
}

/* The first release's final/ lists no files, and its checkpoints do not state the groups of batch norm. */
static bool is_of_first_release(const char *folder) {
    json_t *saved = model_folder_record(folder);
    const bool is_later = checkpoint_is(folder)
                              ? json_object_get(json_object_get(saved, "state"), "norm_replicas") != NULL
                              : json_object_get(saved, "files") && !json_get_flag(saved, "first_release");
    const bool is = saved && !is_later;
    json_decref(saved);
    return is;
}

static void set_pixel_rule(config_reader *reader, const normalization *found, const char *deviation_key,
                           pixel_rule *rule) {
    for (int64_t i = 0; i < rule->channels && !reader->failed; i++) {
        rule->scale[i] = (float)(found->rescale / found->deviation[i]);
        rule->shift[i] = (float)(-found->mean[i] / found->deviation[i]);
        if (!isfinite(rule->scale[i] * UINT8_MAX + fabsf(rule->shift[i])))
            config_refuse(reader, deviation_key, "with the mean and the rescaling takes pixels out of a float's range");
    }
}

static bool read_timm_transform(const char *folder, const json_t *config, image_preprocessor *self, error *err) {
    const file_path path = path_join(folder, "config.json");
    self->json = json_incref(config_get(config, TIMM_TRANSFORM));
    if (!preprocessor_framing(self, &(image_framing){0}, err))
        return wrap(err, "%s", folder);
    config_reader reader = {path.text, .err = err};
    normalization found = imagenet;
    read_channels(&reader, self, self->json, "mean", false, found.mean);
    read_channels(&reader, self, self->json, "std", true, found.deviation);
    set_pixel_rule(&reader, &found, "std", &self->pixels);
    return !reader.failed;
}

static json_t *square(int64_t side) {
    return json_build("{sI sI}", "height", side, "width", side);
}

/* Where the family has a processor of its own, transformers takes that for a file that names none. */
static void assume_processor(const model_architecture *architecture, image_preprocessor *self) {
    if (!architecture->image_processor)
        return;
    if (!self->json)
        self->json = json_build("{so}", "size", square(architecture->image_size));
    if (!image_processor_name(self->json))
        json_object_set_new(self->json, "image_processor_type", json_string(architecture->image_processor));
}

static bool read_file(const char *folder, const model_architecture *architecture, image_preprocessor *self,
                      error *err) {
    const file_path path = path_join(folder, PREPROCESSOR_FILE);
    if (!model_file_check(folder, path_name(path.text), err) ||
        (path_exists(path.text) && !json_read_file(path.text, &self->json, err)))
        return false;
    if (self->json && is_of_first_release(folder))
        image_processor_restate_first_release(self->json);
    assume_processor(architecture, self);
    image_framing framing;
    if (!image_framing_read(self->json, 0, &framing, err))
        return wrap(err, "%s", folder);
    if (architecture->image_size && framing.size != architecture->image_size)
        return fail(err, ERR_INPUT,
                    "%s makes images of %" PRId64 " pixels a side, and the model's image_size is %" PRId64, path.text,
                    framing.size, architecture->image_size);
    config_reader reader = {path.text, .err = err};
    const normalization found = read_normalization(&reader, self);
    set_pixel_rule(&reader, &found, "image_std", &self->pixels);
    return !reader.failed;
}

const char *preprocessor_folder(const model_source *source) {
    const char *own = source->adapter_folder.text;
    return *own && path_exists(path_join(own, PREPROCESSOR_FILE).text) ? own : source->base.folder.text;
}

bool preprocessor_read(const char *folder, const model_architecture *architecture, image_preprocessor *out,
                       error *err) {
    *out = (image_preprocessor){.is_timm = architecture->has_timm_transform, .pixels.channels = architecture->channels};
    if (out->is_timm ? read_timm_transform(folder, architecture->json, out, err)
                     : read_file(folder, architecture, out, err))
        return true;
    preprocessor_free(out);
    return false;
}

bool preprocessor_read_trained(const char *trained, const model_source *source, const model_architecture *architecture,
                               image_preprocessor *out, error *err) {
    const file_path path = path_join(trained, architecture->has_timm_transform ? "config.json" : PREPROCESSOR_FILE);
    if (!*trained || !path_exists(path.text))
        return preprocessor_read(preprocessor_folder(source), architecture, out, err);
    if (!architecture->has_timm_transform)
        return preprocessor_read(trained, architecture, out, err);
    model_architecture saved;
    const bool ok = architecture_read(path.text, &saved, err) && preprocessor_read(trained, &saved, out, err);
    architecture_free(&saved);
    return ok;
}

bool preprocessor_framing(const image_preprocessor *self, image_framing *out, error *err) {
    return (self->is_timm ? timm_transform_framing : image_framing_read)(self->json, 0, out, err);
}

void preprocessor_free(image_preprocessor *self) {
    json_decref(self->json);
    self->json = NULL;
}

static json_t *channel_list(const image_preprocessor *self, const double *values) {
    json_t *list = json_array();
    for (int64_t i = 0; i < self->pixels.channels; i++)
        json_array_append_new(list, json_real(values[i]));
    return list;
}

static json_t *file_for_size(const image_preprocessor *self, int64_t size) {
    image_framing own, used;
    error err;
    CHECK(image_framing_read(self->json, 0, &own, &err) && image_framing_read(self->json, size, &used, &err));
    const bool states_figures = config_get(self->json, "image_mean") && config_get(self->json, "image_std");
    if (states_figures && image_processor_name(self->json) && own.size == used.size &&
        (!used.keeps_scale || used.crops))
        return json_incref(self->json);
    const normalization found = read_normalization(&(config_reader){"", .err = &err}, self);
    /* Of transformers' processors, this one does just what it is told at any size. */
    json_t *made =
        json_build("{ss sb sb so si sb so}", "image_processor_type", "BitImageProcessor", "do_convert_rgb",
                   self->pixels.channels > 1, "do_resize", !(used.keeps_scale && used.crops), "size",
                   used.warps ? square(used.resized) : json_build("{sI}", "shortest_edge", used.resized), "resample",
                   used.filter == IMAGE_BICUBIC ? 3 : 2, "do_center_crop", true, "crop_size", square(used.size));
    json_object_update_new(made, json_build("{sb sf sb so so}", "do_rescale", true, "rescale_factor", found.rescale,
                                            "do_normalize", true, "image_mean", channel_list(self, found.mean),
                                            "image_std", channel_list(self, found.deviation)));
    return made;
}

json_t *preprocessor_export(const image_preprocessor *self, int64_t size, json_t *config) {
    if (!self->is_timm)
        return json_build("{so}", PREPROCESSOR_FILE, file_for_size(self, size));
    if (size)
        timm_transform_resize(config_get(config, TIMM_TRANSFORM), size);
    return NULL;
}

bool preprocessor_restate(const char *folder, json_t **out, error *err) {
    *out = NULL;
    if (!path_exists(path_join(folder, PREPROCESSOR_FILE).text) || !is_of_first_release(folder))
        return true;
    model_architecture architecture;
    image_preprocessor trained = {0};
    if (!architecture_read(path_join(folder, "config.json").text, &architecture, err))
        return false;
    const bool applies = architecture.input == INPUT_PIXELS,
               ok = !applies || preprocessor_read(folder, &architecture, &trained, err);
    if (applies && ok) /* that release saved a file whose own size is the one that it trained at */
        *out = preprocessor_export(&trained, 0, NULL);
    preprocessor_free(&trained);
    architecture_free(&architecture);
    return ok;
}
