#include "paths.h"

#include <glob.h>
#include <sys/stat.h>

#include "base/pulse.h"
#include "formats/hub.h"

enum { DEEPEST_FOLDER = 32 };

static bool refuse_depth(const char *path, error *err) {
    return fail(err, ERR_INPUT, "%s lies more than %d folders deep; is there a loop of links?", path, DEEPEST_FOLDER);
}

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
        return refuse_depth(path, err);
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

/* A pattern that matches this path alone. */
static char *escaped(const char *path) {
    buffer pattern = {0};
    for (; *path; path++)
        buffer_print(&pattern, "%s%c", strchr("*?[\\", *path) ? "\\" : "", *path);
    return pattern.items;
}

static void match_files(const char *pattern, text_list *files) {
    text_list matches = glob_list(pattern, GLOB_MARK);
    EACH (match, &matches)
        if (!text_ends(*match, "/"))
            PUSH(files, text_copy(*match));
    text_list_free(&matches);
}

/* glob() takes two stars for one, and would silently miss every file at another depth. Depth first, so that a loop of
 * links is found before it has multiplied the files. */
static bool match_any_depth(const char *pattern, int depth, text_list *files, error *err) {
    const char *stars = find_any_depth(pattern);
    if (!stars) {
        match_files(pattern, files);
        return true;
    }
    const int above = (int)(stars - pattern);
    text_list folders = glob_list(path_format("%.*s*/", above, pattern).text, 0);
    bool ok = match_any_depth(path_format("%.*s%s", above, pattern, stars + strlen("**/")).text, depth, files, err);
    for (size_t i = 0; ok && i < folders.count; i++) {
        char *folder = escaped(folders.items[i]);
        ok = depth + 1 < DEEPEST_FOLDER
                 ? match_any_depth(path_format("%s%s", folder, stars).text, depth + 1, files, err)
                 : refuse_depth(folders.items[i], err);
        free(folder);
        pulse();
    }
    text_list_free(&folders);
    return ok;
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static bool add_pattern(const char *pattern, text_list *paths, error *err) {
    if (path_exists(pattern) || !strpbrk(pattern, "*?["))
        return add_path(pattern, 0, paths, err);
    text_list matches = {0};
    bool ok = true;
    if (find_any_depth(pattern))
        ok = match_any_depth(pattern, 0, &matches, err);
    else
        matches = glob_list(pattern, 0);
    if (ok && !matches.count)
        return fail(err, ERR_INPUT, "no file matches %s", pattern);
    if (ok)
        qsort(matches.items, matches.count, sizeof *matches.items, compare_paths);
    for (size_t i = 0; ok && i < matches.count; i++)
        if (i == 0 || !text_equal(matches.items[i], matches.items[i - 1]))
            ok = add_path(matches.items[i], 0, paths, err);
    text_list_free(&matches);
    return ok;
}

bool paths_expand(const text_list *patterns, text_list *paths, error *err) {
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
