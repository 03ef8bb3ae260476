#include "merged.h"

#include "base/system/cores.h"
#include "models/adapters/vocabulary.h"
#include "models/wrapped.h"

/* Before a hub's base is fetched. */
static bool check_kind(const char *folder, error *err) {
    adapter_settings adapter;
    if (!adapter_read(folder, &adapter, err))
        return false;
    const adapter_kind kind = adapter.kind;
    adapter_free(&adapter);
    return kind == ADAPTER_LORA ||
           fail(err, ERR_INPUT, "%s is a %s adapter, whose rows no weight can take in; only lora can be merged", folder,
                adapter_kind_name(kind));
}

static bool check_base(const model_source *source, error *err) {
    return source->base.has_weights || fail(err, ERR_INPUT, "the base of %s is %s, which has no weights to merge into",
                                            source->adapter_folder.text, source->base_name.text);
}

static bool check_zero(const tensor_store *files, const stored_tensor *stored, bool *is_zero, error *err) {
    float piece[4096];
    for (int64_t first = 0; *is_zero && first < stored->elements; first += COUNT(piece)) {
        const int64_t count = MIN((int64_t)COUNT(piece), stored->elements - first);
        if (!tensor_store_read(files, stored, first, count, piece, err))
            return false;
        for (int64_t i = 0; i < count; i++)
            *is_zero &= piece[i] == 0;
    }
    return true;
}

/* Training on text leaves a tower's B at zero, and then its LoRA changes nothing. */
static bool check_towers(const merged_model *self, error *err) {
    for (size_t i = 0; i < tensor_store_count(self->adapter) && self->adapted.tuning.adapter.has_towers; i++) {
        const stored_tensor *stored = tensor_store_at(self->adapter, i);
        if (!wrapper_adapts_tower(stored->name) || text_ends(stored->name, ".lora_A.weight"))
            continue;
        bool is_idle = text_ends(stored->name, ".lora_B.weight");
        if (!check_zero(self->adapter, stored, &is_idle, err))
            return false;
        if (!is_idle)
            return fail(err, ERR_INPUT,
                        "the adapter changes a tower with %s, and only the language model is merged here; merge it "
                        "with peft's merge_and_unload",
                        stored->name);
    }
    return true;
}

/* Its views have the shapes that files of floats have, even where the base is quantised. */
static bool open_outline(inference *self, const char *folder, quantize_choice quantize, error *err) {
    if (!inference_outline(self, folder, err))
        return false;
    if (!frozen_base_choose(&self->source, &self->architecture, quantize, err))
        return wrap(err, "--base-quantize");
    vocabulary_untie_for_merging(&self->architecture, &self->tuning.adapter);
    const model_spec spec = inference_spec(self);
    const frozen_home frozen = frozen_base_home(&self->source, &self->architecture);
    model_free(self->model);
    self->model = model_outline(&spec);
    quantization_mark(self->model, &frozen);
    return true;
}

bool merged_open(merged_model *out, const char *folder, quantize_choice quantize, error *err) {
    *out = (merged_model){0};
    const model_source *source = &out->adapted.source;
    if (!adapter_folder_has(folder))
        return open_outline(&out->adapted, folder, quantize, err) &&
               tensor_store_open(source->base.folder.text, &out->base, err);
    return check_kind(folder, err) && open_outline(&out->adapted, folder, quantize, err) && check_base(source, err) &&
           tensor_store_open(source->base.folder.text, &out->base, err) &&
           tensor_store_open_adapter(source->adapter_folder.text, &out->adapter, err) && check_towers(out, err);
}

file_path merged_describe_base(const merged_model *self) {
    const model_source *source = &self->adapted.source;
    const file_path held = frozen_base_describe(source);
    if (!self->adapter)
        return *held.text ? path_format("the weights are those of the model %s, widened to floats", held.text) : held;
    const bool as_tuned = source->to_nf4 == source->adapter.base_is_nf4;
    return path_format("the base is %s%s%s%s", source->base_name.text, *held.text || !as_tuned ? ", " : "",
                       *held.text ? held.text
                       : as_tuned ? ""
                                  : "not quantized",
                       !as_tuned ? ", which is not what the adapter was tuned on"
                       : source->to_nf4
                           ? ", as the adapter was tuned; --base-quantize none takes the weights of its files"
                           : "");
}

void merged_close(merged_model *self) {
    tensor_store_free(self->base);
    tensor_store_free(self->adapter);
    inference_close(&self->adapted);
}

const tensor_view *merged_find(const merged_model *self, const char *name) {
    const model_architecture *architecture = &self->adapted.architecture;
    const file_path own = architecture->wrapper ? wrapped_name(architecture, name) : path_format("%s", name);
    EACH (view, &self->adapted.model->parameters.views)
        if (text_equal(view->base_name, own.text))
            return view;
    return NULL;
}

static bool read_quantized(const tensor_view *view, merged_tensor *out, error *err) {
    const weight_source source = {view, out->files, .tensor = out->stored};
    bool ok = true;
    out->transposed = view->inputs_first;
    for (int64_t slab = 0; ok && quantized_weights_apply(&source) && slab < MAX(view->slabs, 1); slab++) {
        PUSH(&out->quantized, (quantized_matrix){0});
        ok = quantized_matrix_read(&source, slab, cores_for_each(1), &out->quantized.items[slab], err);
    }
    return ok;
}

/* The adapter's tensor that takes the view's place; or NULL. */
static const stored_tensor *find_trained(const merged_model *of, const tensor_view *view) {
    const model *adapted = of->adapted.model;
    const tensor_view *views = adapted->parameters.views.items;
    EACH (copy, &adapted->copies)
        if (!copy->ids && views + copy->original == view)
            view = views + copy->view;
    return of->adapter && view_trains(view) ? model_find_tensor(adapted->architecture, of->adapter, view->name) : NULL;
}

static bool read_base_rows(const merged_tensor *self, int64_t first_row, int64_t rows, float *out, error *err) {
    if (self->table.architecture)
        return base_tensor_read(&self->table, first_row * self->columns, rows * self->columns, out, err);
    if (!self->quantized.count)
        return tensor_store_read(self->files, self->stored, first_row * self->columns, rows * self->columns, out, err);
    const int64_t slab_rows = self->rows / (int64_t)self->quantized.count;
    for (int64_t row = first_row; row < first_row + rows; row++, out += self->columns)
        quantized_matrix_widen(&self->quantized.items[row / slab_rows], self->transposed,
                               row % slab_rows * self->columns, self->columns, out);
    return true;
}

static bool survey(merged_tensor *self, error *err) {
    const int64_t most_rows = divide_up(1 << 16, self->columns);
    float *piece = NEW_ARRAY(float, most_rows * self->columns);
    bool ok = true;
    for (int64_t row = 0; ok && row < self->rows; row += most_rows) {
        ok = read_base_rows(self, row, MIN(most_rows, self->rows - row), piece, err);
        lora_delta_survey(&self->delta, row, MIN(most_rows, self->rows - row), piece);
    }
    free(piece);
    return ok;
}

bool merged_tensor_open(const merged_model *of, const tensor_view *view, merged_tensor *out, error *err) {
    const stored_tensor *saved = find_trained(of, view);
    *out = (merged_tensor){.rows = view->rows,
                           .columns = MAX(view->owner->columns, 1),
                           .files = saved ? of->adapter : of->base,
                           .stored =
                               saved ? saved : model_find_tensor(&of->adapted.architecture, of->base, view->base_name)};
    if (!out->stored)
        return fail(err, ERR_INPUT, "neither the adapter nor its base holds %s", view->base_name);
    const model *adapted = of->adapted.model;
    if (!saved && !read_quantized(view, out, err))
        return false;
    if (!saved && first_values_amend(adapted, view) &&
        !base_tensor_open(adapted, view, of->base, of->adapter, 0, &out->table, err))
        return false;
    return !of->adapter || (lora_delta_read(adapted, of->adapter, view, &out->delta, err) &&
                            (!lora_delta_needs_survey(&out->delta) || survey(out, err)));
}

void merged_tensor_close(merged_tensor *self) {
    base_tensor_close(&self->table);
    lora_delta_free(&self->delta);
    EACH (matrix, &self->quantized)
        free(matrix->blocks);
    free(self->quantized.items);
}

bool merged_tensor_read(const merged_tensor *self, int64_t first_row, int64_t rows, float *out, error *err) {
    if (!read_base_rows(self, first_row, rows, out, err))
        return false;
    lora_delta_apply(&self->delta, first_row, rows, out);
    return true;
}
