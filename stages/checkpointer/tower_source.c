#include "tower_source.h"

#include "formats/model_file.h"
#include "formats/run/checkpoint.h"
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

bool tower_source_open(tower_source *self, const char *run_folder, const json_t *export, companion_list *companions,
                       error *err) {
    *self = (tower_source){.of_adapter = !json_is_object(json_object_get(export, "config"))};
    if (!json_get_text(export, "towers"))
        return true;
    step_list steps = run_checkpoint_steps(run_folder);
    const file_path folder = steps.count ? run_checkpoint_path(run_folder, steps.items[steps.count - 1])
                                         : path_format("%s", json_get_text(export, "towers"));
    free(steps.items);
    return (open_files(self, folder.text, err) &&
            (self->of_adapter || add_processor_files(folder.text, companions, err))) ||
           wrap(err, "reading the model's towers");
}

void tower_source_move(tower_source *self, const char *checkpoint) {
    if (self->store)
        open_files(self, checkpoint, &(error){0});
}

bool tower_source_write(const tower_source *self, const char *draft, json_t *index, error *err) {
    const tower_list *towers = &self->towers;
    if (!towers->tensors.count)
        return true;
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
    json_object_set_new(json_object_get(index, "files"), TOWERS_FILE, checkpoint_file_entry(file.total_bytes, hash));
    EACH (tensor, &towers->tensors)
        json_object_set_new(
            json_object_get(index, "tensors"), (*tensor)->name,
            json_build("{ss sO s[s]}", "role", "weight", "shape", (*tensor)->shape, "files", TOWERS_FILE));
    return true;
}
