#include "run_keys.h"

#include "formats/run/run_folder.h"
#include "formats/run/run_manifest.h"

static void add_manifest_keys(const char *weights, json_t *keys) {
    const file_path run = model_folder_run(weights);
    if (!run_folder_is(run.text))
        return;
    run_manifest manifest = run_manifest_read(run.text);
    const char *key;
    json_t *value;
    json_object_foreach (json_object_get(manifest.sections, "loader"), key, value)
        json_object_set(keys, path_format("loader.%s", key).text, value);
    run_manifest_free(&manifest);
}

/* The identity moves with the weights. It lacks the keys that a resume may change. */
json_t *run_keys_read(const model_source *source) {
    const char *weights = *source->adapter_folder.text ? source->adapter_folder.text : source->base.folder.text;
    json_t *saved = model_folder_record(weights), *keys = json_object();
    if (saved)
        add_manifest_keys(weights, keys);
    json_object_update(keys, json_object_get(saved, "identity"));
    json_decref(saved);
    return keys;
}
