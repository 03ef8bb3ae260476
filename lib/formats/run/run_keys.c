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

static void copy_fields(const json_t *from, json_t *to) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)from, key, value)
        if (json_string_length(value) && text_starts(key, "loader.") &&
            (text_ends(key, "_field") || text_equal(key, "loader.ignore_fields")))
            json_object_set(to, key, value);
}

static bool read_exported(const char *folder, run_keys *out, error *err) {
    const file_path path = path_join(folder, FIELDS_FILE);
    json_t *fields;
    if (!path_exists(path.text))
        return true;
    if (!json_read_file(path.text, &fields, err))
        return false;
    copy_fields(fields, out->values);
    json_decref(fields);
    return true;
}

bool run_keys_read(const char *folder, run_keys *out, error *err) {
    const file_path run = model_folder_run(folder);
    *out = (run_keys){json_object(), .origin = run};
    if (!run_folder_is(run.text)) {
        read_identity(folder, out);
        return json_object_size(out->values) || read_exported(folder, out, err);
    }
    out->run = run;
    out->origin = path_join(run.text, RUN_MANIFEST);
    return read_manifest(out, err);
}

bool run_keys_export(const char *source, const char *out, error *err) {
    run_keys keys;
    json_t *fields = json_object();
    bool ok = run_keys_read(source, &keys, err);
    copy_fields(keys.values, fields);
    ok = ok && (!json_object_size(fields) || json_write_file(path_join(out, FIELDS_FILE).text, fields, true, err));
    json_decref(fields);
    json_decref(keys.values);
    return ok;
}
