#include "formats/model_folder.h"

#include "formats/adapter.h"
#include "formats/run/checkpoint.h"
#include "formats/run/origin.h"
#include "formats/run/run_folder.h"
#include "hub/hub.h"
#include "hub/name.h"

static bool latest_weights(const char *run, file_path *out, error *err) {
    step_list steps;
    if (!run_list_checkpoints(run, &steps, err))
        return false;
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
    return strchr(typed, '/') ? false
                              : fail(err, ERR_INPUT, "%s (a hub id is OWNER/NAME, or " HUB_SCHEME "NAME)", plain.text);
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

/* Once a run is deleted, the name of its final/ could pass for a hub id. */
bool model_names_the_hub(const char *typed) {
    return hub_is_meant(typed) && !origin_is_pinned(typed);
}

static bool locate(const char *typed, hub_extent extent, model_location *out, error *err) {
    file_path path;
    origin_follow(path_expand(typed).text); /* a run's adapter fits the base that this run had */
    if (!model_names_the_hub(typed))
        return (origin_resolve(typed, &path, err) && model_locate_on_disk(path.text, out, err)) ||
               mention_hub(typed, err);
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
    if (model_names_the_hub(typed))
        return hub_fetch_folder(typed, HUB_TOKENIZER, out, err);
    *out = path_expand(typed);
    if (text_equal(typed, "bytes"))
        return true;
    if (!origin_resolve(typed, out, err))
        return false;
    if (run_folder_is(out->text))
        return latest_weights(path_expand(typed).text, out, err);
    if (path_exists(out->text))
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

json_t *model_folder_record(const char *folder) {
    json_t *record;
    return (checkpoint_is(folder) ? checkpoint_read_index(folder, &record, &(error){0})
                                  : json_read_file(path_join(folder, FINAL_STAMP).text, &record, &(error){0}))
               ? record
               : NULL;
}

file_path model_folder_run(const char *folder) {
    file_path run;
    json_t *record = model_folder_record(folder);
    const bool is_saved = record && realpath(folder, run.text);
    json_decref(record);
    if (!is_saved)
        return path_format("%s", folder);
    run = path_folder(run.text);
    if (text_equal(path_name(run.text), RUN_CHECKPOINTS))
        run = path_folder(run.text);
    return run_folder_is(run.text) ? run : path_format("%s", folder);
}
