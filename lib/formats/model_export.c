#include "formats/model_export.h"

#include <math.h>

#include "formats/adapter.h"
#include "formats/checkpoint.h"
#include "formats/model_file.h"
#include "formats/model_folder.h"
#include "formats/run_folder.h"

static bool stream_counter(const tensor_store *store, const stored_tensor *tensor, safetensors_writer *writer,
                           error *err) {
    float count;
    return tensor_store_read(store, tensor, 0, 1, &count, err) &&
           safetensors_append(writer, &(int64_t){llroundf(count)}, sizeof(int64_t), err);
}

static bool stream_tensor(const tensor_store *store, const stored_tensor *tensor, dtype type,
                          safetensors_writer *writer, error *err) {
    if (tensor_is_counter(tensor))
        return stream_counter(store, tensor, writer, err);
    const int64_t most = 1 << 20;
    float *piece = NEW_ARRAY(float, MIN(most, tensor->elements));
    bool ok = true;
    for (int64_t first = 0; ok && first < tensor->elements; first += most) {
        int64_t count = MIN(most, tensor->elements - first);
        ok = tensor_store_read(store, tensor, first, count, piece, err);
        if (ok)
            dtype_narrow(type, piece, piece, count);
        ok = ok && safetensors_append(writer, piece, count * dtype_bytes(type), err);
    }
    free(piece);
    return ok;
}

static bool export_weights(const char *source, const char *out, dtype type, error *err) {
    tensor_store *store;
    if (!tensor_store_open(source, &store, err))
        return false;
    json_t *list = json_array(), *entry;
    for (size_t i = 0; i < tensor_store_count(store); i++) {
        const stored_tensor *tensor = tensor_store_at(store, i);
        const bool is_counter = tensor_is_counter(tensor); /* those come first, where they are aligned */
        if (tensor->is_weight)
            json_array_insert_new(
                list, is_counter ? 0 : json_array_size(list),
                json_build("{ss sO sb}", "name", tensor->name, "shape", tensor->shape, "is_counter", is_counter));
    }
    safetensors_writer writer;
    bool ok = safetensors_create(&writer, path_join(out, model_folder_weights(source)).text, list, type, err);
    size_t index;
    json_array_foreach (list, index, entry)
        ok = ok && stream_tensor(store, tensor_store_find(store, json_get_text(entry, "name")), type, &writer, err);
    uint64_t hash;
    ok = ok && safetensors_finish(&writer, &hash, err);
    safetensors_discard(&writer);
    json_decref(list);
    tensor_store_free(store);
    return ok;
}

bool model_export_config(json_t *config, const char *folder, dtype type, error *err) {
    json_object_set_new(config, "dtype", json_string(dtype_torch_name(type)));
    json_object_set_new(config, "torch_dtype", json_string(dtype_torch_name(type)));
    return json_write_file(path_join(folder, "config.json").text, config, true, err);
}

static bool carry_config(const char *source, const char *out, dtype type, error *err) {
    json_t *config;
    if (!model_file_check(source, "config.json", err) ||
        !json_read_file(path_join(source, "config.json").text, &config, err))
        return false;
    bool ok = model_export_config(config, out, type, err);
    json_decref(config);
    return ok;
}

bool model_export_copy(const char *from, const char *name, const char *to, error *err) {
    buffer content = {0};
    bool ok = model_file_check(from, name, err) && file_read(path_join(from, name).text, &content, err) &&
              file_replace(path_join(to, name).text, content.items, content.count, true, err);
    free(content.items);
    return ok;
}

/* A folder from elsewhere may hold the weights again in any number of formats, and a trainer's state. */
static bool is_companion(const char *name, bool of_run) {
    static const char *const endings[] = {".json", ".txt", ".jinja", ".model", ".md"};
    bool known = of_run || text_starts(name, "LICENSE") || text_starts(name, "NOTICE");
    for (size_t i = 0; i < COUNT(endings); i++)
        known |= text_ends(name, endings[i]);
    return known && !strstr(name, ".safetensors") && !text_ends(name, "index.json") &&
           !text_equal(name, "config.json") && !text_equal(name, FINAL_STAMP);
}

/* The tokenizer, the chat template and the generation settings. */
static bool export_companions(const char *source, const char *out, error *err) {
    const bool of_run = checkpoint_is(source) || path_exists(path_join(source, FINAL_STAMP).text);
    text_list names = {0};
    bool ok = folder_list(source, &names, err);
    EACH (name, &names)
        if (is_companion(*name, of_run) && !path_is_folder(path_join(source, *name).text))
            ok = ok && model_export_copy(source, *name, out, err);
    text_list_free(&names);
    return ok;
}

bool model_export_with(const char *out, bool (*fill)(void *context, const char *draft, error *err), void *context,
                       error *err) {
    file_path draft = path_format("%s/.%s.draft", path_folder(out).text, path_name(out));
    folder_remove(draft.text);
    bool ok = folder_make(draft.text, err) && fill(context, draft.text, err) && folder_publish(draft.text, out, err);
    folder_remove(draft.text);
    return ok;
}

typedef struct {
    const char *source;
    dtype type;
    const json_t *stamp;
} export_order;

static bool fill_export(void *context, const char *draft, error *err) {
    const export_order *order = context;
    return export_weights(order->source, draft, order->type, err) &&
           (adapter_folder_is(order->source) || carry_config(order->source, draft, order->type, err)) &&
           export_companions(order->source, draft, err) &&
           (!order->stamp || json_write_file(path_join(draft, FINAL_STAMP).text, order->stamp, true, err));
}

bool model_export(const char *source, const char *out, dtype type, const json_t *stamp, error *err) {
    return model_export_with(out, fill_export, &(export_order){source, type, stamp}, err);
}
