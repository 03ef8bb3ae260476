/* timm's folders of plain ResNets, which transformers loads as a `timm_wrapper`. The config names a function of timm's
 * in `architecture`, and may override its arguments in `model_args`. */
#include "compute/device.h"
#include "image/timm_transform.h"
#include "models/families/families.h"
#include "models/families/resnet.h"

static const resnet_names names = {
    .stem_prefix = "",
    .before_stage = "layer",
    .before_layer = ".",
    .first_stage = 1,
    .stem = {"conv1", "bn1"},
    .shortcut = {"downsample.0", "downsample.1"},
    .path = {{"conv1", "bn1"}, {"conv2", "bn2"}, {"conv3", "bn3"}},
    .classifier = "fc",
};

enum { USUAL_WIDTH = 64, USUAL_STAGES = 4, USUAL_CLASSES = 1000 };

typedef struct {
    const char *name;
    bool bottleneck;
    int64_t depths[USUAL_STAGES], base_width;
} timm_variant;

static const timm_variant variants[] = {
    {"resnet18", false, {2, 2, 2, 2}, 64},          {"resnet26", true, {2, 2, 2, 2}, 64},
    {"resnet34", false, {3, 4, 6, 3}, 64},          {"resnet50", true, {3, 4, 6, 3}, 64},
    {"resnet101", true, {3, 4, 23, 3}, 64},         {"resnet152", true, {3, 8, 36, 3}, 64},
    {"resnet200", true, {3, 24, 36, 3}, 64},        {"wide_resnet50_2", true, {3, 4, 6, 3}, 128},
    {"wide_resnet101_2", true, {3, 4, 23, 3}, 128},
};

static const timm_variant *read_variant(config_reader *reader, const json_t *json) {
    const char *name = config_text(reader, json, "architecture", "resnet50");
    const file_path untagged = path_format("%.*s", (int)MIN(strcspn(name, "."), 60), name);
    for (size_t i = 0; i < COUNT(variants); i++)
        if (text_equal(untagged.text, variants[i].name))
            return &variants[i];
    buffer known = {0};
    for (size_t i = 0; i < COUNT(variants); i++)
        buffer_print(&known, "%s%s", i ? ", " : "", variants[i].name);
    config_refuse(reader, "architecture", "\"%s\" is not supported; of timm's models, these are: %s", untagged.text,
                  known.items);
    free(known.items);
    return variants;
}

/* Whether an argument is read here, or has the value that it has anyway. */
static bool is_built(const char *key, const json_t *value) {
    if (text_equal(key, "in_chans"))
        return json_integer_value(value) == PIXEL_CHANNELS;
    if (text_equal(key, "global_pool"))
        return text_equal(json_string_value(value), "avg");
    if (text_starts(key, "drop_") && text_ends(key, "_rate"))
        return json_is_number(value) && json_number_value(value) == 0;
    return text_equal(key, "layers") || text_equal(key, "channels") || text_equal(key, "zero_init_last");
}

static void refuse_unbuilt(config_reader *reader, const json_t *json, json_t *arguments) {
    const char *key;
    json_t *value;
    if (arguments && !json_is_object(arguments))
        config_refuse(reader, "model_args", "must be an object");
    json_object_foreach (arguments, key, value)
        if (!is_built(key, value))
            config_refuse(reader, "model_args",
                          "sets %.60s, which is not supported; layers, channels and zero_init_last are", key);
    if (!text_equal(config_text(reader, json, "global_pool", "avg"), "avg"))
        config_refuse(reader, "global_pool", "must be avg");
    const json_t *pretrained = config_get(json, TIMM_TRANSFORM);
    if (!json_is_object(pretrained))
        config_refuse(reader, TIMM_TRANSFORM, "must be an object, which says how images are prepared");
    if (config_count(reader, pretrained, "label_offset", 0, MOST_LABELS))
        config_refuse(reader, "label_offset", "is not supported");
}

/* Restates the classes as any other family's config has them. A model of no classes has no head. */
static void restate_classes(config_reader *reader, json_t *json) {
    const json_t *pretrained = config_get(json, TIMM_TRANSFORM);
    json_t *listed = config_get(json, "label_names"), *name;
    if (json_is_array(listed)) {
        json_t *by_id = json_object();
        size_t id;
        json_array_foreach (listed, id, name)
            json_object_set(by_id, path_format("%zu", id).text, name);
        json_object_set_new(json, "id2label", by_id);
    } else if (listed) {
        json_object_set(json, "id2label", listed);
    }
    const json_t *labels = config_get(json, "id2label");
    const int64_t named = (int64_t)json_object_size(labels);
    const int64_t count = config_count(
        reader, json, "num_classes",
        labels ? named : config_count(reader, pretrained, "num_classes", USUAL_CLASSES, MOST_LABELS), MOST_LABELS);
    if (labels && count && named != count)
        config_refuse(reader, listed ? "label_names" : "id2label", "must name each of the %" PRId64 " classes", count);
    json_object_set_new(json, "num_labels", json_integer(count));
    json_object_set_new(json, "architectures",
                        json_build("[s]", count ? timm_wrapper_family.classifier : "TimmWrapperModel"));
}

/* Classes that were never named stay so, since transformers then gives a thousand of them ImageNet's names. */
static void respell_export(json_t *config, const json_t *classes) {
    json_t *pretrained = json_object_get(config, TIMM_TRANSFORM);
    bool are_named = false;
    for (size_t id = 0; id < json_array_size(classes); id++)
        are_named |= !text_equal(json_string_value(json_array_get(classes, id)), path_format("LABEL_%zu", id).text);
    if (!json_equal(classes, json_object_get(config, "label_names")))
        json_object_del(config, "label_descriptions");
    json_object_del(config, "label_names");
    if (are_named)
        json_object_set_new(config, "label_names", json_deep_copy(classes));
    json_object_del(config, "id2label");
    json_object_del(config, "label2id");
    json_object_del(pretrained, "label_names");
    json_object_del(pretrained, "label_descriptions");
    json_object_set_new(config, "num_classes", json_integer((json_int_t)json_array_size(classes)));
    json_object_set(pretrained, "num_classes", json_object_get(config, "num_classes"));
}

static void *timm_read(config_reader *reader, model_architecture *architecture) {
    json_t *json = architecture->json, *arguments = config_get(json, "model_args");
    const timm_variant *variant = read_variant(reader, json);
    refuse_unbuilt(reader, json, arguments);
    resnet_shape *s = NEW(resnet_shape);
    *s = (resnet_shape){&names, USUAL_WIDTH, .widths = {64, 128, 256, 512}, .bottleneck = variant->bottleneck};
    memcpy(s->depths, variant->depths, sizeof variant->depths);
    s->starts_as_shortcuts = config_flag(reader, arguments, "zero_init_last", true);
    s->stages =
        resnet_read_sizes(reader, arguments, "channels", 1, RESNET_MOST_CHANNELS / BOTTLENECK_EXPANSION, s->widths);
    if (resnet_read_sizes(reader, arguments, "layers", 1, MOST_LAYERS / RESNET_MOST_STAGES, s->depths) != s->stages)
        config_refuse(reader, "layers", "must have a number for each of the %" PRId64 " channels", s->stages);
    if (s->stages != USUAL_STAGES) /* timm runs just these */
        config_refuse(reader, "channels", "must list %d stages", USUAL_STAGES);
    for (int64_t stage = 0; stage < s->stages && s->bottleneck; stage++) {
        s->narrow_widths[stage] = s->widths[stage] * variant->base_width / USUAL_WIDTH;
        s->widths[stage] *= BOTTLENECK_EXPANSION;
    }
    restate_classes(reader, json);
    resnet_describe(s, architecture);
    architecture->channels = PIXEL_CHANNELS;
    architecture->has_timm_transform = true;
    architecture->base_prefix = "";
    architecture->respell_export = respell_export;
    return s;
}

const model_family timm_wrapper_family = {"timm_wrapper", "TimmWrapperForImageClassification",
                                          "TimmWrapperForImageClassification", timm_read, resnet_build};
