#include "nn/store/weights.h"

#include "base/random.h"
#include "formats/quantized/files.h"
#include "nn/store/quantized_state.h"
#include "nn/store/quantized_weights.h"

enum { PIECE_FLOATS = 65536 };

static float sinusoid(int64_t position, int64_t column, int64_t width) {
    const double angle = (double)position / pow(10000, (double)(column - column % 2) / (double)width);
    return (float)(column % 2 ? cos(angle) : sin(angle));
}

static void truncate_normals(uint64_t key, int64_t first, int64_t count, float deviation, float cutoff, float *values) {
    for (int64_t i = 0; i < count; i++)
        for (uint64_t attempt = 0; fabsf(values[i]) > cutoff * deviation; attempt++)
            random_normals(random_bits(~key, attempt), first + i, 1, deviation, values + i);
}

/* Elements [first, first + count) of the whole tensor. */
static void randomize_run(const tensor_view *view, uint64_t key, float deviation, int64_t first, int64_t count,
                          float *out) {
    const int64_t columns = view->owner->whole_columns;
    const double bound = view->gain / sqrt((double)MAX(columns, 1));
    if (view->init == INIT_NORMAL || view->init == INIT_STANDARD_NORMAL)
        random_normals(key, first, count, view->init == INIT_NORMAL ? deviation * view->gain : 1, out);
    else if (view->init == INIT_UNIFORM)
        for (int64_t i = 0; i < count; i++)
            out[i] = (float)((2 * random_uniform(key, (uint64_t)(first + i)) - 1) * bound);
    else if (view->init == INIT_LOG_RATE)
        for (int64_t i = 0; i < count; i++)
            out[i] = (float)log(0.01 + (16 - 0.01) * random_uniform(key, (uint64_t)(first + i)));
    else if (view->init == INIT_SINUSOIDS)
        for (int64_t i = 0; i < count; i++)
            out[i] = sinusoid((first + i) / columns, (first + i) % columns, columns);
    else
        for (int64_t i = 0; i < count; i++)
            out[i] = view->init == INIT_ONES ? 1.0F : 0.0F;
    if (view->init == INIT_NORMAL && view->cutoff > 0)
        truncate_normals(key, first, count, deviation * view->gain, view->cutoff, out);
    int64_t zeroed = view->zeroed_row * columns;
    for (int64_t i = MAX(zeroed, first); i < MIN(zeroed + columns, first + count); i++)
        out[i - first] = 0;
}

bool weight_source_read(const weight_source *self, int64_t first, int64_t count, float *out, error *err) {
    if (!self->tensor)
        randomize_run(self->view, self->key, self->deviation, first, count, out);
    return !self->tensor || tensor_store_read(self->files, self->tensor, first, count, out, err);
}

/* A module of the base that trains beside an adapter is saved under another name, yet starts as it would frozen. */
uint64_t weights_random_key(const tensor_view *view, int64_t seed) {
    return random_key(seed, view->base_name && !view->of_classifier ? view->base_name : view->name);
}

void weights_randomize(parameter_store *store, const tensor_view *view, int64_t seed, float deviation) {
    const uint64_t key = weights_random_key(view, seed);
    if (view->quantized) {
        CHECK(quantized_weights_fill(store, &(weight_source){view, .key = key, .deviation = deviation}, &(error){0}));
        return;
    }
    const element_range filled = view_to_fill(store, view);
    const int64_t end = filled.first + filled.count;
#pragma omp parallel for num_threads(store->device->settings.threads) if (filled.count > PIECE_FLOATS)
    for (int64_t first = filled.first; first < end; first += PIECE_FLOATS) {
        float piece[PIECE_FLOATS];
        int64_t count = MIN(PIECE_FLOATS, end - first);
        EACH_RUN (own, run, &view->piece, first, first + count)
            randomize_run(view, key, deviation, piece_index(&view->piece, own), run, piece + (own - first));
        view_write(store, view, SLOT_WEIGHTS, first, count, piece);
    }
}

static bool check_shape(const tensor_view *view, const tensor_store *files, const stored_tensor *tensor, error *err) {
    json_t *shape = view_shape(view);
    if (view->inputs_first && tensor_is_quantized(files, tensor)) { /* which has its outputs first */
        const size_t last = json_array_size(shape) - 1;
        json_array_append(shape, json_array_get(shape, last - 1));
        json_array_remove(shape, last - 1);
    }
    bool same = json_equal(shape, tensor->shape);
    if (!same) {
        char *have = json_dumps(tensor->shape, 0), *want = json_dumps(shape, 0);
        error_set(err, ERR_INPUT, "%s: %s has the shape %s, but the model's config needs %s",
                  tensor_store_file(files, tensor), tensor->name, have, want);
        free(have);
        free(want);
    }
    json_decref(shape);
    return same;
}

bool weights_read_floats(const tensor_view *view, const tensor_store *files, const stored_tensor *tensor, int64_t first,
                         int64_t count, float *out, error *err) {
    EACH_RUN (own, run, &view->piece, first, first + count)
        if (!tensor_store_read(files, tensor, piece_index(&view->piece, own), run, out + (own - first), err))
            return false;
    return true;
}

/* Quantised state and frozen weights are copied as they are, if the file has them in their own type. */
static bool read_range(parameter_store *store, const tensor_view *view, state_slot which, const tensor_store *files,
                       const stored_tensor *tensor, int64_t first, int64_t count, error *err) {
    float values[PIECE_FLOATS];
    const flat_buffer *flat = view->owner->flat_buffer;
    const bool is_frozen = !view_trains(view) && flat->rounded && which == SLOT_WEIGHTS && dtype_is_float(flat->type);
    const dtype type = is_frozen ? flat->type : view_format(view, which).type;
    if ((is_frozen || !dtype_is_float(type)) && tensor_is_stored_as(tensor, type)) {
        EACH_RUN (own, run, &view->piece, first, first + count)
            if (!tensor_store_read_stored(files, tensor, type, piece_index(&view->piece, own), run,
                                          dtype_at(type, values, own - first), err))
                return false;
        if (is_frozen)
            view_write_values(store, view, first, count, values);
        else
            view_write_stored(view, which, first, count, values);
        return true;
    }
    if (!weights_read_floats(view, files, tensor, first, count, values, err))
        return false;
    view_write(store, view, which, first, count, values);
    return true;
}

bool weights_read_view(parameter_store *store, const tensor_view *view, state_slot which, const tensor_store *files,
                       const stored_tensor *tensor, error *err) {
    if (!check_shape(view, files, tensor, err))
        return false;
    const element_range filled = view_to_fill(store, view);
    if (!filled.count || quantized_state_is_widened(view->owner->flat_buffer, which))
        return tensor_store_read(files, tensor, 0, 0, NULL, err); /* checks the type */
    const weight_source source = {view, files, .tensor = tensor};
    if (quantized_weights_apply(&source))
        return quantized_weights_fill(store, &source, err);
    const int64_t end = filled.first + filled.count;
    bool ok = true;
#pragma omp parallel for num_threads(store->device->settings.threads) if (filled.count > PIECE_FLOATS)
    for (int64_t first = filled.first; first < end; first += PIECE_FLOATS) {
        const int64_t count = MIN(PIECE_FLOATS, end - first);
        error own;
        if (read_range(store, view, which, files, tensor, first, count, &own))
            continue;
#pragma omp critical
        *err = own, ok = false;
    }
    return ok;
}

bool weights_read_rows(parameter_store *store, const tensor_view *view, const tensor_store *files,
                       const stored_tensor *tensor, const int64_t *sources, int64_t source_rows, error *err) {
    const int64_t columns = MAX(view->owner->columns, 1);
    if (tensor->elements != source_rows * columns)
        return fail(err, ERR_INPUT,
                    "%s: %s does not have the %" PRId64 " rows of %" PRId64 " that the model's config needs",
                    tensor_store_file(files, tensor), tensor->name, source_rows, columns);
    const element_range filled = view_to_fill(store, view);
    float *values = NEW_ARRAY(float, columns);
    bool ok = true;
    for (int64_t row = 0; ok && row < view->rows; row++) {
        const int64_t first = MAX(row * columns, filled.first),
                      count = MIN((row + 1) * columns, filled.first + filled.count) - first;
        if (sources[row] < 0 || count <= 0)
            continue;
        ok = tensor_store_read(files, tensor, sources[row] * columns + first % columns, count, values, err);
        view_write(store, view, SLOT_WEIGHTS, first, count, values);
    }
    free(values);
    return ok;
}
