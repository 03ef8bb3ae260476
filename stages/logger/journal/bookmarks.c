#include "bookmarks.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/hash.h"
#include "formats/run/run_folder.h"

enum { HASHED_BYTES = 4096, COPIED_BYTES = 1 << 20 };

file_prefix prefix_of(const char *path, int64_t bytes) {
    const int descriptor = bytes > 0 ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (descriptor < 0)
        return (file_prefix){0};
    char end[HASHED_BYTES];
    const size_t size = (size_t)MIN(bytes, HASHED_BYTES);
    const bool ok = descriptor_read_at(descriptor, end, size, bytes - (int64_t)size);
    close(descriptor);
    return ok ? (file_prefix){bytes, hash_hex(hash_bytes(0, end, size))} : (file_prefix){0};
}

bool prefix_is_of(const file_prefix *self, const char *path) {
    const file_prefix found = prefix_of(path, self->bytes);
    return found.bytes > 0 && text_equal(found.hash.text, self->hash.text);
}

bool prefix_copy(const char *path, int64_t bytes, int to) {
    const int from = open(path, O_RDONLY | O_CLOEXEC);
    if (from < 0)
        return false;
    char *piece = NEW_ARRAY(char, COPIED_BYTES);
    bool ok = true;
    for (int64_t done = 0; ok && done < bytes; done += COPIED_BYTES) {
        const size_t size = (size_t)MIN(bytes - done, COPIED_BYTES);
        ok = descriptor_read_at(from, piece, size, done) && descriptor_write(to, piece, size);
    }
    const int cause = errno;
    free(piece);
    close(from);
    errno = cause;
    return ok;
}

static json_t *prefix_json(const file_prefix *self) {
    return self->bytes ? json_build("{sI ss}", "bytes", self->bytes, "xxh3", self->hash.text) : json_null();
}

static file_prefix prefix_from(const json_t *value) {
    const char *hash = json_get_text(value, "xxh3");
    file_prefix self = {.bytes = json_get_integer(value, "bytes", 0)};
    snprintf(self.hash.text, sizeof self.hash.text, "%s", hash ? hash : "");
    return self;
}

static json_t *bookmark_json(const bookmark *self) {
    return json_build("{so sI so}", "records", prefix_json(&self->records), "highest_step", self->highest_step,
                      "charts", prefix_json(&self->charts));
}

bookmark_list bookmarks_read(const char *run_folder) {
    bookmark_list list = {0};
    json_t *saved;
    json_read_file(path_join(run_folder, RUN_BOOKMARKS).text, &saved, &(error){0});
    const json_t *entries = json_object_get(saved, "bookmarks");
    for (size_t i = 0; i < MIN(json_array_size(entries), (size_t)MOST_BOOKMARKS); i++) {
        const json_t *entry = json_array_get(entries, i);
        const bookmark found = {prefix_from(json_object_get(entry, "records")),
                                json_get_integer(entry, "highest_step", INT64_MAX),
                                prefix_from(json_object_get(entry, "charts"))};
        if (prefix_is_of(&found.records, path_join(run_folder, RUN_METRICS).text))
            list.items[list.count++] = found;
    }
    json_decref(saved);
    return list;
}

void bookmarks_add(const char *run_folder, const bookmark *newest) {
    const bookmark_list earlier = bookmarks_read(run_folder);
    json_t *entries = json_build("[o]", bookmark_json(newest)), *saved = json_build("{so}", "bookmarks", entries);
    for (size_t i = 0; i < MIN(earlier.count, (size_t)MOST_BOOKMARKS - 1); i++)
        json_array_append_new(entries, bookmark_json(&earlier.items[i]));
    json_write_file(path_join(run_folder, RUN_BOOKMARKS).text, saved, false, &(error){0});
    json_decref(saved);
}
