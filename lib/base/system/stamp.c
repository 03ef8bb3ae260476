#include "base/system/stamp.h"

#include <math.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/pulse.h"

/* A write in the same tick of the file system's clock would leave a file's times as they are. */
static bool is_settled(struct timespec changed) {
    double tick_seconds = changed.tv_nsec ? STAMP_TICK_SECONDS : 2;
    return fabs(clock_unix_seconds() - ((double)changed.tv_sec + (double)changed.tv_nsec * 1e-9)) > tick_seconds;
}

void stamp_add(file_stamp *self, const struct stat *info) {
    const int64_t identity[] = {(int64_t)info->st_dev, (int64_t)info->st_ino, info->st_size,
                                info->st_mtim.tv_sec,  info->st_mtim.tv_nsec, info->st_ctim.tv_sec,
                                info->st_ctim.tv_nsec};
    self->identity = hash_bytes(self->identity, identity, sizeof identity);
    self->bytes += info->st_size;
    self->is_sound &= is_settled(info->st_ctim);
}

file_stamp stamp_of_files(char *const *paths, size_t count) {
    file_stamp found = {.is_sound = true};
    for (size_t i = 0; i < count; i++) {
        struct stat info = {0};
        found.is_sound &= stat(paths[i], &info) == 0;
        stamp_add(&found, &info);
        pulse();
    }
    return found;
}

uint64_t stamp_identity(const char *path) {
    struct stat info;
    file_stamp found = {0};
    if (stat(path, &info) == 0)
        stamp_add(&found, &info);
    return found.identity;
}
