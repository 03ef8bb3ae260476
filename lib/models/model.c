#include "models/model.h"

#include "models/adapters/tuning.h"
#include "models/families/gpt.h"
#include "models/families/llama.h"
#include "models/families/resnet.h"

static const model_family *const families[] = {&llama_family, &mistral_family, &qwen2_family, &qwen3_family,
                                               &gpt2_family,  &bloom_family,   &resnet_family};

static const model_family *find_family(config_reader *reader, const json_t *json) {
    const char *type = config_text(reader, json, "model_type", NULL);
    for (size_t i = 0; i < COUNT(families); i++)
        if (text_equal(type, families[i]->type))
            return families[i];
    buffer known = {0};
    for (size_t i = 0; i < COUNT(families); i++)
        buffer_print(&known, "%s%s", i ? ", " : "", families[i]->type);
    if (type)
        config_refuse(reader, "model_type", "\"%s\" is not supported; these are: %s", type, known.items);
    else
        config_refuse(reader, "model_type", "is missing; it must be one of %s", known.items);
    free(known.items);
    return NULL;
}

static figure id_text(int64_t id) {
    figure written;
    snprintf(written.text, sizeof written.text, "%" PRId64, id);
    return written;
}

static json_t *read_classes(config_reader *reader, const json_t *json) {
    const char *architecture = json_string_value(json_array_get(config_get(json, "architectures"), 0));
    if (!architecture ||
        !(text_ends(architecture, "ForSequenceClassification") || text_ends(architecture, "ForImageClassification")))
        return NULL;
    const json_t *labels = config_get(json, "id2label");
    const int64_t count =
        labels ? (int64_t)json_object_size(labels) : config_bounded(reader, json, "num_labels", 2, MOST_LABELS);
    if (count > MOST_LABELS)
        config_refuse(reader, "id2label", "is over the limit of %d", MOST_LABELS);
    const char *problem = config_text(reader, json, "problem_type", "single_label_classification");
    if (count < 2 || !text_equal(problem, "single_label_classification"))
        config_refuse(reader, count < 2 ? "id2label" : "problem_type",
                      "must be that of a choice among two or more classes");
    json_t *classes = json_array();
    for (int64_t id = 0; id < count && !reader->failed; id++) {
        const char *name = json_get_text(labels, id_text(id).text);
        if (labels && !name)
            config_refuse(reader, "id2label", "has no text for the id %" PRId64, id);
        json_array_append_new(classes, name ? json_string(name) : json_sprintf("LABEL_%" PRId64, id));
    }
    return classes;
}

static bool check_size(const char *path, const model_config *config, error *err) {
    model *outline = model_outline(config);
    const int64_t count = parameters_count(&outline->parameters, true);
    model_free(outline);
    return count <= MOST_PARAMETERS || fail(err, ERR_INPUT, "%s: the model has %s parameters, over the limit of %s",
                                            path, figure_count(count).text, figure_count(MOST_PARAMETERS).text);
}

/* Keys that transformers heeds in the config of any family. */
static void refuse_unbuilt(config_reader *reader, json_t *json) {
    static const char *const unbuilt[] = {"per_layer_config", "configuration_files"};
    if (config_get(json, "quantization_config"))
        config_refuse(reader, "quantization_config", "is not supported: training needs the unquantized weights");
    if (!config_flag(reader, json, "is_causal", !config_is_null(json, "is_causal")))
        config_refuse(reader, "is_causal", "must be true: attention in both directions is not supported");
    for (size_t i = 0; i < COUNT(unbuilt); i++)
        if (json_object_size(config_get(json, unbuilt[i])) || json_array_size(config_get(json, unbuilt[i])))
            config_refuse(reader, unbuilt[i], "is not supported");
    const char *named = config_text(reader, json, "transformers_weights", NULL);
    const bool is_whole = path_exists(path_join(path_folder(reader->path).text, "model.safetensors").text);
    if (named && !text_equal(named, "model.safetensors") &&
        (is_whole || !text_equal(named, "model.safetensors.index.json")))
        config_refuse(reader, "transformers_weights", "names %s; that is not supported, so make it model.safetensors",
                      named);
    json_object_del(json, "transformers_weights"); /* an export has its own */
}

bool model_config_read(const char *path, model_config *out, error *err) {
    *out = (model_config){0};
    if (!json_read_file(path, &out->json, err))
        return false;
    config_reader reader = {path, .err = err};
    out->family = find_family(&reader, out->json);
    refuse_unbuilt(&reader, out->json);
    if (out->family) {
        out->init_deviation = (float)config_real(&reader, out->json, "initializer_range", 0.02);
        out->shape = out->family->read(&reader, out);
        out->saved_classes = read_classes(&reader, out->json);
        json_object_set_new(out->json, "architectures", json_build("[s]", out->family->architecture));
    }
    if (!reader.failed && check_size(path, out, err))
        return true;
    model_config_free(out);
    return false;
}

void model_config_free(model_config *config) {
    json_decref(config->json);
    json_decref(config->saved_classes);
    json_decref(config->classes);
    json_decref(config->preprocessor);
    adapter_free(&config->adapter);
    free(config->shape);
    *config = (model_config){0};
}

void model_config_set_saved_classes(model_config *config, json_t *classes) {
    json_incref(classes);
    json_decref(config->saved_classes);
    config->saved_classes = classes;
}

void model_config_classify(model_config *config, const json_t *classes) {
    json_t *names = json_object(), *ids = json_object(), *name;
    size_t id;
    json_decref(config->classes);
    config->classes = json_deep_copy(classes);
    json_array_foreach (config->classes, id, name) {
        json_object_set(names, id_text((int64_t)id).text, name);
        json_object_set_new(ids, json_string_value(name), json_integer((json_int_t)id));
    }
    json_object_del(config->json, "num_labels");
    json_object_del(config->json, "_num_labels");
    json_object_update_new(config->json,
                           json_build("{s[s] so so ss}", "architectures", config->family->classifier, "id2label", names,
                                      "label2id", ids, "problem_type", "single_label_classification"));
}

bool model_config_replaces_head(const model_config *config) {
    const json_t *saved = config->saved_classes;
    if (!config->images || !saved || json_equal(saved, config->classes))
        return false;
    bool unnamed = json_array_size(saved) == json_array_size(config->classes);
    for (size_t id = 0; id < json_array_size(saved); id++)
        unnamed &= text_starts(json_string_value(json_array_get(saved, id)), "LABEL_");
    return !unnamed;
}

static bool splits(const model_config *config, int64_t ranks) {
    return config->kv_heads % ranks == 0 && ranks <= MIN(config->mlp_width, config->vocabulary);
}

bool model_check_split(const model_config *config, int64_t ranks, error *err) {
    if (config->images)
        return ranks == 1 || fail_key(err, "tensor_parallel", "cannot split a %s; trainer.zero shares out its state",
                                      config->family->type);
    if (splits(config, ranks))
        return true;
    buffer text = {0};
    if (config->heads % ranks)
        buffer_print(&text, "%" PRId64 " does not divide the model's %" PRId64 " attention heads", ranks,
                     config->heads);
    else if (config->kv_heads % ranks)
        buffer_print(&text, "%" PRId64 " does not divide the model's %" PRId64 " key-value heads", ranks,
                     config->kv_heads);
    else
        buffer_print(&text,
                     "%" PRId64 " processes cannot share an MLP of width %" PRId64 " and a vocabulary of %" PRId64,
                     ranks, config->mlp_width, config->vocabulary);
    buffer_print(&text, "; it can be 1");
    for (int64_t other = 2; other <= config->kv_heads; other++)
        if (splits(config, other))
            buffer_print(&text, ", %" PRId64, other);
    error_set(err, ERR_INPUT, "%s", text.items);
    free(text.items);
    return blame(err, "tensor_parallel");
}

bool model_check_device(const model_config *config, const device *on, error *err) {
    return !on->is_gpu || config->head_width <= GPU_WIDEST_HEAD ||
           fail(err, ERR_INPUT,
                "the model's attention heads are %" PRId64 " wide, and a GPU takes up to %d; the CPU takes any",
                config->head_width, GPU_WIDEST_HEAD);
}

int64_t model_outputs(const model_config *config) {
    return config->classes ? (int64_t)json_array_size(config->classes) : config->vocabulary;
}

static void give_away_blocks(model *self) {
    const model_config *config = self->config;
    if (config->layers_are_remote)
        blocks_give_away(&self->blocks, self->first_layer, self->first_layer + (size_t)config->layers);
    if (config->served.end) {
        blocks_give_away(&self->blocks, 0, self->first_layer + (size_t)config->served.first);
        blocks_give_away(&self->blocks, self->first_layer + (size_t)config->served.end, self->blocks.count);
    }
}

model *model_new(const model_config *config, device *on, int64_t positions, frozen_home frozen) {
    model *self = NEW(model);
    *self =
        (model){.config = config, .parameters = {.device = on, .place = config->place, .sharding = config->sharding}};
    config->family->build(self, positions);
    tuning_apply(self);
    for (int64_t layer = 0; layer < config->layers; layer++)
        self->blocks.items[self->first_layer + (size_t)layer].recomputed = config->recomputes;
    give_away_blocks(self);
    blocks_settle_groups(&self->blocks, &config->sharding);
    if (config->images) /* convolutions read the precision's type */
        frozen.type = DTYPE_F32;
    parameters_place(&self->parameters, frozen);
    return self;
}

model *model_outline(const model_config *config) {
    device *counter = device_open_counting((device_settings){.table = "ref"});
    model *self = model_new(config, counter, 1, (frozen_home){0});
    self->own_device = counter;
    return self;
}

void model_free(model *self) {
    EACH (each, &self->blocks)
        free(each->weights);
    EACH (each, &self->modules)
        free(each->name);
    free(self->blocks.items);
    free(self->modules.items);
    parameters_free(&self->parameters);
    device_free(self->own_device);
    free(self);
}
