#include "nn/store/host_table.h"

#include <string.h>

#include "nn/store/weights.h"

enum { PIECE_FLOATS = 1 << 18 };

struct table_source {
    weight_source rows;
    tensor_store *files; /* owned; NULL for random weights */
    uint64_t stamp;
};

static void set_source(table_source source) {
    parameter_group *group = source.rows.view->owner->group;
    host_table_free(group);
    group->source = NEW(table_source);
    *group->source = source;
}

void host_table_read_from(const tensor_view *view, tensor_store *files, const stored_tensor *tensor) {
    set_source((table_source){{view, files, .tensor = tensor}, files, tensor_store_stamp(files).identity});
}

void host_table_draw_from(const tensor_view *view, int64_t seed, float deviation) {
    set_source((table_source){.rows = {view, .key = weights_random_key(view, seed), .deviation = deviation}});
}

void host_table_free(parameter_group *group) {
    if (group->source)
        tensor_store_free(group->source->files);
    free(group->source);
    group->source = NULL;
}

/* Row `id` of the whole table, which is row `place` of this rank's piece. */
static void read_row(const parameter *table, int64_t id, int64_t place, float *row) {
    const table_source *source = table->group->source;
    const int64_t width = table->columns;
    error err;
    if (table->group->table_home == TABLE_ON_HOST) {
        dtype_widen_range(table->type, parameter_values(table), place * width, width, row);
        return;
    }
    if (source->rows.tensor && id * width >= source->rows.tensor->elements) /* an added token, whose row trains */
        memset(row, 0, (size_t)width * sizeof *row);
    else if (!weight_source_read(&source->rows, id * width, width, row, &err))
        die("%s", err.text);
    dtype_round(table->type, row, width);
}

void host_table_look_up(device *on, const parameter *table, held_range held, const int32_t *ids, int64_t count,
                        activation *out) {
    if (on->counting)
        return;
    const int64_t width = table->columns, most = MAX(PIECE_FLOATS / width, 1);
    float *piece = NEW_ARRAY(float, MIN(most, count) * width);
    for (int64_t first = 0; first < count; first += most) {
        const int64_t rows = MIN(most, count - first);
        for (int64_t row = 0; row < rows; row++) {
            const int64_t place = held_place(held, ids[first + row]);
            if (place >= 0)
                read_row(table, ids[first + row], place, piece + row * width);
            else
                memset(piece + row * width, 0, (size_t)width * sizeof *piece);
        }
        dtype_narrow(on->activation_type, piece, piece, rows * width);
        device_write(on, activation_at(on, out, first * width), piece, activation_bytes(on, rows * width));
        pulse();
    }
    free(piece);
    const table_source *source = table->group->source;
    if (source && source->files && tensor_store_stamp(source->files).identity != source->stamp)
        die("%s has changed, and the run reads its embedding from there",
            tensor_store_file(source->files, source->rows.tensor));
}
