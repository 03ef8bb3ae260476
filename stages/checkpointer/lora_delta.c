#include "lora_delta.h"

#include <math.h>

#include "base/system/cores.h"

static const linear_module *module_of(const model *of, const tensor_view *view) {
    for (token_table which = 0; which < TABLES; which++)
        if (of->tables[which].name && of->tables[which].layer->weight == view->owner)
            return &of->tables[which];
    EACH (module, &of->modules)
        if (module->layer->weight == view->owner && module->first_output == view->first_row)
            return module;
    return NULL;
}

/* The view of `owner` that starts at `first_row`. */
static bool read_view(const model *of, const tensor_store *files, const parameter *owner, int64_t first_row,
                      bool transposes, float **out, error *err) {
    const tensor_view *view = model_view_of(of, owner);
    while (view->owner != owner || view->first_row != first_row)
        view++;
    const stored_tensor *stored = model_find_tensor(of->architecture, files, view->name);
    if (!stored || stored->elements != view_elements(view))
        return fail(err, ERR_INPUT, "the adapter lacks %s in the shape that its config gives", view->name);
    float *values = *out = NEW_ARRAY(float, stored->elements);
    if (!tensor_store_read(files, stored, 0, stored->elements, values, err))
        return false;
    if (!transposes)
        return true;
    *out = NEW_ARRAY(float, stored->elements);
    for (int64_t i = 0; i < stored->elements; i++)
        (*out)[i % owner->columns * view->rows + i / owner->columns] = values[i];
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

/* peft's A is [experts, rank, in], and its B is [out, rank, experts]. */
static bool read_for_experts(const model *of, const tensor_store *files, const grouped_linear *layer, int64_t experts,
                             lora_delta *out, error *err) {
    const int64_t rank = layer->lora_a->rows / experts, inputs = layer->lora_a->columns, outputs = layer->lora_b->rows;
    *out = (lora_delta){.rank = rank,
                        .columns = layer->weight->columns,
                        .slab_rows = layer->weight->rows / experts,
                        .scale = layer->lora_scale};
    float *a = NULL, *b = NULL;
    const bool ok = read_view(of, files, layer->lora_a, 0, false, &a, err) &&
                    read_view(of, files, layer->lora_b, 0, false, &b, err);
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
static bool read_for_module(const model *of, const tensor_store *files, const linear_layer *layer, const low_rank *part,
                            lora_delta *out, error *err) {
    const bool transposed = layer->transposed;
    out->rank = part->up->columns, out->scale = part->scale, out->transposed = transposed;
    return read_view(of, files, layer->downs, part->first_rank, transposed, transposed ? &out->left : &out->right,
                     err) &&
           read_view(of, files, part->up, 0, transposed, transposed ? &out->right : &out->left, err) &&
           (!part->magnitude || read_view(of, files, part->magnitude, 0, false, &out->magnitudes, err));
}

bool lora_delta_read(const model *of, const tensor_store *files, const tensor_view *view, lora_delta *out, error *err) {
    const grouped_linear *experts = experts_of(of, view);
    if (experts && experts->lora_a)
        return read_for_experts(of, files, experts, view->slabs, out, err);
    *out = (lora_delta){.columns = MAX(view->owner->columns, 1), .slab_rows = view->rows};
    EACH (copy, &of->copies) {
        const tensor_view *views = of->parameters.views.items;
        if (!copy->ids || views + copy->original != view)
            continue;
        out->ids = copy->ids;
        return read_view(of, files, views[copy->view].owner, 0, false, &out->token_rows, err);
    }
    const linear_module *module = module_of(of, view);
    for (int i = 0; module && i < module->layer->low_rank_count; i++)
        if (module->layer->low_ranks[i].first_output == module->first_output)
            return read_for_module(of, files, module->layer, &module->layer->low_ranks[i], out, err);
    return true;
}

/* The product is summed apart from the weight, against which its terms would be rounded one by one. */
static void add_product(const lora_delta *delta, int64_t first_row, int64_t rows, float *weights) {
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

static float dora_scale(float magnitude, double square) {
    return square > 0 ? (float)(magnitude / sqrt(square)) : 0;
}

bool lora_delta_needs_survey(const lora_delta *delta) {
    return delta->magnitudes && delta->transposed;
}

void lora_delta_survey(lora_delta *delta, int64_t first_row, int64_t rows, float *weights) {
    if (!delta->column_squares)
        delta->column_squares = NEW_ARRAY(double, delta->columns);
    add_product(delta, first_row, rows, weights);
    for (int64_t row = 0; row < rows; row++, weights += delta->columns)
        for (int64_t column = 0; column < delta->columns; column++)
            delta->column_squares[column] += (double)weights[column] * weights[column];
}

static void scale_row(const lora_delta *delta, int64_t row, float *values) {
    double square = 0;
    for (int64_t column = 0; column < delta->columns && !delta->transposed; column++)
        square += (double)values[column] * values[column];
    const float own = delta->transposed ? 0 : dora_scale(delta->magnitudes[row], square);
    for (int64_t column = 0; column < delta->columns; column++)
        values[column] *=
            delta->transposed ? dora_scale(delta->magnitudes[column], delta->column_squares[column]) : own;
}

void lora_delta_apply(const lora_delta *delta, int64_t first_row, int64_t rows, float *weights) {
    if (delta->left && delta->right)
        add_product(delta, first_row, rows, weights);
    for (int64_t row = 0; delta->magnitudes && row < rows; row++)
        scale_row(delta, first_row + row, weights + row * delta->columns);
    for (size_t slot = 0; delta->token_rows && slot < json_array_size(delta->ids); slot++) {
        const int64_t row = json_integer_value(json_array_get(delta->ids, slot)) - first_row;
        if (row >= 0 && row < rows)
            memcpy(weights + row * delta->columns, delta->token_rows + (int64_t)slot * delta->columns,
                   (size_t)delta->columns * sizeof *weights);
    }
}

void lora_delta_free(lora_delta *delta) {
    free(delta->left);
    free(delta->right);
    free(delta->magnitudes);
    free(delta->column_squares);
    free(delta->token_rows);
}
