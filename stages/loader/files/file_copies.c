#include "file_copies.h"

#include "base/hash.h"
#include "base/pulse.h"
#include "base/system/stamp.h"
#include "file_names.h"
#include "stages/loader/cache/cache_folder.h"
#include "stages/loader/readers/stream.h"

static bool compare_streams(char *const paths[2], bool *same, error *err) {
    byte_stream streams[2] = {0};
    char raw[2][STREAM_READ_BYTES];
    size_t sizes[2] = {1, 1};
    bool ok = stream_open(&streams[0], paths[0], err) && stream_open(&streams[1], paths[1], err);
    for (*same = true; ok && *same && sizes[0]; pulse()) {
        ok = stream_read(&streams[0], raw[0], &sizes[0], err) && stream_read(&streams[1], raw[1], &sizes[1], err);
        *same = ok && sizes[0] == sizes[1] && memcmp(raw[0], raw[1], sizes[0]) == 0;
    }
    stream_close(&streams[0]);
    stream_close(&streams[1]);
    return ok;
}

/* That two large files are equal is remembered, so that a restart need not decompress them again. */
static bool compare_contents(char *const paths[2], const char *cache_folder, bool *same, error *err) {
    enum { REMEMBERED_FROM_BYTES = 1 << 20 };
    const file_stamp before = stamp_of_files(paths, 2);
    const file_path memo = cache_entry_path(cache_folder, hash_text(before.identity, "equal"), ".hash");
    buffer remembered = {0};
    *same = cache_entry_read(memo.text, &remembered);
    free(remembered.items);
    if (*same)
        return true;
    if (!compare_streams(paths, same, err))
        return false;
    if (*same && before.is_sound && before.bytes >= REMEMBERED_FROM_BYTES)
        cache_entry_keep(memo.text, &before.identity, sizeof before.identity);
    return true;
}

/* Images are compared one by one when they are read, and other files among them are passed over. */
static bool may_be_read_whole(const file_choice *choice, const char *path) {
    return !choice->takes_images || strstr(path_name(path), ".tar") || strstr(path_name(path), "-idx");
}

/* For each path, the index of the one that it is named after, or -1. */
static int64_t *find_originals(const file_choice *choice, const text_list *paths) {
    json_t *indices = json_object();
    for (size_t i = 0; i < paths->count; i++)
        if (may_be_read_whole(choice, paths->items[i]))
            json_object_set_new_nocheck(indices, paths->items[i], json_integer((json_int_t)i));
    int64_t *originals = NEW_ARRAY(int64_t, paths->count);
    for (size_t i = 0; i < paths->count; i++)
        originals[i] = may_be_read_whole(choice, paths->items[i])
                           ? json_get_integer(indices, name_of_original(paths->items[i]).text, -1)
                           : -1;
    json_decref(indices);
    return originals;
}

bool drop_named_copies(const file_choice *choice, path_matches *source, const bool *is_held_out,
                       const char *cache_folder, error *err) {
    const size_t count = source->paths.count;
    int64_t *originals = find_originals(choice, &source->paths);
    char **causes = NEW_ARRAY(char *, count);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        if (originals[i] < 0)
            continue;
        char *const pair[] = {source->paths.items[i], source->paths.items[originals[i]]};
        const bool is_named = !source_is_outright(source) && json_object_get(choice->outright, pair[0]);
        bool same;
        ok = compare_contents(pair, cache_folder, &same, err) &&
             (same || is_named || is_held_out[i] ||
              fail(err, ERR_INPUT,
                   "%s is named as a copy of %s, but their contents differ; move one of them away, or name the files "
                   "to read one by one",
                   pair[0], pair[1]));
        const size_t dropped = is_held_out[i] ? (size_t)originals[i] : i;
        if (ok && same && !causes[dropped])
            causes[dropped] = is_held_out[i] ? text_format("it has the content of %s, which is held out", pair[0])
                                             : text_format("it has the content of %s", pair[1]);
    }
    for (size_t i = 0; i < count; i++) {
        if (causes[i]) {
            json_object_del(choice->ignored->notable, source->paths.items[i]); /* another key may have passed it over */
            source_ignore(source, i, choice->takes_images ? choice->ignored->plain : choice->ignored->notable,
                          causes[i]);
        }
        free(causes[i]);
    }
    source_compact(source);
    free(causes);
    free(originals);
    return ok;
}
