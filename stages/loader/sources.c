#include "sources.h"

#include <glob.h>
#include <sys/stat.h>

#include "base/hash.h"
#include "formats/hub.h"

enum { DEEPEST_FOLDER = 32, REMEMBERED_FROM_BYTES = 32 << 20 };

static bool add_path(const char *path, int depth, text_list *paths, error *err) {
    struct stat info;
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

bool source_hash(const char *path, const char *memo_folder, uint64_t *hash, error *err) {
    struct stat info;
    if (stat(path, &info) != 0 || info.st_size < REMEMBERED_FROM_BYTES)
        return hash_file(path, hash, err);
    const int64_t identity[] = {(int64_t)info.st_dev, (int64_t)info.st_ino, info.st_size,        info.st_mtim.tv_sec,
                                info.st_mtim.tv_nsec, info.st_ctim.tv_sec,  info.st_ctim.tv_nsec};
    file_path memo = path_format("%s/%s.hash", memo_folder, hash_hex(hash_bytes(0, identity, sizeof identity)).text);
    buffer remembered = {0};
    error ignored;
    bool known = file_read(memo.text, &remembered, &ignored) && remembered.count == sizeof *hash;
    if (known)
        memcpy(hash, remembered.items, sizeof *hash);
    free(remembered.items);
    if (known)
        return true;
    if (!hash_file(path, hash, err))
        return false;
    file_replace(memo.text, hash, sizeof *hash, true, &ignored); /* without it the next start is only slower */
    return true;
}
