#include "formats/model_export.h"

#include <math.h>

#include "formats/adapter.h"
#include "formats/model_card.h"
#include "formats/model_file.h"
#include "formats/published/buffers.h"
#include "formats/published/expert_files.h"
#include "formats/published/towers.h"
#include "formats/published/wrapper.h"
#include "formats/run/checkpoint.h"
#include "formats/run/own_folder.h"
#include "formats/run/provenance.h"
#include "formats/run/run_folder.h"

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
        ok = ok && safetensors_append(writer, piece, dtype_bytes(type, count), err);
    }
    free(piece);
    return ok;
}

static bool is_encoder_buffer(const char *name) {
    bool is = false;
    for (size_t i = 0; i < COUNT(encoder_buffers); i++)
        is |= text_ends(name, encoder_buffers[i]);
    return is;
}

/* Enters the file in `files`, as a stamp lists it. */
static bool export_weights(const char *source, bool of_adapter, const char *out, dtype type, json_t *files,
                           error *err) {
    tensor_store *store;
    const char *name = of_adapter ? ADAPTER_WEIGHTS : "model.safetensors";
    if (!(of_adapter ? tensor_store_open_adapter : tensor_store_open)(source, &store, err))
        return false;
    json_t *config = NULL;
    if (!of_adapter) /* carry_config says what is wrong with it */
        json_read_file(path_join(source, "config.json").text, &config, &(error){0});
    const bool has_towers = wrapper_of(config) != NULL;
    tower_list towers = has_towers ? towers_find(store, false, type) : (tower_list){0};
    json_t *list = json_array(), *entry;
    for (size_t i = 0; i < tensor_store_count(store); i++) {
        const stored_tensor *tensor = tensor_store_at(store, i);
        const bool is_counter = tensor_is_counter(tensor); /* those come first, where they are aligned */
        if (tensor->is_weight && !is_encoder_buffer(tensor->name) && !(has_towers && wrapper_is_tower(tensor->name)))
            json_array_insert_new(
                list, is_counter ? 0 : json_array_size(list),
                json_build("{ss sO sb}", "name", tensor->name, "shape", tensor->shape, "is_counter", is_counter));
    }
    safetensors_writer writer;
    json_t *published = json_deep_copy(list);
    expert_list_as_published(json_get_text(config, "model_type"), published);
    json_decref(config);
    towers_enter(&towers, published);
    bool ok = safetensors_create(&writer, path_join(out, name).text, published, type, err) &&
              towers_write_leading(&towers, &writer, err);
    json_decref(published);
    size_t index;
    json_array_foreach (list, index, entry)
        ok = ok && stream_tensor(store, tensor_store_find(store, json_get_text(entry, "name")), type, &writer, err);
    uint64_t hash;
    ok = ok && towers_write_trailing(&towers, &writer, err) && safetensors_finish(&writer, &hash, err);
    if (ok)
        json_object_set_new(files, name, checkpoint_file_entry(writer.total_bytes, hash));
    safetensors_discard(&writer);
    json_decref(list);
    towers_free(&towers);
    tensor_store_free(store);
    return ok;
}

bool model_export_config(json_t *config, const char *folder, dtype type, error *err) {
    json_object_del(config, "_name_or_path"); /* where somebody once had the model on their disk */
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
              model_file_write(to, name, &content, err);
    free(content.items);
    return ok;
}

/* A folder may also hold data, results, a trainer's state, or the weights again in any number of formats. */
bool model_export_is_companion(const char *name, const json_t *listed) {
    static const char *const known[] = {"tokenizer.json", TOKENIZER_COMPANIONS, "generation_config.json",
                                        PROCESSOR_FILES,  ADAPTER_CONFIG,       ADAPTER_EXTRAS,
                                        MODEL_CARD};
    bool found =
        text_starts(name, "LICENSE") || text_starts(name, "NOTICE") || hub_is_template_file(name) ||
        (json_object_get(listed, name) && !text_ends(name, ".safetensors") && !text_equal(name, "config.json"));
    for (size_t i = 0; i < COUNT(known); i++)
        found |= text_equal(name, known[i]);
    return found;
}

/* The tokenizer, the chat template, the generation settings, the model card and the licence. A stamped folder gets only
 * what the run wrote, since the stamp makes a file gradpipe's to remove. */
static bool export_companions(const char *source, const char *out, bool is_stamped, const json_t *restated,
                              error *err) {
    json_t *listed = own_folder_files(source);
    text_list names = {0};
    bool ok = folder_list(source, &names, err);
    model_file_list_templates(source, &names);
    EACH (name, &names)
        if (model_export_is_companion(*name, listed) && !(is_stamped && listed && !json_object_get(listed, *name)) &&
            !path_is_folder(path_join(source, *name).text))
            ok = ok && (json_object_get(restated, *name)
                            ? json_write_file(path_join(out, *name).text, json_object_get(restated, *name), true, err)
                            : model_export_copy(source, *name, out, err));
    text_list_free(&names);
    json_decref(listed);
    return ok;
}

typedef struct {
    const char *source;
    dtype type;
    const json_t *stamp, *restated;
} export_order;

/* One that came with the source stays. */
static bool write_card(const json_t *provenance, const char *draft, error *err) {
    return path_exists(path_join(draft, MODEL_CARD).text) || model_card_write(provenance, draft, err);
}

static bool write_stamp(const json_t *stamp, json_t *provenance, json_t *files, const char *draft, error *err) {
    json_t *whole = json_deep_copy(stamp);
    json_object_set(whole, PROVENANCE_KEY, provenance);
    json_object_set(whole, "files", files);
    const bool ok =
        own_folder_list(draft, files, err) && json_write_file(path_join(draft, FINAL_STAMP).text, whole, true, err);
    json_decref(whole);
    return ok;
}

static bool fill_export(const export_order *order, const char *draft, error *err) {
    const char *source = order->source;
    json_t *files = json_object(), *provenance = provenance_of(source);
    const bool ok = (adapter_folder_is(source) || (export_weights(source, false, draft, order->type, files, err) &&
                                                   carry_config(source, draft, order->type, err))) &&
                    (!adapter_folder_has(source) || export_weights(source, true, draft, order->type, files, err)) &&
                    export_companions(order->source, draft, order->stamp != NULL, order->restated, err) &&
                    write_card(provenance, draft, err) &&
                    (!order->stamp || write_stamp(order->stamp, provenance, files, draft, err));
    json_decref(provenance);
    json_decref(files);
    return ok;
}

bool model_export_fill(const char *source, const char *draft, dtype type, const json_t *restated, error *err) {
    return fill_export(&(export_order){source, type, NULL, restated}, draft, err);
}

bool model_export(const char *source, const char *out, dtype type, const json_t *stamp, const json_t *restated,
                  error *err) {
    const export_order order = {source, type, stamp, restated};
    const file_path draft = path_format("%s/.%s.draft", path_folder(out).text, path_name(out));
    if (!own_folder_discard(draft.text, out, err))
        return false;
    const bool ok = folder_make(draft.text, err) && fill_export(&order, draft.text, err) &&
                    own_folder_publish(draft.text, out, err);
    own_folder_discard(draft.text, out, &(error){0});
    return ok;
}
