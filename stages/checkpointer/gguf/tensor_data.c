/* Streaming one tensor from a merged model into a GGUF file. */
#include "tensors.h"

enum { PIECE_FLOATS = 1 << 20 };

/* Which index of the source comes to lie at `index`. */
static int64_t swapped(axis_swap swap, int64_t index) {
    if (!swap.unit || index < swap.start)
        return index;
    const int64_t within = (index - swap.start) % (swap.outer * swap.inner * swap.unit), place = within / swap.unit;
    return index - within + (place % swap.outer * swap.inner + place / swap.outer) * swap.unit + within % swap.unit;
}

typedef struct {
    const gguf_tensor *planned;
    merged_tensor source;
    int64_t slab_rows; /* of the source */
    float *slab;       /* the whole of the current one, if it is transposed */
    float *rows, *spare_row;
    void *encoded;
} tensor_stream;

static int64_t source_row(const gguf_tensor *planned, int64_t row) {
    return swapped(planned->row_swap, planned->first_row + row);
}

static bool read_rows(tensor_stream *self, int64_t slab, int64_t first, int64_t count, error *err) {
    const gguf_tensor *planned = self->planned;
    for (int64_t row = first, run = 1; row < first + count; row += run, run = 1) {
        const int64_t wanted = source_row(planned, row);
        float *to = self->rows + (row - first) * planned->columns;
        if (planned->constant) {
            *to = planned->constant[row];
        } else if (self->slab) {
            for (int64_t column = 0; column < planned->columns; column++)
                to[column] = self->slab[column * self->source.columns + wanted];
        } else {
            while (row + run < first + count && source_row(planned, row + run) == wanted + run)
                run++;
            if (!merged_tensor_read(&self->source, slab * self->slab_rows + wanted, run, to, err))
                return false;
        }
    }
    return true;
}

static void change_values(tensor_stream *self, int64_t rows) {
    const gguf_tensor *planned = self->planned;
    const int64_t columns = planned->columns;
    for (float *row = self->rows; planned->column_swap.unit && row < self->rows + rows * columns; row += columns) {
        memcpy(self->spare_row, row, (size_t)columns * sizeof *row);
        for (int64_t column = 0; column < columns; column++)
            row[column] = self->spare_row[swapped(planned->column_swap, column)];
    }
    for (int64_t i = 0; (planned->values != VALUES_SAME || planned->factor != 1) && i < rows * columns; i++) {
        const float value = self->rows[i];
        self->rows[i] = planned->factor * (planned->values == VALUES_PLUS_ONE    ? 1 + value
                                           : planned->values == VALUES_MINUS_EXP ? -expf(value)
                                                                                 : value);
    }
}

static bool check_values(const tensor_stream *self, int64_t count, error *err) {
    const gguf_tensor *planned = self->planned;
    const float largest = gguf_largest(planned->type);
    for (int64_t i = 0; i < count; i++)
        if (!(fabsf(self->rows[i]) <= largest))
            return fail(err, ERR_INPUT, "%s holds the value %g%s",
                        planned->view ? planned->view->base_name : planned->name, self->rows[i],
                        isfinite(self->rows[i]) ? ", which is too large for this type; use --quant bf16"
                                                : ", so the model cannot run");
    return true;
}

static bool write_slab(tensor_stream *self, int64_t slab, int64_t most_rows, new_file *to, error *err) {
    const gguf_tensor *planned = self->planned;
    if (self->slab && !merged_tensor_read(&self->source, slab * self->slab_rows, self->slab_rows, self->slab, err))
        return false;
    for (int64_t first = 0; first < planned->rows; first += most_rows) {
        const int64_t rows = MIN(most_rows, planned->rows - first), count = rows * planned->columns;
        if (!read_rows(self, slab, first, rows, err))
            return false;
        change_values(self, rows);
        if (!check_values(self, count, err))
            return false;
        gguf_encode(planned->type, self->rows, self->encoded, count);
        if (!new_file_append(to, self->encoded, (size_t)gguf_bytes(planned->type, count), err))
            return false;
    }
    return true;
}

bool gguf_tensor_write(const gguf_tensor *self, const merged_model *from, new_file *to, error *err) {
    static const char padding[GGUF_ALIGNMENT];
    const int64_t most_rows = MIN(divide_up(PIECE_FLOATS, self->columns), self->rows);
    const int64_t bytes = gguf_bytes(self->type, self->slabs * self->rows * self->columns);
    tensor_stream stream = {self, .rows = NEW_ARRAY(float, most_rows * self->columns),
                            .spare_row = NEW_ARRAY(float, self->columns),
                            .encoded = NEW_ARRAY(char, gguf_bytes(self->type, most_rows * self->columns))};
    bool ok = !self->view || merged_tensor_open(from, self->view, &stream.source, err);
    stream.slab_rows = stream.source.rows / self->slabs;
    if (self->transposes)
        stream.slab = NEW_ARRAY(float, stream.slab_rows *stream.source.columns);
    for (int64_t slab = 0; ok && slab < self->slabs; slab++)
        ok = write_slab(&stream, slab, most_rows, to, err);
    merged_tensor_close(&stream.source);
    free(stream.slab);
    free(stream.rows);
    free(stream.spare_row);
    free(stream.encoded);
    return ok && new_file_append(to, padding, (size_t)(round_up(bytes, GGUF_ALIGNMENT) - bytes), err);
}
