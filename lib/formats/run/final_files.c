#include "formats/run/final_files.h"

#include <stdio.h>
#include <sys/stat.h>

#include "base/hash.h"
#include "formats/adapter.h"
#include "formats/model_export.h"
#include "formats/model_folder.h"
#include "formats/run/checkpoint.h"
#include "formats/run/own_folder.h"
#include "formats/run/run_folder.h"
#include "formats/weights_hash.h"

static file_path checkpoint_of(const char *run, const json_t *stamp) {
    return run_checkpoint_path(run, json_get_integer(stamp, "step", -1));
}

static void enter_file(json_t *files, const char *folder, const char *name) {
    const file_path path = path_join(folder, name);
    struct stat info;
    uint64_t hash;
    if (stat(path.text, &info) == 0 && S_ISREG(info.st_mode) && hash_file(path.text, &hash, &(error){0}))
        json_object_set_new(files, name, checkpoint_file_entry(info.st_size, hash));
}

/* An export names its own type there. */
static json_t *config_without_type(const char *folder) {
    json_t *config;
    if (!json_read_file(path_join(folder, "config.json").text, &config, &(error){0}))
        return NULL;
    json_object_del(config, "dtype");
    json_object_del(config, "torch_dtype");
    return config;
}

/* The `files` of a stamp, but for the weights, by the checkpoint that final/ was made from. NULL if that is gone. */
static json_t *companions_by_checkpoint(const char *final, const char *checkpoint) {
    json_t *files = own_folder_files(checkpoint), *entry;
    const char *name;
    void *next;
    json_object_foreach_safe(files, next, name, entry) {
        if (text_ends(name, ".safetensors"))
            json_object_del(files, name);
    }
    json_t *exported = config_without_type(final), *saved = config_without_type(checkpoint);
    if (files && json_equal(exported, saved))
        enter_file(files, final, "config.json");
    json_decref(exported);
    json_decref(saved);
    return files;
}

static bool have_same_weights(const char *one, const char *other) {
    bool (*hash_of)(const char *, weights_hash *, error *) =
        adapter_folder_is(one) ? weights_hash_of_adapter : weights_hash_of;
    weights_hash hashes[2];
    return hash_of(one, &hashes[0], &(error){0}) && hash_of(other, &hashes[1], &(error){0}) &&
           hashes[0].whole == hashes[1].whole;
}

bool final_files_complete_stamp(const char *run, error *err) {
    json_t *stamp = run_final_stamp(run);
    const file_path final = path_join(run, RUN_FINAL), checkpoint = checkpoint_of(run, stamp);
    json_t *files =
        stamp && !json_object_get(stamp, "files") ? companions_by_checkpoint(final.text, checkpoint.text) : NULL;
    bool ok = true;
    if (files) {
        if (have_same_weights(final.text, checkpoint.text))
            enter_file(files, final.text, model_folder_weights(final.text));
        json_object_update_new(stamp, json_build("{so sb}", "files", files, "first_release", true));
        ok = json_write_file(path_join(final.text, FINAL_STAMP).text, stamp, true, err);
    }
    json_decref(stamp);
    return ok;
}

/* Weights that are no newer than the stamp go by their size, which spares a read of the whole model. */
static bool is_edited(const char *final, const char *name, const json_t *entry) {
    const file_path path = path_join(final, name);
    struct stat info, stamp;
    uint64_t hash;
    if (stat(path.text, &info) != 0 || info.st_size != json_get_integer(entry, "bytes", -1))
        return true;
    if (text_ends(name, ".safetensors") && stat(path_join(final, FINAL_STAMP).text, &stamp) == 0 &&
        info.st_mtime <= stamp.st_mtime)
        return false;
    return hash_file(path.text, &hash, &(error){0}) && !text_equal(hash_hex(hash).text, json_get_text(entry, "xxh3"));
}

static void name_edits(const char *final, json_t *files, buffer *edits) {
    const char *listed;
    json_t *entry;
    json_object_foreach (files, listed, entry)
        if (is_edited(final, listed, entry))
            buffer_print(edits, "%s%s", edits->count ? ", " : "", listed);
    text_list names = {0};
    folder_list(final, &names, &(error){0});
    EACH (name, &names)
        if (!json_object_get(files, *name) && model_export_is_companion(*name, NULL))
            buffer_print(edits, "%s%s", edits->count ? ", " : "", *name);
    text_list_free(&names);
}

void final_files_mention_edits(const char *command, const char *typed, const char *used) {
    const file_path run = path_expand(typed), final = path_join(run.text, RUN_FINAL);
    json_t *stamp = run_final_stamp(run.text), *files = NULL;
    if (stamp && text_equal(used, checkpoint_of(run.text, stamp).text))
        files = json_object_get(stamp, "files") ? json_incref(json_object_get(stamp, "files"))
                                                : companions_by_checkpoint(final.text, used);
    buffer edits = {0};
    if (files)
        name_edits(final.text, files, &edits);
    if (edits.count)
        text_print_line(stderr, "%s: using %s, without your changes to %s in %s; name that folder to use them", command,
                        used, edits.items, final.text);
    free(edits.items);
    json_decref(files);
    json_decref(stamp);
}
