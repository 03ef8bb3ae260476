#include "formats/published/towers.h"

#include "formats/published/wrapper.h"

/* No export is quantised, so a tower's quantised tensors are written as floats. */
static int64_t written_bytes(const stored_tensor *tensor) {
    return tensor->quantized ? dtype_bytes(DTYPE_F32, tensor->elements) : tensor_stored_bytes(tensor);
}

static int64_t element_bytes(const stored_tensor *tensor) {
    return written_bytes(tensor) / MAX(tensor->elements, 1);
}

static int compare_towers(const void *a, const void *b) {
    const stored_tensor *x = *(const stored_tensor *const *)a, *y = *(const stored_tensor *const *)b;
    if (element_bytes(x) != element_bytes(y))
        return element_bytes(x) > element_bytes(y) ? -1 : 1;
    return strcmp(x->name, y->name);
}

tower_list towers_find(const tensor_store *store, bool of_adapter, dtype type) {
    tower_list towers = {.store = store};
    for (size_t i = 0; i < tensor_store_count(store); i++) {
        const stored_tensor *tensor = tensor_store_at(store, i);
        if (!tensor->is_weight || tensor->is_companion ||
            !(of_adapter ? wrapper_adapts_tower : wrapper_is_tower)(tensor->name))
            continue;
        PUSH(&towers.tensors, tensor);
        towers.leading += element_bytes(tensor) > dtype_bytes(type, 1);
        towers.bytes += written_bytes(tensor);
    }
    if (towers.tensors.count)
        qsort(towers.tensors.items, towers.tensors.count, sizeof(const stored_tensor *), compare_towers);
    return towers;
}

void towers_free(tower_list *towers) {
    free(towers->tensors.items);
    *towers = (tower_list){0};
}

void towers_enter(const tower_list *towers, json_t *list) {
    for (size_t i = 0; i < towers->tensors.count; i++) {
        const stored_tensor *tensor = towers->tensors.items[i];
        json_array_insert_new(list, i < towers->leading ? i : json_array_size(list),
                              json_build("{ss sO ss sI}", "name", tensor->name, "shape", tensor->shape, "stored_as",
                                         tensor->quantized ? "F32" : tensor->pieces.items[0].type_name, "bytes",
                                         written_bytes(tensor)));
    }
}

static bool read_bytes(const tensor_store *store, const stored_tensor *tensor, int64_t first, int64_t count, void *out,
                       error *err) {
    return tensor->quantized ? tensor_store_read(store, tensor, dtype_elements(DTYPE_F32, first),
                                                 dtype_elements(DTYPE_F32, count), out, err)
                             : tensor_store_read_bytes(store, tensor, first, count, out, err);
}

static bool write_range(const tower_list *towers, size_t first, size_t end, safetensors_writer *writer, error *err) {
    const int64_t most = 1 << 20;
    char *piece = first < end ? NEW_ARRAY(char, most) : NULL;
    bool ok = true;
    for (size_t i = first; ok && i < end; i++) {
        const stored_tensor *tensor = towers->tensors.items[i];
        for (int64_t at = 0, bytes = written_bytes(tensor); ok && at < bytes; at += most)
            ok = read_bytes(towers->store, tensor, at, MIN(most, bytes - at), piece, err) &&
                 safetensors_append(writer, piece, MIN(most, bytes - at), err);
    }
    free(piece);
    return ok;
}

bool towers_write_leading(const tower_list *towers, safetensors_writer *writer, error *err) {
    return write_range(towers, 0, towers->leading, writer, err);
}

bool towers_write_trailing(const tower_list *towers, safetensors_writer *writer, error *err) {
    return write_range(towers, towers->leading, towers->tensors.count, writer, err);
}
