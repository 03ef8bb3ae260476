#include "tower_source.h"

#include <stdio.h>

#include "formats/model_file.h"
#include "formats/run/checkpoint.h"
#include "formats/run/own_folder.h"
#include "formats/run/run_folder.h"

static bool open_files(tower_source *self, const char *folder, error *err) {
    tensor_store *store;
    if (!(self->of_adapter ? tensor_store_open_adapter : tensor_store_open)(folder, &store, err))
        return false;
    towers_free(&self->towers);
    tensor_store_free(self->store);
    self->store = store;
    self->towers = towers_find(store, self->of_adapter, DTYPE_F32);
    return true;
}

static bool add_processor_files(const char *folder, companion_list *companions, error *err) {
    static const char *const names[] = {PROCESSOR_FILES};
    for (size_t i = 0; i < COUNT(names); i++) {
        if (!path_exists(path_join(folder, names[i]).text))
            continue;
        PUSH(companions, (companion){.name = text_copy(names[i])});
        if (!model_file_check(folder, names[i], err) ||
            !file_read(path_join(folder, names[i]).text, &companions->items[companions->count - 1].content, err))
            return false;
    }
    return true;
}

/* The folders that have the towers, by age: 0 is the start's, and the run's checkpoints follow. */
static file_path candidate(const tower_source *self, const step_list *steps, size_t number) {
    return number ? run_checkpoint_path(self->run_folder.text, steps->items[number - 1]) : self->start_folder;
}

bool tower_source_open(tower_source *self, const char *run_folder, const json_t *export, companion_list *companions,
                       error *err) {
    *self = (tower_source){.of_adapter = !json_is_object(json_object_get(export, "config"))};
    if (!json_get_text(export, "towers"))
        return true;
    self->run_folder = path_format("%s", run_folder);
    self->start_folder = path_format("%s", json_get_text(export, "towers"));
    step_list steps = run_checkpoint_steps(run_folder);
    const file_path folder = candidate(self, &steps, steps.count);
    free(steps.items);
    json_t *files = own_folder_files(folder.text);
    const char *hash = json_get_text(json_object_get(files, TOWERS_FILE), "xxh3");
    snprintf(self->hash.text, sizeof self->hash.text, "%s", hash ? hash : "");
    json_decref(files);
    return (open_files(self, folder.text, err) &&
            (self->of_adapter || add_processor_files(folder.text, companions, err))) ||
           wrap(err, "reading the model's towers");
}

void tower_source_move(tower_source *self, const char *checkpoint) {
    if (self->store)
        open_files(self, checkpoint, &(error){0});
}

/* Each copy is made from the last, so without the hash, damage to one would pass into all later ones. */
static bool write_copy(tower_source *self, const char *draft, json_t *index, error *err) {
    const tower_list *towers = &self->towers;
    json_t *list = json_array();
    towers_enter(towers, list);
    safetensors_writer file;
    uint64_t hash;
    const bool ok = safetensors_create(&file, path_join(draft, TOWERS_FILE).text, list, DTYPE_F32, err) &&
                    towers_write_leading(towers, &file, err) && towers_write_trailing(towers, &file, err) &&
                    safetensors_finish(&file, &hash, err);
    safetensors_discard(&file);
    json_decref(list);
    if (!ok)
        return false;
    if (*self->hash.text && !text_equal(hash_hex(hash).text, self->hash.text))
        return fail(err, ERR_INPUT, "the model's towers are damaged or gone in every checkpoint, and in %s",
                    self->start_folder.text);
    self->hash = hash_hex(hash);
    json_object_set_new(json_object_get(index, "files"), TOWERS_FILE, checkpoint_file_entry(file.total_bytes, hash));
    EACH (tensor, &towers->tensors)
        json_object_set_new(
            json_object_get(index, "tensors"), (*tensor)->name,
            json_build("{ss sO s[s]}", "role", "weight", "shape", (*tensor)->shape, "files", TOWERS_FILE));
    return true;
}

bool tower_source_write(tower_source *self, const char *draft, json_t *index, error *err) {
    if (!self->towers.tensors.count && !*self->hash.text)
        return true;
    bool ok = write_copy(self, draft, index, err);
    step_list steps = run_checkpoint_steps(self->run_folder.text);
    for (size_t number = steps.count + 1; !ok && err->kind == ERR_INPUT && *self->hash.text && number-- > 0;)
        ok = open_files(self, candidate(self, &steps, number).text, &(error){0}) && write_copy(self, draft, index, err);
    free(steps.items);
    return ok;
}
