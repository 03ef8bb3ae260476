#include "stamps.h"

#include <math.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/pulse.h"
#include "cache_folder.h"

enum { REMEMBERED_FROM_BYTES = 32 << 20, REMEMBERED_FROM_FILES = 256 };

/* A write in the same tick of the file system's clock would leave a file's times as they are. */
static bool is_settled(struct timespec changed) {
    double tick_seconds = changed.tv_nsec ? 0.02 : 2;
    return fabs(clock_unix_seconds() - ((double)changed.tv_sec + (double)changed.tv_nsec * 1e-9)) > tick_seconds;
}

static uint64_t hash_identity(uint64_t seed, const struct stat *info) {
    const int64_t identity[] = {(int64_t)info->st_dev, (int64_t)info->st_ino, info->st_size,
                                info->st_mtim.tv_sec,  info->st_mtim.tv_nsec, info->st_ctim.tv_sec,
                                info->st_ctim.tv_nsec};
    return hash_bytes(seed, identity, sizeof identity);
}

uint64_t stamp_identity(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? hash_identity(0, &info) : 0;
}

file_stamp stamp_of_files(char *const *paths, size_t count) {
    file_stamp found = {.is_sound = true};
    for (size_t i = 0; i < count; i++) {
        struct stat info = {0};
        found.is_sound &= stat(paths[i], &info) == 0 && is_settled(info.st_ctim);
        found.identity = hash_identity(found.identity, &info);
        found.bytes += info.st_size;
        pulse();
    }
    return found;
}

static bool recall(const char *memo, uint64_t *hashes, size_t count) {
    buffer remembered = {0};
    const bool known = cache_entry_read(memo, &remembered) && remembered.count == count * sizeof *hashes;
    if (known)
        memcpy(hashes, remembered.items, remembered.count);
    free(remembered.items);
    return known;
}

bool stamp_hash_contents(char *const *paths, size_t count, const char *memo_folder, stage *told, uint64_t *hashes,
                         error *err) {
    const file_stamp before = stamp_of_files(paths, count);
    const file_path memo = cache_entry_path(memo_folder, before.identity, ".hash");
    bool is_large = before.bytes >= REMEMBERED_FROM_BYTES || count >= REMEMBERED_FROM_FILES;
    if (is_large && recall(memo.text, hashes, count))
        return true;
    if (count == 1)
        stage_progress(told, 0, "reading %s", paths[0]);
    for (size_t i = 0; i < count; i++)
        if (!(count == 1 ? hash_file(paths[0], hashes, err)
                         : stamp_hash_contents(paths + i, 1, memo_folder, told, hashes + i, err)))
            return false;
    if (is_large && before.is_sound) /* without it the next start is only slower */
        cache_entry_keep(memo.text, hashes, count * sizeof *hashes);
    return true;
}
