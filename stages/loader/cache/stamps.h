/* Whether files have changed: by their stamps, which cost a stat, and by hashes of their content. */
#pragma once

#include "base/file.h"
#include "base/system/stamp.h"
#include "wire/stage.h"

/* The hash of each file's bytes. Those of a large file, and of a large list, are remembered in `memo_folder` under the
 * files' identities, sizes and times, so that a resume or restart need not read the corpus again. */
bool stamp_hash_contents(char *const *paths, size_t count, const char *memo_folder, stage *told, uint64_t *hashes,
                         error *err);
