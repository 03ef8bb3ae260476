#include "formats/model_folder.h"

#include <math.h>

#include "formats/adapter.h"
#include "formats/checkpoint.h"
#include "formats/hub.h"
#include "formats/hub_name.h"
#include "formats/model_file.h"
#include "formats/run_folder.h"

static bool latest_weights(const char *run, file_path *out, error *err) {
    step_list steps = run_checkpoint_steps(run);
    json_t *stamp = run_final_stamp(run);
    int64_t newest = steps.count ? steps.items[steps.count - 1] : -1, final = json_get_integer(stamp, "step", -1);
    free(steps.items);
    json_decref(stamp);
    /* At the same step the checkpoint wins, since final/ may have been rounded. */
    *out = final > newest ? path_join(run, RUN_FINAL) : run_checkpoint_path(run, newest);
    return newest >= 0 || final >= 0 || fail(err, ERR_INPUT, "the run %s has saved nothing yet", run);
}

static bool fail_absent(const char *path, error *err) {
    text_list names = {0};
    nearest_name search = {.wanted = path_name(path)};
    folder_list(path_folder(path).text, &names, err);
    EACH (name, &names)
        nearest_offer(&search, *name);
    error_set(err, ERR_INPUT, "%s: no such file or folder", path);
    if (search.best)
        error_set(err, ERR_INPUT, "%s: no such file or folder; did you mean %.*s%s?", path,
                  (int)(path_name(path) - path), path, search.best);
    text_list_free(&names);
    return false;
}

/* For a path that is absent, adds how to name the hub's repository, if that may have been meant. */
static bool mention_hub(const char *typed, error *err) {
    hub_name name;
    error plain = *err, ignored;
    if (path_exists(path_expand(typed).text) || text_ends(typed, ".json"))
        return false;
    if (hub_name_of_model(typed, &name, &ignored))
        return fail(err, ERR_INPUT, "%s (%s is a folder here; for the hub's repository, write " HUB_SCHEME "%s)",
                    plain.text, path_folder(name.id).text, typed);
    return strchr(typed, '/') ? false : fail(err, ERR_INPUT, "%s (a hub id is OWNER/NAME)", plain.text);
}

bool model_locate_on_disk(const char *typed, model_location *out, error *err) {
    file_path path = path_expand(typed);
    if (!path_exists(path.text))
        return fail_absent(path.text, err);
    if (!path_is_folder(path.text)) {
        *out = (model_location){path_folder(path.text), path, .has_weights = false};
        return text_ends(path.text, ".json") ||
               fail(err, ERR_INPUT, "%s is neither a model's folder nor a config.json", path.text);
    }
    *out = (model_location){path, .has_weights = true};
    if (run_folder_is(path.text) && !latest_weights(path.text, &out->folder, err))
        return false;
    out->config_path = path_join(out->folder.text, "config.json");
    return true;
}

/* A run's adapter fits the commit of the base that it was tuned on, also when a folder inside the run is named. */
static void follow_run(const char *path) {
    const char *way_up = checkpoint_is(path) ? "../.." : path_exists(path_join(path, FINAL_STAMP).text) ? ".." : ".";
    hub_follow_run(path_join(path, way_up).text);
}

static bool locate(const char *typed, hub_extent extent, model_location *out, error *err) {
    if (!hub_is_meant(typed)) {
        follow_run(path_expand(typed).text);
        return model_locate_on_disk(typed, out, err) || mention_hub(typed, err);
    }
    *out = (model_location){.has_weights = extent == HUB_WEIGHTS};
    if (!hub_fetch_folder(typed, extent, &out->folder, err))
        return false;
    out->config_path = path_join(out->folder.text, "config.json");
    return true;
}

bool model_locate(const char *typed, model_location *out, error *err) {
    return locate(typed, HUB_WEIGHTS, out, err);
}

bool model_locate_config(const char *typed, model_location *out, error *err) {
    return locate(typed, HUB_CONFIG, out, err);
}

bool model_locate_tokenizer(const char *typed, file_path *out, error *err) {
    if (hub_is_meant(typed))
        return hub_fetch_folder(typed, HUB_TOKENIZER, out, err);
    *out = path_expand(typed);
    if (text_equal(typed, "bytes") || path_exists(out->text))
        return true;
    error_set_errno(err, ERR_INPUT, "%s", out->text);
    return mention_hub(typed, err);
}

const char *model_folder_weights(const char *folder) {
    return adapter_folder_is(folder) ? ADAPTER_WEIGHTS : "model.safetensors";
}

bool model_folder_verify(const char *folder, error *err) {
    json_t *index = NULL;
    bool ok =
        !checkpoint_is(folder) || (checkpoint_read_index(folder, &index, err) && checkpoint_verify(folder, index, err));
    json_decref(index);
    return ok;
}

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
    json_decref(list);
    tensor_store_free(store);
    return ok;
}

bool model_folder_write_config(json_t *config, const char *folder, dtype type, error *err) {
    json_object_set_new(config, "dtype", json_string(dtype_torch_name(type)));
    json_object_set_new(config, "torch_dtype", json_string(dtype_torch_name(type)));
    return json_write_file(path_join(folder, "config.json").text, config, true, err);
}

static bool export_config(const char *source, const char *out, dtype type, error *err) {
    json_t *config;
    if (!model_file_check(source, "config.json", err) ||
        !json_read_file(path_join(source, "config.json").text, &config, err))
        return false;
    bool ok = model_folder_write_config(config, out, type, err);
    json_decref(config);
    return ok;
}

bool model_folder_copy(const char *from, const char *name, const char *to, error *err) {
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
            ok = ok && model_folder_copy(source, *name, out, err);
    text_list_free(&names);
    return ok;
}

bool model_folder_write(const char *out, bool (*fill)(void *context, const char *draft, error *err), void *context,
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
           (adapter_folder_is(order->source) || export_config(order->source, draft, order->type, err)) &&
           export_companions(order->source, draft, err) &&
           (!order->stamp || json_write_file(path_join(draft, FINAL_STAMP).text, order->stamp, true, err));
}

bool model_folder_export(const char *source, const char *out, dtype type, const json_t *stamp, error *err) {
    return model_folder_write(out, fill_export, &(export_order){source, type, stamp}, err);
}
