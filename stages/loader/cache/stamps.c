#include "stamps.h"

#include "base/hash.h"
#include "cache_folder.h"

enum { REMEMBERED_FROM_BYTES = 32 << 20, REMEMBERED_FROM_FILES = 256 };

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
