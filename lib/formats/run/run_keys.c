#include "formats/run/run_keys.h"

#include "base/words.h"
#include "formats/model_folder.h"
#include "formats/run/run_folder.h"
#include "formats/run/run_manifest.h"

static bool shapes_rows(const run_manifest *manifest, const char *section, const char *key) {
    if (text_equal(section, "run"))
        return text_is_among(key, strlen(key), "seed|steps|task");
    const char *command = run_manifest_value(manifest, "loader", "command");
    const bool is_ours = !command || text_ends(command, "gradpipe-loader"); /* wrapped, or swapped back in */
    return is_ours && text_equal(section, "loader") && !text_starts(key, "cache") && !text_equal(key, "command");
}

static bool read_manifest(run_keys *out, error *err) {
    run_manifest manifest = run_manifest_read(out->run.text);
    const char *section, *key;
    json_t *entries, *value;
    json_object_foreach (manifest.sections, section, entries)
        json_object_foreach (entries, key, value)
            if (shapes_rows(&manifest, section, key))
                json_object_set(out->values, path_format("%s.%s", section, key).text, value);
    /* A manifest that cannot be read looks empty, and reading it again tells why. */
    const bool ok = manifest.text.count || file_read(out->origin.text, &manifest.text, err);
    run_manifest_free(&manifest);
    return ok;
}

/* The identity moves with the weights. It has hashes in place of files, and lacks the keys that a resume may change. */
static void read_identity(const char *folder, run_keys *out) {
    json_t *record = model_folder_record(folder), *value;
    const char *key;
    json_object_foreach (json_object_get(record, "identity"), key, value)
        if (json_is_string(value) && (text_is_among(key, strlen(key), "run.task|loader.seq_len") ||
                                      (text_starts(key, "loader.") && text_ends(key, "_field"))))
            json_object_set(out->values, key, value);
    json_decref(record);
}

bool run_keys_read(const char *folder, run_keys *out, error *err) {
    const file_path run = model_folder_run(folder);
    *out = (run_keys){json_object(), .origin = run};
    if (!run_folder_is(run.text)) {
        read_identity(folder, out);
        return true;
    }
    out->run = run;
    out->origin = path_join(run.text, RUN_MANIFEST);
    return read_manifest(out, err);
}
