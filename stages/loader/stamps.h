/* Whether files have changed: by their stamps, which cost a stat, and by hashes of their content. */
#pragma once

#include "base/file.h"
#include "wire/stage.h"

/* A hash of a file's device, inode, size and times. */
uint64_t stamp_identity(const char *path);

/* The same over several files. It is not sound if one is absent, or so new that a write could leave its times alone. */
typedef struct {
    uint64_t identity;
    int64_t bytes;
    bool is_sound;
} file_stamp;

file_stamp stamp_of_files(char *const *paths, size_t count);

/* The hash of each file's bytes. Those of a large file, and of a large list, are remembered in `memo_folder` under the
 * files' identities, sizes and times, so that a resume or restart need not read the corpus again. */
bool stamp_hash_contents(char *const *paths, size_t count, const char *memo_folder, stage *told, uint64_t *hashes,
                         error *err);
