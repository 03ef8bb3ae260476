#include "models/adapters/first_values.h"

#include "models/adapters/vocabulary.h"
#include "nn/ops/lora.h"
#include "nn/store/shard_prefetch.h"

enum { PIECE_FLOATS = 1 << 16 };

/* TABLES if it is none. */
static token_table table_of(const model *of, const tensor_view *view) {
    token_table which = 0;
    while (which < TABLES && !(of->tables[which].name && of->tables[which].layer->weight == view->owner))
        which++;
    return view->base_name ? which : TABLES;
}

bool first_values_amend(const model *of, const tensor_view *view) {
    const model_architecture *architecture = of->architecture;
    return table_of(of, view) < TABLES && (architecture->stored_vocabulary || architecture->new_tokens.end ||
                                           architecture->unties_head || of->tuning.adapter.has_tables);
}

bool first_values_need_embedding(const model *of) {
    const model_architecture *architecture = of->architecture;
    if (of->tuning.adapter.has_tables)
        return true;
    /* Tokens that this run adds have rows that train. */
    for (int64_t id = architecture->stored_vocabulary; id && id < architecture->vocabulary; id++)
        if (!vocabulary_trains_token(of, &of->tuning.adapter, TABLE_EMBEDDING, id))
            return true;
    return false;
}

static bool take_mean(base_tensor *self, int64_t rows, error *err) {
    const int64_t columns = self->columns, most = divide_up(PIECE_FLOATS, columns);
    double *sums = NEW_ARRAY(double, columns);
    float *piece = NEW_ARRAY(float, most *columns);
    bool ok = true;
    for (int64_t first = 0; ok && first < rows; first += most) {
        const int64_t count = MIN(most, rows - first);
        ok = weight_source_read(&self->source, first * columns, count * columns, piece, err);
        for (int64_t row = 0; row < count; row++)
            for (int64_t column = 0; column < columns; column++)
                sums[column] += piece[row * columns + column];
    }
    self->mean = NEW_ARRAY(float, columns);
    for (int64_t column = 0; column < columns; column++)
        self->mean[column] = (float)(sums[column] / (double)rows);
    free(piece);
    free(sums);
    return ok;
}

static bool check_shape(const base_tensor *self, bool is_vector, error *err) {
    const stored_tensor *stored = self->source.tensor;
    const json_t *shape = stored->shape;
    return (json_array_size(shape) == (is_vector ? 1U : 2U) && stored->elements == self->stored_rows * self->columns &&
            json_integer_value(json_array_get(shape, 0)) == self->stored_rows) ||
           fail(err, ERR_INPUT,
                "%s: %s does not have the %" PRId64 " rows of %" PRId64 " that the model's config needs",
                tensor_store_file(self->source.files, stored), stored->name, self->stored_rows, self->columns);
}

/* All of base_tensor_open that reads no values. */
static bool find(const model *of, const tensor_view *view, const tensor_store *base, const tensor_store *adapter,
                 base_tensor *out, error *err) {
    const model_architecture *architecture = of->architecture;
    const token_table which = table_of(of, view);
    const stored_tensor *saved = which < TABLES ? vocabulary_saved_table(of, adapter, which) : NULL;
    const bool is_resized = which < TABLES && !saved && architecture->stored_vocabulary;
    const weight_source source = {
        which < TABLES && architecture->tied_source ? model_view_of(of, of->embedding.table.weight) : view,
        saved ? adapter : base, saved || !base ? saved : model_find_tensor(architecture, base, view->base_name),
        .deviation = architecture->init_deviation};
    *out = (base_tensor){source, architecture, .columns = MAX(view->owner->whole_columns, 1),
                         .stored_rows = is_resized ? architecture->stored_vocabulary : view->whole_rows};
    if (!source.tensor)
        return !base || fail(err, ERR_INPUT, "the base's weights lack %s, which its config needs", view->base_name);
    return check_shape(out, !view->owner->columns, err);
}

bool base_tensor_open(const model *of, const tensor_view *view, const tensor_store *base, const tensor_store *adapter,
                      int64_t seed, base_tensor *out, error *err) {
    const token_range added = of->architecture->new_tokens;
    const bool ok = find(of, view, base, adapter, out, err);
    out->source.key = weights_random_key(out->source.view, seed);
    if (!ok || table_of(of, view) == TABLES || (!added.end && out->stored_rows >= view->whole_rows))
        return ok;
    return take_mean(out, added.end ? MIN(added.first, out->stored_rows) : out->stored_rows, err);
}

bool base_tensor_read(const base_tensor *self, int64_t first, int64_t count, float *out, error *err) {
    const int64_t columns = self->columns, stored = MIN(count, self->stored_rows * columns - first);
    const token_range added = self->architecture->new_tokens;
    if (stored > 0 && !weight_source_read(&self->source, first, stored, out, err))
        return false;
    for (int64_t row = first / columns; self->mean && row * columns < first + count; row++)
        if (row >= self->stored_rows || (row >= added.first && row < added.end))
            for (int64_t at = MAX(row * columns, first); at < MIN((row + 1) * columns, first + count); at++)
                out[at - first] = self->mean[at - row * columns];
    return true;
}

void base_tensor_close(base_tensor *self) {
    free(self->mean);
}

/* ---- Filling a model ---- */

typedef struct {
    tensor_store *base, *adapter; /* either may be NULL */
    int64_t seed;
} origins;

static bool origins_open(const model *of, const model_source *source, int64_t seed, origins *out, error *err) {
    *out = (origins){.seed = seed};
    return (!source->base.has_weights || tensor_store_open(source->base.folder.text, &out->base, err)) &&
           (!of->tuning.adapter.has_tables || !*source->adapter_folder.text ||
            tensor_store_open_adapter(source->adapter_folder.text, &out->adapter, err));
}

static void origins_close(origins *self) {
    tensor_store_free(self->base);
    tensor_store_free(self->adapter);
}

/* With `ids`, the view has those rows of the tensor, and is not split. */
static bool fill_piece(model *self, const tensor_view *view, const base_tensor *from, const json_t *ids, int64_t first,
                       int64_t count, error *err) {
    float values[PIECE_FLOATS];
    for (int64_t own = first, run; own < first + count; own += run) {
        const int64_t column = own % from->columns;
        run = ids ? MIN(from->columns - column, first + count - own) : piece_run(&view->piece, own, first + count);
        const int64_t at =
            ids ? json_integer_value(json_array_get(ids, (size_t)(own / from->columns))) * from->columns + column
                : piece_index(&view->piece, own);
        if (!base_tensor_read(from, at, run, values + (own - first), err))
            return false;
    }
    view_write(&self->parameters, view, SLOT_WEIGHTS, first, count, values);
    return true;
}

static bool fill_view(model *self, const tensor_view *view, const tensor_view *original, const json_t *ids,
                      const origins *files, error *err) {
    const element_range filled = view_to_fill(&self->parameters, view);
    base_tensor from;
    if (!filled.count)
        return find(self, original, files->base, files->adapter, &from, err);
    bool ok = base_tensor_open(self, original, files->base, files->adapter, files->seed, &from, err);
    const int64_t end = ok ? filled.first + filled.count : 0;
#pragma omp parallel for num_threads(self->parameters.device->settings.threads) if (filled.count > PIECE_FLOATS)
    for (int64_t first = filled.first; first < end; first += PIECE_FLOATS) {
        error own;
        if (fill_piece(self, view, &from, ids, first, MIN(PIECE_FLOATS, end - first), &own))
            continue;
#pragma omp critical
        *err = own, ok = false;
    }
    base_tensor_close(&from);
    return ok;
}

bool first_values_fill(model *self, const model_source *source, int64_t seed, const tensor_view *only, error *err) {
    const tensor_view *views = self->parameters.views.items;
    bool is_needed = self->copies.count > 0;
    EACH (view, &self->parameters.views)
        is_needed |= first_values_amend(self, view);
    if (!is_needed)
        return true;
    origins files;
    bool ok = origins_open(self, source, seed, &files, err);
    EACH (view, &self->parameters.views)
        if (ok && (!only || view == only) && first_values_amend(self, view))
            ok = fill_view(self, view, view, NULL, &files, err);
    EACH (copy, &self->copies)
        ok = ok && (only || fill_view(self, views + copy->view, views + copy->original, copy->ids, &files, err));
    origins_close(&files);
    return ok;
}

static bool check_table(const model *of, token_table which, const origins *files, error *err) {
    const tensor_view *view = model_view_of(of, of->tables[which].layer->weight);
    const int64_t columns = view->owner->columns;
    base_tensor saved = {0}, plain = {0};
    float *a = NEW_ARRAY(float, 2 * columns), *b = a + columns;
    bool ok = base_tensor_open(of, view, files->base, files->adapter, files->seed, &saved, err) &&
              base_tensor_open(of, view, files->base, NULL, files->seed, &plain, err);
    for (int64_t row = 0; ok && row < view->whole_rows; row++)
        ok = base_tensor_read(&saved, row * columns, columns, a, err) &&
             base_tensor_read(&plain, row * columns, columns, b, err) &&
             (!memcmp(a, b, (size_t)columns * sizeof *a) ||
              vocabulary_trains_token(of, &of->tuning.adapter, which, row) ||
              fail(err, ERR_INPUT,
                   "the adapter brings a frozen %s whose row %" PRId64 " is not its base's, and checkpoints would lose "
                   "that; `gradpipe export --merge` it, and tune the result",
                   of->tables[which].name, row));
    free(a);
    base_tensor_close(&saved);
    base_tensor_close(&plain);
    return ok;
}

bool first_values_check_tables(const model *of, const model_source *source, error *err) {
    if (!of->tuning.adapter.has_tables)
        return true;
    origins files;
    bool ok = origins_open(of, source, source->base_seed, &files, err);
    for (token_table which = 0; ok && which < TABLES; which++)
        if (of->tables[which].name && vocabulary_saved_table(of, files.adapter, which))
            ok = check_table(of, which, &files, err);
    origins_close(&files);
    return ok;
}

/* ---- DoRA ---- */

static void write_magnitude(model *self, const linear_layer *layer, const low_rank *part) {
    parameter_store *store = &self->parameters;
    const tensor_view *view = model_view_of(self, part->magnitude);
    const element_range filled = view_to_fill(store, view);
    float *values = NEW_ARRAY(float, filled.count + 1);
    if (filled.count) {
        device_read(store->device, values, layer->dora->squares + part->first_output + filled.first,
                    filled.count * (int64_t)sizeof *values);
        for (int64_t i = 0; i < filled.count; i++)
            values[i] = sqrtf(values[i]);
        view_write(store, view, SLOT_WEIGHTS, filled.first, filled.count, values);
    }
    free(values);
}

/* One of LoRA's factors starts at zero, so the norms are the frozen weight's. */
void first_values_measure_magnitudes(model *self, tape *t) {
    shard_prefetch_begin_pass(t->shard_prefetch, false, false);
    for (size_t index = 0; index < self->blocks.count; index++) {
        shard_prefetch_visit(t->shard_prefetch, index, false);
        EACH (each, &self->dora_layers)
            if ((*each)->block == index)
                lora_prepare(t, (*each)->layer);
    }
    shard_prefetch_end_pass(t->shard_prefetch);
    EACH (each, &self->dora_layers)
        for (int i = 0; i < (*each)->layer->low_rank_count; i++)
            write_magnitude(self, (*each)->layer, &(*each)->layer->low_ranks[i]);
}
