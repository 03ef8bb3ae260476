#include "nn/store/quantized_weights.h"

#include "formats/quantized/files.h"
#include "formats/quantized/nf4.h"

enum { PIECE = 16 * NF4_BLOCK, WRITTEN_AT_ONCE = 16 * PIECE };

static bool is_filed_quantized(const weight_source *source) {
    return source->tensor && tensor_is_quantized(source->files, source->tensor);
}

bool quantized_weights_apply(const weight_source *source) {
    return source->view->quantized || is_filed_quantized(source);
}

static bool is_stored_transposed(const tensor_view *view) {
    return view->inputs_first && !view->turned;
}

/* Elements [first, first + count) of a matrix that its source has as [inputs, outputs], out of `filed`. */
static void gather_turned(const quantized_matrix *of, const float *filed, int64_t first, int64_t count, float *out) {
    for (int64_t i = 0; i < count; i++)
        out[i] = filed[(first + i) % of->inputs * of->outputs + (first + i) / of->inputs];
}

static bool quantize(const weight_source *source, int64_t start, int threads, quantized_matrix *out, error *err) {
    const int64_t size = out->outputs * out->inputs, groups = divide_up(size, NF4_GROUP);
    float *magnitudes = NEW_ARRAY(float, groups), *filed = source->view->inputs_first ? NEW_ARRAY(float, size) : NULL;
    nf4_block *blocks = out->blocks;
    const bool is_ready = !filed || weight_source_read(source, start, size, filed, err);
    bool ok = is_ready;
#pragma omp parallel for num_threads(threads) if (size > PIECE)
    for (int64_t first = 0; first < (is_ready ? size : 0); first += PIECE) {
        const int64_t count = MIN(PIECE, size - first);
        float piece[PIECE];
        error own;
        if (filed)
            gather_turned(out, filed, first, count, piece);
        if (filed || weight_source_read(source, start + first, count, piece, &own)) {
            nf4_encode(piece, count, blocks + first / NF4_BLOCK, magnitudes + first / NF4_GROUP);
            continue;
        }
#pragma omp critical
        *err = own, ok = false;
    }
    nf4_encode_scales(magnitudes, groups, blocks);
    free(magnitudes);
    free(filed);
    return ok;
}

bool quantized_matrix_read(const weight_source *source, int64_t slab, int threads, quantized_matrix *out, error *err) {
    const tensor_view *view = source->view;
    const int64_t rows = view->whole_rows / MAX(view->slabs, 1), columns = view->owner->whole_columns,
                  size = rows * columns;
    dtype type = is_filed_quantized(source) ? tensor_block_type(source->files, source->tensor) : DTYPE_NF4;
    if (is_filed_quantized(source) && view->slabs && !dtype_is_whole_blocks(type, size))
        type = DTYPE_F32;
    *out = (quantized_matrix){type, is_stored_transposed(view) ? columns : rows,
                              is_stored_transposed(view) ? rows : columns,
                              allocate(1, (size_t)dtype_bytes(type, round_up(size, dtype_block_elements(type))))};
    if (!is_filed_quantized(source))
        return quantize(source, slab * size, threads, out, err);
    return type == DTYPE_F32 ? weight_source_read(source, slab * size, size, out->blocks, err)
                             : tensor_read_blocks(source->files, source->tensor, slab * size, size, out->blocks, err);
}

static float weight_at(const quantized_matrix *self, int64_t index) {
    return self->type == DTYPE_F32 ? ((const float *)self->blocks)[index]
                                   : four_bit_weight(self->type, self->blocks, index);
}

void quantized_matrix_widen(const quantized_matrix *self, bool transposed, int64_t first, int64_t count, float *out) {
    for (int64_t i = 0, at = first; i < count; i++, at++)
        out[i] = weight_at(self, transposed ? at % self->outputs * self->inputs + at / self->outputs : at);
}

/* Gives elements [first, first + count) of the matrix as `type`. */
static void convert(const quantized_matrix *from, const tensor_view *view, dtype type, int64_t first, int64_t count,
                    void *out) {
    if (type == DTYPE_F32)
        quantized_matrix_widen(from, is_stored_transposed(view), first, count, out);
    else if (type == from->type)
        memcpy(out, dtype_at(type, from->blocks, first), (size_t)dtype_bytes(type, count));
    else
        CHECK(from->type == DTYPE_NF4 && type == DTYPE_NF4_PLAIN), nf4_to_plain(from->blocks, first, count, out);
}

/* `own` is a range of the rank's piece, within the matrix that starts at element `start` of the whole tensor. */
static void write_range(parameter_store *store, const tensor_view *view, const quantized_matrix *matrix, int64_t start,
                        element_range own) {
    const dtype type = dtype_is_four_bit(view->owner->type) ? view->owner->type : DTYPE_F32;
    void *host = allocate(1, (size_t)dtype_bytes(type, MIN(own.count, WRITTEN_AT_ONCE)));
    for (int64_t first = own.first; first < own.first + own.count; first += WRITTEN_AT_ONCE) {
        const int64_t count = MIN(WRITTEN_AT_ONCE, own.first + own.count - first);
        EACH_RUN (at, run, &view->piece, first, first + count)
            convert(matrix, view, type, piece_index(&view->piece, at) - start, run, dtype_at(type, host, at - first));
        if (type == DTYPE_F32)
            view_write(store, view, SLOT_WEIGHTS, first, count, host);
        else
            view_write_values(store, view, first, count, host);
    }
    free(host);
}

bool quantized_weights_fill(parameter_store *store, const weight_source *source, error *err) {
    const tensor_view *view = source->view;
    const element_range filled = view_to_fill(store, view);
    const int64_t slabs = MAX(view->slabs, 1), size = view_whole_elements(view) / slabs;
    bool ok = true;
    for (int64_t slab = 0; ok && slab < slabs; slab++) {
        const int64_t first = MAX(piece_before(&view->piece, slab * size), filled.first),
                      end = MIN(piece_before(&view->piece, (slab + 1) * size), filled.first + filled.count);
        if (first >= end)
            continue;
        quantized_matrix matrix;
        ok = quantized_matrix_read(source, slab, store->device->settings.threads, &matrix, err);
        if (ok)
            write_range(store, view, &matrix, slab * size, (element_range){first, end - first});
        free(matrix.blocks);
    }
    return ok;
}
