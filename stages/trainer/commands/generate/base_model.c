#include "base_model.h"

#include "base/hash.h"
#include "formats/run/origin.h"
#include "formats/run/run_folder.h"
#include "formats/run/run_manifest.h"
#include "formats/weights_hash.h"

/* Empty if it is unset, or the weights are in no run. */
static file_path run_value(const inference *tuned, const char *key) {
    const file_path run = model_folder_run(tuned->source.base.folder.text);
    run_manifest manifest = run_manifest_read(run.text);
    const char *value = run_folder_is(run.text) ? run_manifest_value(&manifest, "run", key) : NULL;
    const file_path copy = path_format("%s", value ? value : "");
    run_manifest_free(&manifest);
    return copy;
}

bool base_model_exists(const inference *tuned) {
    const file_path name = run_value(tuned, "model");
    return *tuned->source.adapter_folder.text || (*name.text && !text_ends(name.text, ".json"));
}

/* A run keeps a copy of weights that were another run's. */
static file_path locate(const char *weights, const char *name) {
    const file_path run = model_folder_run(weights);
    json_t *pins = run_pins(run.text);
    const char *kept = json_get_text(pins, path_expand(name).text);
    const file_path found =
        kept && text_starts(kept, RUN_ORIGIN "/") ? path_join(run.text, kept) : path_format("%s", name);
    json_decref(pins);
    origin_follow(weights);
    return found;
}

/* The run's identity has the hash of the weights and the config, as startup/model_files.c makes it. */
static bool check_unchanged(const char *weights, const model_location *base, const char *name, error *err) {
    json_t *record = model_folder_record(weights), *config = NULL;
    const char *before = json_get_text(json_object_get(record, "identity"), "run.model");
    weights_hash now;
    const bool ok = weights_hash_of(base->folder.text, &now, err) &&
                    json_read_file(base->config_path.text, &config, err) &&
                    (text_equal(before, hash_hex(json_hash(now.whole, config)).text) ||
                     text_equal(before, hash_hex(json_hash(now.sampled, config)).text) ||
                     fail(err, ERR_INPUT, "%s no longer holds the model that the run started from", name));
    json_decref(record);
    json_decref(config);
    return ok;
}

/* The base stays as the adapter met it: with its seed if it is random, and quantized if it was. */
static bool open_without_adapter(const model_source *tuned, inference *out, error *err) {
    *out = (inference){.source = *tuned};
    out->source.adapter = (adapter_settings){0};
    out->source.adapter_folder = (file_path){0};
    json_incref(out->source.classes);
    json_incref(out->source.quantized_views);
    out->tuning = model_source_tuning(&out->source);
    return architecture_read(tuned->base.config_path.text, &out->architecture, err);
}

bool base_model_open(const inference *tuned, inference *out, error *err) {
    if (*tuned->source.adapter_folder.text)
        return open_without_adapter(&tuned->source, out, err);
    const char *weights = tuned->source.base.folder.text;
    const file_path name = run_value(tuned, "model"), from = run_value(tuned, "from");
    if (!*name.text && *from.text)
        return fail(err, ERR_INPUT, "the run is a branch of %s, and names no base of its own", from.text);
    if (!*name.text)
        return fail(err, ERR_INPUT, "%s is no adapter and is in no run, so its base is unknown", weights);
    if (!base_model_exists(tuned))
        return fail(err, ERR_INPUT, "the run started from random weights, and has no base");
    return (inference_open(out, locate(weights, name.text).text, err) || wrap(err, "the run's base")) &&
           check_unchanged(weights, &out->source.base, name.text, err) &&
           frozen_base_choose(&out->source, &out->architecture, tuned->source.to_nf4 ? QUANTIZE_NF4 : QUANTIZE_AUTO,
                              err);
}
