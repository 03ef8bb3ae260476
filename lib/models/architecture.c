#include "models/architecture.h"

#include "image/timm_transform.h"
#include "models/families/families.h"
#include "models/model.h"
#include "models/quantization.h"
#include "models/wrapped.h"

#define LIST_FAMILY(name) &name##_family,
static const model_family *const families[] = {FAMILIES(LIST_FAMILY)};

static const model_family *find_family(config_reader *reader, const json_t *json) {
    const char *type = config_text(reader, json, "model_type", NULL);
    for (size_t i = 0; i < COUNT(families); i++)
        if (text_equal(type, families[i]->type))
            return families[i];
    buffer known = {0};
    for (size_t i = 0; i < COUNT(families); i++)
        buffer_print(&known, "%s%s", i ? ", " : "", families[i]->type);
    for (const model_wrapper *row = wrappers; row->type; row++)
        if (!text_equal(row->type, row[1].type))
            buffer_print(&known, ", %s", row->type);
    if (type)
        config_refuse(reader, "model_type", "\"%s\" is not supported; these are: %s", type, known.items);
    else
        config_refuse(reader, "model_type", "is missing; it must be one of %s", known.items);
    free(known.items);
    return NULL;
}

static bool is_classifier(config_reader *reader, const json_t *json) {
    const char *architecture = json_string_value(json_array_get(config_get(json, "architectures"), 0));
    const char *head = config_text(reader, json, CLASSIFIER_KEY, NULL);
    if (head && !text_equal(head, "score"))
        config_refuse(reader, CLASSIFIER_KEY, "\"%s\" is not supported; score is", head);
    if (!architecture)
        return head != NULL;
    return text_ends(architecture, "ForSequenceClassification") || text_ends(architecture, "ForImageClassification");
}

static json_t *read_classes(config_reader *reader, const json_t *json) {
    if (!is_classifier(reader, json))
        return NULL;
    const json_t *labels = config_get(json, "id2label");
    const int64_t count =
        labels ? (int64_t)json_object_size(labels) : config_bounded(reader, json, "num_labels", 2, MOST_LABELS);
    if (count > MOST_LABELS)
        config_refuse(reader, "id2label", "is over the limit of %d", MOST_LABELS);
    if (count < 1)
        config_refuse(reader, "id2label", "names no class");
    json_t *classes = json_array();
    for (int64_t id = 0; id < count && !reader->failed; id++) {
        const char *name = json_get_text(labels, path_format("%" PRId64, id).text);
        if (labels && !name)
            config_refuse(reader, "id2label", "has no text for the id %" PRId64, id);
        json_array_append_new(classes, name ? json_string(name) : json_sprintf("LABEL_%" PRId64, id));
    }
    return classes;
}

/* Without a problem_type, transformers takes one output for a regression, and otherwise goes by the labels. */
static head_problem read_problem(config_reader *reader, const json_t *json, const model_architecture *self) {
    if (!self->classes)
        return HEAD_UNSETTLED;
    const char *type = config_text(reader, json, "problem_type", NULL);
    const bool is_lone = json_array_size(self->classes) == 1;
    const head_problem problem = !type && is_lone ? HEAD_REGRESSION : head_problem_of_type(type);
    if (type && !problem)
        config_refuse(
            reader, "problem_type",
            "\"%s\" is not supported; these are: single_label_classification, multi_label_classification, regression",
            type);
    else if (is_lone && (problem == HEAD_SINGLE_LABEL || self->input == INPUT_PIXELS))
        config_refuse(reader, "id2label", "must be that of a choice among two or more classes");
    else if (self->input == INPUT_PIXELS && head_problem_has_values(problem))
        config_refuse(reader, "problem_type", "\"%s\" is not supported for images, which have one class each", type);
    return problem;
}

static head_texts read_texts(config_reader *reader, const json_t *json) {
    const char *name = config_text(reader, json, HEAD_TEXTS_KEY, NULL);
    if (name && !head_texts_of_name(name))
        config_refuse(reader, HEAD_TEXTS_KEY, "\"%s\" is not supported; these are: single, pair, mixed", name);
    return head_texts_of_name(name);
}

static model_features find_features(const model *built) {
    model_features has = {.linear_modules = built->modules.count > 0, .batch_norm = built->parameters.tracked != NULL};
    has.carried = built->carried.count ? built->carried.items[0] : NULL;
    EACH (view, &built->parameters.views) {
        has.split_parameters |= view->owner->is_splittable;
        has.convolutions |= view->kernel > 0;
    }
    EACH (layer, &built->experts) {
        has.expert_width = has.experts ? MIN(has.expert_width, layer->hidden_width) : layer->hidden_width;
        has.splits_experts_evenly |= layer->mlps->gate_up.transposed; /* where gate and up take turns */
        has.experts = true;
    }
    return has;
}

/* Declares the model once, to learn its features and its size. */
static bool inspect(const char *path, model_architecture *self, error *err) {
    model *outline = model_outline(&(model_spec){.architecture = self});
    const int64_t count = parameters_count(&outline->parameters, true);
    self->has = find_features(outline);
    model_free(outline);
    return count <= MOST_PARAMETERS || fail(err, ERR_INPUT, "%s: the model has %s parameters, over the limit of %s",
                                            path, figure_count(count).text, figure_count(MOST_PARAMETERS).text);
}

static void refuse_entries(config_reader *reader, const json_t *json, const char *key) {
    if (json_object_size(config_get(json, key)) || json_array_size(config_get(json, key)))
        config_refuse(reader, key, "is not supported");
}

/* transformers lets this key turn any family's attention the other way. */
static void refuse_other_direction(config_reader *reader, const json_t *json, const model_architecture *self) {
    const bool is_causal = !self->is_encoder && self->input == INPUT_TOKENS;
    if (config_flag(reader, json, "is_causal", is_causal && !config_is_null(json, "is_causal")) != is_causal)
        config_refuse(reader, "is_causal", "%s",
                      is_causal ? "must be true: attention in both directions is not supported in a decoder"
                                : "must be false: causal attention is not supported in an encoder");
}

/* Keys that transformers heeds in the config of any family. */
static void refuse_unbuilt(config_reader *reader, json_t *json) {
    refuse_entries(reader, json, "configuration_files");
    const char *named = config_text(reader, json, "transformers_weights", NULL);
    const bool is_whole = path_exists(path_join(path_folder(reader->path).text, "model.safetensors").text);
    if (named && !text_equal(named, "model.safetensors") &&
        (is_whole || !text_equal(named, "model.safetensors.index.json")))
        config_refuse(reader, "transformers_weights", "names %s; that is not supported, so make it model.safetensors",
                      named);
    json_object_del(json, "transformers_weights"); /* an export has its own */
}

bool architecture_read(const char *path, model_architecture *out, error *err) {
    *out = (model_architecture){0};
    if (!json_read_file(path, &out->json, err))
        return false;
    config_reader reader = {path, .err = err};
    json_t *whole = out->json;
    if (!config_get(whole, "model_type") && config_get(whole, TIMM_TRANSFORM)) /* timm writes none */
        json_object_set_new(whole, "model_type", json_string(timm_wrapper_family.type));
    wrapped_read(&reader, out);
    out->family = find_family(&reader, out->json);
    refuse_unbuilt(&reader, whole);
    out->says_bnb = quantization_read_config(&reader, whole);
    reader.section = out->wrapper ? "text_config" : NULL;
    if (out->wrapper) {
        refuse_unbuilt(&reader, out->json);
        out->says_bnb |= quantization_read_config(&reader, out->json);
    }
    if (out->family) {
        out->init_deviation = (float)config_real(&reader, out->json, "initializer_range", 0.02);
        out->shape = out->family->read(&reader, out);
        if (!out->reads_per_layer_config)
            refuse_entries(&reader, out->json, "per_layer_config");
        refuse_other_direction(&reader, out->json, out);
        reader.section = NULL;
        refuse_other_direction(&reader, whole, out);
        out->classes = read_classes(&reader, whole);
        out->problem = read_problem(&reader, whole, out);
        out->texts = out->classes ? read_texts(&reader, whole) : TEXTS_UNKNOWN;
        json_object_del(whole, HEAD_TEXTS_KEY);
        json_object_del(whole, CLASSIFIER_KEY);
        json_object_set_new(whole, "architectures",
                            json_build("[s]", out->wrapper ? out->wrapper->architecture : out->family->architecture));
    }
    if (!reader.failed && inspect(path, out, err))
        return true;
    architecture_free(out);
    return false;
}

void architecture_free(model_architecture *self) {
    json_decref(self->json);
    json_decref(self->outer_json);
    json_decref(self->classes);
    free(self->shape);
    *self = (model_architecture){0};
}

static bool splits_experts(const model_features *has, int64_t ranks) {
    return !has->experts || (has->splits_experts_evenly ? has->expert_width % ranks == 0 : ranks <= has->expert_width);
}

static bool splits(const model_architecture *self, int64_t ranks) {
    return splits_experts(&self->has, ranks) && self->kv_heads % ranks == 0 && self->linear_key_heads % ranks == 0 &&
           ranks <= self->mlp_width && (self->input == INPUT_PIXELS || ranks <= self->vocabulary);
}

bool architecture_check_split(const model_architecture *self, int64_t ranks, error *err) {
    if (!self->has.split_parameters)
        return ranks == 1 || fail_key(err, "tensor_parallel", "cannot split a %s; trainer.zero shares out its state",
                                      self->family->type);
    if (splits(self, ranks))
        return true;
    buffer text = {0};
    if (self->heads % ranks)
        buffer_print(&text, "%" PRId64 " does not divide the model's %" PRId64 " attention heads", ranks, self->heads);
    else if (self->kv_heads % ranks)
        buffer_print(&text, "%" PRId64 " does not divide the model's %" PRId64 " key-value heads", ranks,
                     self->kv_heads);
    else if (!splits_experts(&self->has, ranks))
        buffer_print(&text, "%" PRId64 " processes cannot share experts of width %" PRId64, ranks,
                     self->has.expert_width);
    else if (self->linear_key_heads % ranks)
        buffer_print(&text, "%" PRId64 " does not divide the %" PRId64 " key heads of the model's linear attention",
                     ranks, self->linear_key_heads);
    else if (self->input == INPUT_PIXELS)
        buffer_print(&text, "%" PRId64 " processes cannot share an MLP of width %" PRId64, ranks, self->mlp_width);
    else
        buffer_print(&text,
                     "%" PRId64 " processes cannot share an MLP of width %" PRId64 " and a vocabulary of %" PRId64,
                     ranks, self->mlp_width, self->vocabulary);
    buffer_print(&text, "; it can be 1");
    for (int64_t other = 2; other <= self->kv_heads; other++)
        if (splits(self, other))
            buffer_print(&text, ", %" PRId64, other);
    error_set(err, ERR_INPUT, "%s", text.items);
    free(text.items);
    return blame(err, "tensor_parallel");
}

bool architecture_check_remote(const model_architecture *self, error *err) {
    return !self->has.carried ||
           fail(err, ERR_INPUT,
                "this %s model has %s, but only the hidden state can go from one block server to the next",
                self->family->type, self->has.carried);
}
