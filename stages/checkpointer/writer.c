#include "writer.h"

#include <sys/statvfs.h>
#include <unistd.h>

#include "formats/run/checkpoint.h"
#include "formats/run/provenance.h"
#include "spread.h"
#include "wire/events.h"

static void index_tensors(const json_t *header, const json_t *tensors, const char *file, const char *role,
                          json_t *index) {
    size_t at;
    const json_t *tensor;
    json_array_foreach (tensors, at, tensor) {
        json_t *shape = json_object_get(tensor, "shape");
        intake_tensor_type(header, tensor); /* rejects what is not sound */
        json_object_set_new(json_object_get(index, "tensors"), json_get_text(tensor, "name"),
                            json_build("{ss sO s[s]}", "role", role, "shape", shape, "files", file));
    }
}

/* Without a source, it only enters the file's tensors in the index. */
static bool take_file(intake *source, const json_t *header, size_t at, const char *draft, json_t *index, error *err) {
    const json_t *listed = json_array_get(json_object_get(header, "files"), at);
    const char *name = json_get_text(listed, "name"), *role = json_get_text(listed, "role");
    const json_t *tensors = json_object_get(listed, "tensors");
    if (!name || !role || strchr(name, '/'))
        message_reject(header, "each file needs a plain name and a role");
    index_tensors(header, tensors, name, role, index);
    if (!source)
        return true;
    safetensors_writer file;
    uint64_t hash;
    if (!safetensors_create(&file, path_join(draft, name).text, tensors, DTYPE_F32, err) ||
        !intake_fill(source, at, &file, err) || !safetensors_finish(&file, &hash, err))
        return false;
    json_object_set_new(json_object_get(index, "files"), name, checkpoint_file_entry(file.total_bytes, hash));
    return true;
}

/* It is gathered once, since that looks at every file of the data. */
static json_t *provenance(stage *self) {
    static json_t *gathered;
    if (!gathered)
        gathered = provenance_gather(self->folder, self->identity, stage_fact(self, "data"));
    return gathered;
}

bool writer_take_snapshot(stage *self, intake *source, const json_t *header, const companion_list *companions,
                          tower_source *towers, const char *draft, int64_t *bytes, error *err) {
    const char *reason, *name;
    json_t *state, *records, *files, *file;
    message_take(header, "{ss so so so}", "reason", &reason, "state", &state, "records", &records, "files", &files);
    json_t *index = json_build("{sI ss sO? sO sO s{} s{}}", "step", message_step(header), "reason", reason,
                               "valid_loss", json_object_get(header, "valid_loss"), "state", state, "identity",
                               self->identity, "files", "tensors");
    json_object_set(index, PROVENANCE_KEY, provenance(self));
    if (json_get_text(stage_fact(self, "data"), "trained_sample"))
        json_object_set(index, "trained_sample", json_object_get(stage_fact(self, "data"), "trained_sample"));
    bool ok = folder_make(draft, err);
    for (size_t at = 0; at < json_array_size(files); at++)
        ok = ok && take_file(self->shards_across ? NULL : source, header, at, draft, index, err);
    ok = ok && (!self->shards_across || spread_gather(self, source, header, draft, index, err));
    ok = ok && tower_source_write(towers, draft, index, err) &&
         companions_write(companions, draft, json_object_get(index, "files"), err) &&
         checkpoint_write_index(draft, index, err);
    *bytes = 0;
    json_object_foreach (json_object_get(index, "files"), name, file)
        *bytes += json_get_integer(file, "bytes", 0);
    json_decref(index);
    return ok && events_secure(self, records, err);
}

bool writer_check_room(const json_t *header, const tower_source *towers, const char *draft, error *err) {
    int64_t needed = towers->towers.bytes;
    size_t index, at;
    const json_t *file, *tensor;
    json_array_foreach (json_object_get(header, "files"), index, file)
        json_array_foreach (json_object_get(file, "tensors"), at, tensor)
            needed += dtype_bytes(intake_tensor_type(header, tensor), shape_elements(json_object_get(tensor, "shape")));
    const file_path folder = path_folder(draft);
    struct statvfs space;
    if (statvfs(folder.text, &space) != 0 || space.f_blocks == 0) /* some file systems do not say */
        return true;
    const int64_t have = (int64_t)((geteuid() == 0 ? space.f_bfree : space.f_bavail) * space.f_frsize);
    return needed <= have || fail(err, ERR_SYSTEM, "%s: the disk is full; the checkpoint needs %s and %s are free",
                                  folder.text, figure_bytes(needed).text, figure_bytes(have).text);
}
