#include "sources.h"

#include <glob.h>
#include <math.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/pulse.h"
#include "formats/hub.h"

enum { DEEPEST_FOLDER = 32, REMEMBERED_FROM_BYTES = 32 << 20, REMEMBERED_FROM_FILES = 256 };

static bool add_path(const char *path, int depth, text_list *paths, error *err) {
    struct stat info;
    pulse();
    if (stat(path, &info) != 0)
        return fail_errno(err, ERR_INPUT, "%s", path);
    if (S_ISREG(info.st_mode)) {
        PUSH(paths, text_copy(path));
        return true;
    }
    if (!S_ISDIR(info.st_mode))
        return fail(err, ERR_INPUT, "%s is not a regular file, so it could not be read again on resume", path);
    if (depth == DEEPEST_FOLDER)
        return fail(err, ERR_INPUT, "%s lies more than %d folders deep; is there a loop of links?", path,
                    DEEPEST_FOLDER);
    text_list names = {0};
    bool ok = folder_list(path, &names, err);
    EACH (name, &names)
        ok = ok && (**name == '.' || add_path(path_join(path, *name).text, depth + 1, paths, err));
    text_list_free(&names);
    return ok;
}

/* Sorted by bytes, since no locale is ever set. With GLOB_MARK, a folder's name ends in a slash. */
static text_list glob_list(const char *pattern, int flags) {
    text_list matches = {0};
    glob_t found;
    if (glob(pattern, flags, NULL, &found) != 0)
        return matches;
    for (size_t i = 0; i < found.gl_pathc; i++)
        PUSH(&matches, text_copy(found.gl_pathv[i]));
    globfree(&found);
    return matches;
}

/* Where the pattern has two stars as a folder's whole name, or NULL. */
static const char *find_any_depth(const char *pattern) {
    const char *inner = strstr(pattern, "/**/");
    return text_starts(pattern, "**/") ? pattern : inner ? inner + 1 : NULL;
}

/* glob() takes two stars for one, and would silently miss every file at another depth. */
static void match_any_depth(const char *pattern, text_list *files) {
    const char *stars = find_any_depth(pattern);
    if (!stars) {
        text_list matches = glob_list(pattern, GLOB_MARK);
        EACH (match, &matches)
            if (!text_ends(*match, "/"))
                PUSH(files, text_copy(*match));
        text_list_free(&matches);
        return;
    }
    file_path folders = path_format("%.*s", (int)(stars - pattern), pattern);
    for (size_t depth = 0, more = 1; more && depth < DEEPEST_FOLDER; depth++) {
        match_any_depth(path_format("%s%s", folders.text, stars + strlen("**/")).text, files);
        folders = path_format("%s*/", folders.text);
        text_list deeper = glob_list(folders.text, 0);
        more = deeper.count;
        text_list_free(&deeper);
    }
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static bool add_pattern(const char *pattern, text_list *paths, error *err) {
    if (path_exists(pattern) || !strpbrk(pattern, "*?["))
        return add_path(pattern, 0, paths, err);
    text_list matches = {0};
    if (find_any_depth(pattern))
        match_any_depth(pattern, &matches);
    else
        matches = glob_list(pattern, 0);
    if (!matches.count)
        return fail(err, ERR_INPUT, "no file matches %s", pattern);
    qsort(matches.items, matches.count, sizeof *matches.items, compare_paths);
    bool ok = true;
    for (size_t i = 0; ok && i < matches.count; i++)
        if (i == 0 || !text_equal(matches.items[i], matches.items[i - 1]))
            ok = add_path(matches.items[i], 0, paths, err);
    text_list_free(&matches);
    return ok;
}

bool sources_expand(const text_list *patterns, text_list *paths, error *err) {
    EACH (typed, patterns) {
        file_path pattern = path_expand(*typed);
        size_t before = paths->count;
        if (!(hub_is_address(*typed) ? hub_fetch_data(*typed, paths, err) : add_pattern(pattern.text, paths, err)))
            return false;
        if (paths->count == before)
            return fail(err, ERR_INPUT, "%s holds no file", pattern.text);
    }
    return true;
}

/* What tells that files have not changed, and where their hashes are remembered under that. */
typedef struct {
    file_path path;
    int64_t bytes;
    bool is_sound;
} memo;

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

uint64_t source_identity(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? hash_identity(0, &info) : 0;
}

source_stamp sources_stamp(char *const *paths, size_t count) {
    source_stamp found = {.is_sound = true};
    for (size_t i = 0; i < count; i++) {
        struct stat info = {0};
        found.is_sound &= stat(paths[i], &info) == 0 && is_settled(info.st_ctim);
        found.identity = hash_identity(found.identity, &info);
        found.bytes += info.st_size;
        pulse();
    }
    return found;
}

static memo memo_of(char *const *paths, size_t count, const char *folder) {
    const source_stamp stamp = sources_stamp(paths, count);
    return (memo){path_format("%s/%s.hash", folder, hash_hex(stamp.identity).text), stamp.bytes, stamp.is_sound};
}

static bool recall(const memo *of, uint64_t *hashes, size_t count) {
    buffer remembered = {0};
    error ignored;
    bool known = file_read(of->path.text, &remembered, &ignored) && remembered.count == count * sizeof *hashes;
    if (known)
        memcpy(hashes, remembered.items, remembered.count);
    free(remembered.items);
    return known;
}

bool sources_hash(char *const *paths, size_t count, const char *memo_folder, stage *told, uint64_t *hashes,
                  error *err) {
    const memo before = memo_of(paths, count, memo_folder);
    bool is_large = before.bytes >= REMEMBERED_FROM_BYTES || count >= REMEMBERED_FROM_FILES;
    if (is_large && recall(&before, hashes, count))
        return true;
    if (count == 1)
        stage_progress(told, 0, "reading %s", paths[0]);
    for (size_t i = 0; i < count; i++)
        if (!(count == 1 ? hash_file(paths[0], hashes, err)
                         : sources_hash(paths + i, 1, memo_folder, told, hashes + i, err)))
            return false;
    error ignored; /* without it the next start is only slower */
    if (is_large && before.is_sound)
        file_replace(before.path.text, hashes, count * sizeof *hashes, true, &ignored);
    return true;
}
