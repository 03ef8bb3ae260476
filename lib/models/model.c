#include "models/model.h"

#include "models/llama.h"
#include "nn/weights.h"

static const model_family *const families[] = {&llama_family, &mistral_family, &qwen2_family, &qwen3_family};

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

bool model_config_read(const char *path, model_config *out, error *err) {
    *out = (model_config){0};
    if (!json_read_file(path, &out->json, err))
        return false;
    config_reader reader = {path, .err = err};
    out->family = find_family(&reader, out->json);
    if (config_get(out->json, "quantization_config"))
        config_refuse(&reader, "quantization_config", "is not supported: training needs the unquantized weights");
    if (out->family) {
        out->init_deviation = (float)config_real(&reader, out->json, "initializer_range", 0.02);
        out->shape = out->family->read(&reader, out);
        json_object_set_new(out->json, "architectures", json_build("[s]", out->family->architecture));
    }
    if (reader.failed)
        model_config_free(out);
    return !reader.failed;
}

void model_config_free(model_config *config) {
    json_decref(config->json);
    free(config->shape);
    *config = (model_config){0};
}

model *model_new(const model_config *config, device *on, int64_t positions) {
    model *self = NEW(model);
    *self = (model){.config = config, .parameters = {.device = on}};
    config->family->build(self, positions);
    parameters_allocate(&self->parameters, PLANE_WEIGHTS, NULL);
    return self;
}

void model_free(model *self) {
    EACH (each, &self->blocks)
        free(each->weights);
    free(self->blocks.items);
    parameters_free(&self->parameters);
    free(self);
}

static const stored_tensor *find_tensor(const model_config *config, const tensor_store *files, const char *name) {
    const stored_tensor *found = tensor_store_find(files, name);
    if (!found && text_starts(name, config->base_prefix))
        found = tensor_store_find(files, name + strlen(config->base_prefix));
    if (!found && text_equal(name, config->tied_source))
        found = tensor_store_find(files, config->tied_copy);
    return found;
}

static bool check_tied_copy(const model_config *config, const tensor_store *files, const stored_tensor *copy,
                            error *err) {
    const stored_tensor *source = find_tensor(config, files, config->tied_source);
    bool same = json_equal(source->shape, copy->shape);
    uint32_t a[4096], b[COUNT(a)];
    for (int64_t first = 0; same && first < copy->elements; first += COUNT(a)) {
        int64_t count = MIN((int64_t)COUNT(a), copy->elements - first);
        if (!tensor_store_read(files, source, first, count, (float *)a, err) ||
            !tensor_store_read(files, copy, first, count, (float *)b, err))
            return false;
        same = memcmp(a, b, (size_t)count * sizeof *a) == 0;
    }
    return same ||
           fail(err, ERR_INPUT, "%s: %s differs from %s, yet the config ties them; set tie_word_embeddings to false",
                tensor_store_file(files, copy), copy->name, source->name);
}

static bool check_leftover(const model_config *config, const tensor_store *files, const stored_tensor *stored,
                           error *err) {
    if (!stored->is_weight || text_ends(stored->name, config->buffer_suffix))
        return true;
    if (text_equal(stored->name, config->tied_copy))
        return check_tied_copy(config, files, stored, err);
    return fail(err, ERR_INPUT, "%s holds %s, for which the model's config has no place",
                tensor_store_file(files, stored), stored->name);
}

bool model_load(model *self, const char *folder, error *err) {
    tensor_store *files;
    if (!tensor_store_open(folder, &files, err))
        return false;
    bool ok = true, *used = NEW_ARRAY(bool, tensor_store_count(files));
    EACH (view, &self->parameters.views) {
        const stored_tensor *stored = find_tensor(self->config, files, view->name);
        ok = stored ? weights_read_view(&self->parameters, view, PLANE_WEIGHTS, files, stored, err)
                    : fail(err, ERR_INPUT, "the weights in %s lack %s, which the model's config needs", folder,
                           view->name);
        if (!ok)
            break;
        used[stored - tensor_store_at(files, 0)] = true;
    }
    for (size_t i = 0; ok && i < tensor_store_count(files); i++)
        ok = used[i] || check_leftover(self->config, files, tensor_store_at(files, i), err);
    free(used);
    tensor_store_free(files);
    return ok;
}
