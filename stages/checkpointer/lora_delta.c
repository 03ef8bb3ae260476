#include "lora_delta.h"

#include "base/system/cores.h"

static const linear_module *module_of(const model *of, const tensor_view *view) {
    EACH (module, &of->modules)
        if (module->layer->weight == view->owner && module->first_output == view->first_row)
            return module;
    return NULL;
}

static bool read_factor(const model *of, const tensor_store *files, const linear_module *module, char side, float **out,
                        error *err) {
    const stored_tensor *stored =
        model_find_tensor(of->architecture, files, adapter_low_rank_name(module->name, side).text);
    if (!stored)
        return true;
    float *values = *out = NEW_ARRAY(float, stored->elements);
    if (!tensor_store_read(files, stored, 0, stored->elements, values, err))
        return false;
    if (!module->layer->transposed)
        return true;
    const int64_t rows = json_integer_value(json_array_get(stored->shape, 0)), columns = stored->elements / rows;
    *out = NEW_ARRAY(float, stored->elements);
    for (int64_t i = 0; i < stored->elements; i++)
        (*out)[i % columns * rows + i / columns] = values[i];
    free(values);
    return true;
}

static const grouped_linear *experts_of(const model *of, const tensor_view *view) {
    EACH (experts, &of->experts) {
        if (experts->mlps->gate_up.weight == view->owner)
            return &experts->mlps->gate_up;
        if (experts->mlps->down.weight == view->owner)
            return &experts->mlps->down;
    }
    return NULL;
}

static bool read_whole(const model *of, const tensor_store *files, const parameter *factor, float **out, error *err) {
    const tensor_view *view = of->parameters.views.items;
    while (view->owner != factor)
        view++;
    const stored_tensor *stored = model_find_tensor(of->architecture, files, view->name);
    if (!stored || stored->elements != parameter_elements(factor))
        return fail(err, ERR_INPUT, "the adapter lacks %s in the shape that its config gives", view->name);
    *out = NEW_ARRAY(float, stored->elements);
    return tensor_store_read(files, stored, 0, stored->elements, *out, err);
}

/* peft's A is [experts, rank, in], and its B is [out, rank, experts]. */
static bool read_for_experts(const model *of, const tensor_store *files, const grouped_linear *layer, int64_t experts,
                             lora_delta *out, error *err) {
    const int64_t rank = layer->lora_a->rows / experts, inputs = layer->lora_a->columns, outputs = layer->lora_b->rows;
    *out = (lora_delta){.rank = rank,
                        .columns = layer->weight->columns,
                        .slab_rows = layer->weight->rows / experts,
                        .scale = layer->lora_scale};
    float *a = NULL, *b = NULL;
    const bool ok = read_whole(of, files, layer->lora_a, &a, err) && read_whole(of, files, layer->lora_b, &b, err);
    out->left = NEW_ARRAY(float, rank * layer->weight->rows);
    out->right = NEW_ARRAY(float, layer->lora_a->rows * out->columns);
    for (int64_t at = 0; ok && at < experts * rank; at++) {
        const int64_t e = at / rank, r = at % rank;
        float *column = out->left + e * out->slab_rows * rank + r, *row = out->right + at * out->columns;
        for (int64_t i = 0; i < inputs; i++)
            *(layer->transposed ? column + i * rank : row + i) = a[at * inputs + i];
        for (int64_t o = 0; o < outputs; o++)
            *(layer->transposed ? row + o : column + o * rank) = b[(o * rank + r) * experts + e];
    }
    free(a);
    free(b);
    return ok;
}

/* B A, or A^T B^T for a transposed weight. */
bool lora_delta_read(const model *of, const tensor_store *files, const tensor_view *view, lora_delta *out, error *err) {
    const adapter_settings *adapter = &of->tuning.adapter;
    const grouped_linear *experts = experts_of(of, view);
    if (experts && experts->lora_a)
        return read_for_experts(of, files, experts, view->slabs, out, err);
    const linear_module *module = module_of(of, view);
    *out = (lora_delta){.rank = adapter->rank,
                        .columns = MAX(view->owner->columns, 1),
                        .slab_rows = view->rows,
                        .scale = (float)adapter_scale(adapter)};
    return !module || (read_factor(of, files, module, 'A', module->layer->transposed ? &out->left : &out->right, err) &&
                       read_factor(of, files, module, 'B', module->layer->transposed ? &out->right : &out->left, err));
}

/* The product is summed apart from the weight, against which its terms would be rounded one by one. */
void lora_delta_add(const lora_delta *delta, int64_t first_row, int64_t rows, float *weights) {
    if (!delta->left || !delta->right)
        return;
    const int64_t columns = delta->columns;
#pragma omp parallel for num_threads(cores_for_each(1)) if (rows * columns * delta->rank > 1 << 20)
    for (int64_t row = 0; row < rows; row++) {
        float *sums = NEW_ARRAY(float, columns);
        const float *right = delta->right + (first_row + row) / delta->slab_rows * delta->rank * columns;
        for (int64_t r = 0; r < delta->rank; r++) {
            const float factor = delta->left[(first_row + row) * delta->rank + r];
#pragma omp simd
            for (int64_t column = 0; column < columns; column++)
                sums[column] += factor * right[r * columns + column];
        }
        for (int64_t column = 0; column < columns; column++)
            weights[row * columns + column] += delta->scale * sums[column];
        free(sums);
    }
}

void lora_delta_free(lora_delta *delta) {
    free(delta->left);
    free(delta->right);
}
