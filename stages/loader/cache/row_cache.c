#include "row_cache.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/hash.h"
#include "cache_folder.h"
#include "trust.h"

/* The version is part of a file's key. Raise it when the layout, or the rows that some corpus gives, change. */
enum { ROW_CACHE_VERSION = 3, KEPT_FROM_RECORDS = 100000 };

/* Starts the file. The stretches and the starts follow. */
typedef struct {
    uint64_t hash; /* of all the rest */
    int64_t count, tokens, has_targets;
    row_shape shape;
    record_tally over_long, refused;
    int64_t longest_record;
    record_tally left_bare, held_out;
    int64_t other_records;
    size_t stretches, starts;
} header;

static file_path path_of(const char *folder, const corpus *data, const row_selection *selection,
                         const row_rules *rules) {
    const int64_t deciding[] = {ROW_CACHE_VERSION,    data->tokens,     data->records,   data->has_whole_records,
                                rules->seq_len,       rules->pack,      rules->too_long, rules->classifies,
                                rules->keeps_prompts, rules->keeps_most};
    uint64_t key = hash_bytes(hash_bytes(data->fingerprint, deciding, sizeof deciding), selection,
                              offsetof(row_selection, held_out_marks));
    return cache_entry_path(folder, key, ".rows");
}

static uint64_t hash_of(const header *head, const row_set *set) {
    uint64_t hash = hash_bytes(0, &head->count, sizeof *head - sizeof head->hash);
    hash = hash_bytes(hash, set->stretches.items, set->stretches.count * sizeof(stretch));
    return hash_bytes(hash, set->starts.items, set->starts.count * sizeof(int64_t));
}

static bool take_mapped(header *head, size_t bytes, bool is_trusted, row_set *set) {
    if (head->stretches > bytes || head->starts > bytes ||
        sizeof *head + head->stretches * sizeof(stretch) + head->starts * sizeof(int64_t) != bytes)
        return false;
    stretch *stretches = (stretch *)(head + 1);
    *set = (row_set){set->data,
                     set->seq_len,
                     head->count,
                     head->tokens,
                     head->shape,
                     head->has_targets,
                     head->over_long,
                     head->refused,
                     head->longest_record,
                     head->left_bare,
                     head->held_out,
                     head->other_records,
                     .stretches = {stretches, .count = head->stretches},
                     .starts = {(int64_t *)(stretches + head->stretches), .count = head->starts}};
    return is_trusted || hash_of(head, set) == head->hash;
}

static bool map_rows(stage *owner, const char *path, row_set *set) {
    int descriptor = cache_entry_hold(path) ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (descriptor < 0)
        return false;
    struct stat info;
    size_t bytes = fstat(descriptor, &info) == 0 ? (size_t)info.st_size : 0;
    void *mapped = bytes >= sizeof(header) ? mmap(NULL, bytes, PROT_READ, MAP_SHARED, descriptor, 0) : MAP_FAILED;
    close(descriptor);
    if (mapped == MAP_FAILED)
        return false;
    const bool is_trusted = trust_is_inherited(owner, path), ok = take_mapped(mapped, bytes, is_trusted, set);
    if (!ok)
        munmap(mapped, bytes);
    else if (!is_trusted)
        cache_entry_touch(path);
    return ok;
}

/* Not synced, since the hash finds what a power cut leaves. */
static bool write_rows(const char *path, const row_set *set) {
    header head = {0,
                   set->count,
                   set->tokens,
                   set->has_targets,
                   set->shape,
                   set->over_long,
                   set->refused,
                   set->longest_record,
                   set->left_bare,
                   set->held_out,
                   set->other_records,
                   set->stretches.count,
                   set->starts.count};
    head.hash = hash_of(&head, set);
    const cache_bytes pieces[] = {{&head, sizeof head},
                                  {set->stretches.items, set->stretches.count * sizeof(stretch)},
                                  {set->starts.items, set->starts.count * sizeof(int64_t)}};
    return cache_entry_write(path, pieces, COUNT(pieces));
}

row_set row_cache_get(stage *owner, const char *folder, const corpus *data, const row_selection *selection,
                      const row_rules *rules) {
    if (!data->cache || data->records < KEPT_FROM_RECORDS)
        return row_set_new(data, selection, rules);
    file_path path = path_of(folder, data, selection, rules);
    row_set set = {data, .seq_len = rules->seq_len};
    bool is_kept = map_rows(owner, path.text, &set);
    if (!is_kept) {
        stage_progress(owner, 0, "cutting %s records into rows", figure_count(data->records).text);
        set = row_set_new(data, selection, rules);
    }
    if (is_kept || write_rows(path.text, &set))
        trust_bequeath(owner, path.text);
    return set;
}
