#include "remote/fingerprint.h"

#include "base/hash.h"
#include "base/system/cores.h"

enum { SAMPLE_FLOATS = 1024, PIECE_FLOATS = 65536 };

static bool concerns_layers(const char *key) {
    static const char *const others[] = {"architectures", "id2label",
                                         "label2id",      "num_labels",
                                         "problem_type",  "dtype",
                                         "torch_dtype",   "transformers_version",
                                         "use_cache",     "task_specific_params",
                                         "vocab_size"};
    for (size_t i = 0; i < COUNT(others); i++)
        if (text_equal(key, others[i]))
            return false;
    return *key != '_' && !text_ends(key, "_token_id");
}

/* The layers' tensors by name, with no memory behind them, and the files that hold them. */
typedef struct {
    model *model;
    tensor_store *files; /* NULL for random weights */
} layer_tensors;

static bool layer_tensors_open(layer_tensors *self, const model_architecture *architecture, const model_source *source,
                               error *err) {
    *self = (layer_tensors){0};
    if (source->base.has_weights && !tensor_store_open(source->base.folder.text, &self->files, err))
        return false;
    self->model = model_outline(&(model_spec){.architecture = architecture});
    return true;
}

static void layer_tensors_close(layer_tensors *self) {
    model_free(self->model);
    tensor_store_free(self->files);
}

static bool hash_elements(const tensor_store *files, const stored_tensor *stored, element_range range, uint64_t key,
                          uint64_t *out, error *err) {
    uint64_t sum = 0;
    bool ok = true;
#pragma omp parallel for num_threads(cores_for_each(1)) reduction(+ : sum) if (range.count > PIECE_FLOATS)
    for (int64_t at = 0; at < range.count; at += PIECE_FLOATS) {
        float piece[PIECE_FLOATS];
        const int64_t count = MIN(PIECE_FLOATS, range.count - at);
        error own;
        if (tensor_store_read(files, stored, range.first + at, count, piece, &own)) {
            sum += hash_bytes(hash_number(key, (uint64_t)at), piece, (size_t)count * sizeof *piece);
            continue;
        }
#pragma omp critical
        *err = own, ok = false;
    }
    *out += sum;
    return ok;
}

/* Adds to *out. A tensor that is missing is left for loading to report. */
static bool hash_layer(const layer_tensors *from, int64_t layer, int64_t most_floats, uint64_t *out, error *err) {
    const parameter_group *group = from->model->blocks.items[from->model->first_layer + (size_t)layer].groups[0];
    EACH (view, &from->model->parameters.views) {
        const stored_tensor *stored = from->files && view->owner->group == group
                                          ? model_find_tensor(from->model->architecture, from->files, view->base_name)
                                          : NULL;
        const int64_t count = stored ? MIN(stored->elements, most_floats) : 0;
        if (stored && !hash_elements(from->files, stored, (element_range){(stored->elements - count) / 2, count},
                                     hash_text(0, view->base_name), out, err))
            return false;
    }
    return true;
}

bool fingerprint_sample(const model_architecture *architecture, const model_source *source, int64_t seed,
                        fingerprint *out, error *err) {
    layer_tensors tensors;
    if (!layer_tensors_open(&tensors, architecture, source, err))
        return false;
    seed = source->base.has_weights ? -1 : source->base_seed >= 0 ? source->base_seed : seed;
    *out = (fingerprint){json_object(), seed, .layers = NEW_ARRAY(uint64_t, architecture->layers)};
    const char *key;
    json_t *value;
    json_object_foreach (architecture->json, key, value)
        if (concerns_layers(key) && !json_is_null(value))
            json_object_set_new(out->config, key, json_deep_copy(value));
    if (source->to_nf4)
        json_object_set_new(out->config, "quantize", json_string("nf4"));
    out->model = json_hash((uint64_t)seed, out->config);
    bool ok = true;
    for (int64_t layer = 0; ok && layer < architecture->layers; layer++)
        ok = hash_layer(&tensors, layer, SAMPLE_FLOATS, &out->model, err);
    layer_tensors_close(&tensors);
    return ok;
}

bool fingerprint_hash(fingerprint *self, const model_architecture *architecture, const model_source *source,
                      layer_range layers, error *err) {
    layer_tensors tensors;
    if (!layer_tensors_open(&tensors, architecture, source, err))
        return false;
    bool ok = true;
    for (int64_t layer = layers.first; ok && layer < layers.end; layer++) {
        self->layers[layer] = self->model;
        ok = hash_layer(&tensors, layer, INT64_MAX, &self->layers[layer], err);
    }
    layer_tensors_close(&tensors);
    return ok;
}

uint64_t fingerprint_of(const fingerprint *self, layer_range layers) {
    return hash_bytes(0, self->layers + layers.first, (size_t)(layers.end - layers.first) * sizeof *self->layers);
}

json_t *fingerprint_describe(const fingerprint *self) {
    return json_build("{ss so sI}", "hash", hash_hex(self->model).text, "config", json_deep_copy(self->config), "seed",
                      self->seed);
}

static file_path value_text(const json_t *value) {
    buffer text = {0};
    json_append(&text, value ? value : json_null(), 0);
    const file_path brief = path_format("%.80s", text.items);
    free(text.items);
    return brief;
}

/* The first key of `one` whose value in `other` is not the same; or NULL. */
static const char *differing_key(const json_t *one, const json_t *other) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)one, key, value)
        if (!json_object_get(other, key) || json_hash(0, value) != json_hash(0, json_object_get(other, key)))
            return key;
    return NULL;
}

static file_path origin_text(int64_t seed) {
    return seed < 0 ? path_format("from files") : path_format("random, from run.seed = %" PRId64, seed);
}

bool fingerprint_check(const fingerprint *self, const json_t *described, error *err) {
    if (text_equal(json_get_text(described, "hash"), hash_hex(self->model).text))
        return true;
    const json_t *config = json_object_get(described, "config");
    const char *key = differing_key(self->config, config);
    key = key ? key : differing_key(config, self->config);
    if (key && !text_equal(json_get_text(config, "model_type"), json_get_text(self->config, "model_type")))
        key = "model_type";
    if (text_equal(key, "quantize"))
        return fail(err, ERR_INPUT, "has its layers %s, but quantize is %s here; servers and trainers must agree on it",
                    json_object_get(config, key) ? "in nf4" : "unquantized",
                    json_object_get(config, key) ? "none" : "nf4");
    if (key)
        return fail(err, ERR_INPUT, "has another model: its config's %.80s is %s, not %s", key,
                    value_text(json_object_get(config, key)).text, value_text(json_object_get(self->config, key)).text);
    const int64_t seed = json_get_integer(described, "seed", -1);
    if (seed != self->seed)
        return fail(err, ERR_INPUT, "has other weights: its are %s, and those here are %s", origin_text(seed).text,
                    origin_text(self->seed).text);
    return fail(err, ERR_INPUT, "has other weights than run.model");
}
