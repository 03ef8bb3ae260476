/* A safetensors file, and the two kinds of index over such files. Every tensor that is listed is then read. */
#include "formats/run/checkpoint.h"
#include "formats/tensor_store.h"
#include "formats/weights_hash.h"
#include "tests/fuzz/fuzz.h"

enum { MOST_DATA_BYTES = 1 << 12 };

static void read_tensors(const char *folder) {
    tensor_store *store;
    error err = {0};
    if (!fuzz_accepted(tensor_store_open(folder, &store, &err), &err))
        return;
    for (size_t i = 0; i < tensor_store_count(store); i++) {
        const stored_tensor *tensor = tensor_store_at(store, i);
        const int64_t count = MIN(tensor->elements, MOST_DATA_BYTES);
        float *values = NEW_ARRAY(float, count);
        CHECK(tensor_store_find(store, tensor->name) == tensor && tensor_store_file(store, tensor));
        fuzz_accepted(tensor_store_read(store, tensor, tensor->elements - count, count, values, &err), &err);
        free(values);
    }
    tensor_store_free(store);
    fuzz_accepted(weights_hash_of(folder, &(weights_hash){0}, &err), &err);
}

/* A whole file around `header`, with as many bytes of data as that asks for. */
static file_path write_around(const char *folder, const char *name, const char *header, size_t size) {
    json_t *tensors = json_loadb(header, size, 0, NULL), *entry;
    int64_t end = 0;
    const char *key;
    json_object_foreach (tensors, key, entry)
        end = MAX(end, json_integer_value(json_array_get(json_object_get(entry, "data_offsets"), 1)));
    json_decref(tensors);
    buffer file = {0};
    buffer_append(&file, &(uint64_t){size}, sizeof(uint64_t));
    buffer_append(&file, header, size);
    buffer_print(&file, "%*s", (int)MIN(end, MOST_DATA_BYTES), "");
    file_path path = fuzz_write(folder, name, file.items, file.count);
    free(file.items);
    return path;
}

/* The input is a header alone if it starts as one does, and otherwise the whole file. */
void fuzz_safetensors(const char *data, size_t size) {
    file_path path = (size && *data == '{') ? write_around("single", "model.safetensors", data, size)
                                            : fuzz_write("single", "model.safetensors", data, size);
    read_tensors(path_folder(path.text).text);
}

static void write_pieces(const char *folder) {
    static const char first[] = "{\"w\":{\"dtype\":\"F32\",\"shape\":[4],\"data_offsets\":[0,16]},"
                                "\"huge\":{\"dtype\":\"F4\",\"shape\":[72057594037927935],\"data_offsets\":[16,16]},"
                                "\"num_batches_tracked\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[16,24]}}";
    static const char second[] = "{\"w\":{\"dtype\":\"BF16\",\"shape\":[2],\"data_offsets\":[0,4]}}";
    write_around(folder, "a", first, strlen(first));
    write_around(folder, "b", second, strlen(second));
}

/* The input is an index over the files `a` and `b`: of shards if it has a weight_map, and otherwise a checkpoint's,
 * which gets a right seal if it is JSON. */
void fuzz_checkpoint(const char *data, size_t size) {
    json_t *index = json_loadb(data, size, 0, NULL), *sealed;
    const bool of_shards = json_object_get(index, "weight_map");
    const char *kind = of_shards ? "shards" : "checkpoint";
    write_pieces(kind);
    const file_path path = fuzz_write(kind, of_shards ? "model.safetensors.index.json" : "index.json", data, size);
    const file_path folder = path_folder(path.text);
    error err = {0};
    if (!of_shards && json_is_object(index))
        CHECK(checkpoint_write_index(folder.text, index, &err));
    if (!of_shards && fuzz_accepted(checkpoint_read_index(folder.text, &sealed, &err), &err)) {
        fuzz_accepted(checkpoint_verify(folder.text, sealed, &err), &err);
        json_decref(sealed);
    }
    read_tensors(folder.text);
    json_decref(index);
}
