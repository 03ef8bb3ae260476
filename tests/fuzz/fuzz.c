#include "fuzz.h"

#define LIST_TARGET(name) {#name, fuzz_##name},
const fuzz_target fuzz_targets[] = {FUZZ_TARGETS(LIST_TARGET){0}};

static file_path scratch;

static void remove_scratch(void) {
    folder_remove(scratch.text);
}

file_path fuzz_write(const char *folder, const char *name, const void *bytes, size_t size) {
    if (!*scratch.text) {
        scratch = path_format("%s/gradpipe-fuzz-XXXXXX", path_is_folder("/dev/shm") ? "/dev/shm" : "/tmp");
        CHECK(mkdtemp(scratch.text));
        atexit(remove_scratch);
    }
    file_path path = path_format("%s/%s/%s", scratch.text, folder, name);
    error err;
    CHECK(folder_make(path_folder(path.text).text, &err) && file_replace(path.text, bytes, size, false, &err));
    return path;
}

file_path fuzz_write_json(const char *folder, const char *name, const json_t *value) {
    buffer text = {0};
    json_append(&text, value, 0);
    file_path path = fuzz_write(folder, name, text.items, text.count);
    free(text.items);
    return path;
}

int64_t fuzz_count(const json_t *object, const char *key, int64_t most) {
    return (int64_t)((uint64_t)json_get_integer(object, key, 0) % (uint64_t)(most + 1));
}

bool fuzz_accepted(bool ok, const error *err) {
    CHECK(ok || (err->kind == ERR_INPUT && *err->text));
    return ok;
}
