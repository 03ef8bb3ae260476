#include "paths.h"

#include <errno.h>
#include <fnmatch.h>
#include <locale.h>
#include <sys/stat.h>

#include "base/pulse.h"
#include "hub/hub.h"

enum { DEEPEST_FOLDER = 32 };

#define WILDCARDS "*?["

static bool refuse_depth(const char *path, error *err) {
    return fail(err, ERR_INPUT, "%s lies more than %d folders deep; is there a loop of links?", path, DEEPEST_FOLDER);
}

static bool add_path(const char *path, int depth, path_matches *out, error *err) {
    struct stat info;
    pulse();
    if (stat(path, &info) != 0)
        return fail_errno(err, ERR_INPUT, "%s", path);
    if (S_ISREG(info.st_mode)) {
        PUSH(&out->paths, text_copy(path));
        return true;
    }
    if (!S_ISDIR(info.st_mode))
        return fail(err, ERR_INPUT, "%s is not a regular file, so it could not be read again on resume", path);
    if (depth == DEEPEST_FOLDER)
        return refuse_depth(path, err);
    text_list names = {0};
    bool ok = folder_list(path, &names, err);
    EACH (name, &names) {
        if (**name == '.')
            PUSH(&out->hidden, text_copy(path_join(path, *name).text));
        else
            ok = ok && add_path(path_join(path, *name).text, depth + 1, out, err);
    }
    text_list_free(&names);
    return ok;
}

/* glob() is not used, since it takes two stars for one, and passes over a folder that it may not search. */
typedef struct {
    bool takes_folders; /* as matches, and so all that is in them */
    text_list found;
} glob_search;

static bool search_folder(glob_search *search, const char *folder, const char *rest, int depth, error *err);

static bool is_absence(int cause) {
    return cause == ENOENT || cause == ENOTDIR;
}

/* `rest` is what the pattern has after the name that `path` matched: nothing, or a slash and more. */
static bool follow(glob_search *search, const char *path, const char *rest, int depth, error *err) {
    struct stat info;
    if (lstat(path, &info) != 0)
        return is_absence(errno) || fail_errno(err, ERR_INPUT, "%s", path);
    const bool leads_on = stat(path, &info) == 0;
    if (!leads_on && *rest && errno != ENOENT)
        return fail_errno(err, ERR_INPUT, "%s", path);
    const bool is_folder = leads_on && S_ISDIR(info.st_mode);
    if (*rest)
        return !is_folder || search_folder(search, path_join(path, "").text, rest + strspn(rest, "/"), depth + 1, err);
    if (!is_folder || search->takes_folders)
        PUSH(&search->found, text_copy(path));
    return true;
}

/* `folder` is empty or ends with a slash. Depth first, so that a loop of links is found before it has multiplied the
 * files. */
static bool search_folder(glob_search *search, const char *folder, const char *rest, int depth, error *err) {
    if (depth == DEEPEST_FOLDER)
        return refuse_depth(folder, err);
    const size_t size = strcspn(rest, "/");
    const file_path wanted = path_format("%.*s", (int)size, rest);
    if (!strpbrk(wanted.text, WILDCARDS "\\"))
        return follow(search, path_format("%s%s", folder, wanted.text).text, rest + size, depth, err);
    const bool is_any_depth = text_starts(rest, "**/");
    const file_path deeper = path_format("/%s", rest);
    text_list names = {0};
    bool ok = (!is_any_depth || search_folder(search, folder, rest + size + strspn(rest + size, "/"), depth, err)) &&
              folder_list(*folder ? folder : ".", &names, err);
    EACH (name, &names)
        if (ok && fnmatch(wanted.text, *name, FNM_PERIOD) == 0)
            ok = follow(search, path_format("%s%s", folder, *name).text, is_any_depth ? deeper.text : rest + size,
                        depth, err);
    text_list_free(&names);
    pulse();
    return ok;
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static bool add_glob(path_matches *out, error *err) {
    const char *rest = out->pattern + out->root_bytes;
    const file_path root = path_format("%.*s", (int)out->root_bytes, out->pattern);
    glob_search search = {.takes_folders = !text_starts(rest, "**/") && !strstr(rest, "/**/")};
    const text_list *found = &search.found;
    struct stat info;
    const bool has_root = !out->root_bytes || stat(root.text, &info) == 0 || !is_absence(errno);
    bool ok = (!has_root || search_folder(&search, root.text, rest, 0, err)) &&
              (found->count || fail(err, ERR_INPUT, "no file matches %s", out->pattern));
    if (ok)
        qsort(found->items, found->count, sizeof *found->items, compare_paths);
    for (size_t i = 0; ok && i < found->count; i++)
        if (i == 0 || !text_equal(found->items[i], found->items[i - 1]))
            ok = add_path(found->items[i], 0, out, err);
    text_list_free(&search.found);
    return ok;
}

/* The first `plain_bytes` of the pattern hold no wildcard, whatever their characters. */
static void set_pattern(path_matches *out, const char *pattern, size_t plain_bytes, pattern_form form) {
    out->form = form;
    out->pattern = text_copy(form == PATTERN_FOLDER ? path_join(pattern, "").text : pattern);
    const size_t spelled =
        form == PATTERN_GLOB ? plain_bytes + strcspn(pattern + plain_bytes, WILDCARDS "\\") : strlen(out->pattern);
    const char *slash = memrchr(out->pattern, '/', spelled);
    out->root_bytes = slash ? (size_t)(slash + 1 - out->pattern) : 0;
}

static bool match_on_hub(path_matches *out, error *err) {
    file_path folder;
    const char *glob;
    if (!hub_list_data(out->typed, &folder, &glob, &out->paths, err))
        return false;
    const file_path pattern = path_join(folder.text, glob);
    set_pattern(out, pattern.text, strlen(folder.text),
                text_equal(pattern.text, out->paths.items[0])    ? PATTERN_FILE
                : text_starts(out->paths.items[0], pattern.text) ? PATTERN_FOLDER
                                                                 : PATTERN_GLOB);
    return true;
}

static bool match_here(path_matches *out, error *err) {
    const file_path pattern = path_expand(out->typed);
    const bool is_glob = !path_exists(pattern.text) && strpbrk(pattern.text, WILDCARDS);
    set_pattern(out, pattern.text, 0,
                is_glob                        ? PATTERN_GLOB
                : path_is_folder(pattern.text) ? PATTERN_FOLDER
                                               : PATTERN_FILE);
    return (is_glob ? add_glob(out, err) : add_path(pattern.text, 0, out, err)) &&
           (out->paths.count || fail(err, ERR_INPUT, "%s holds no file", pattern.text));
}

bool paths_match(const char *typed, path_matches *out, error *err) {
    *out = (path_matches){.typed = typed};
    const locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL); /* so that ? matches a character, not a byte */
    const locale_t before = uselocale(utf8);
    const bool ok = hub_is_address(typed) ? match_on_hub(out, err) : match_here(out, err);
    uselocale(before);
    if (utf8)
        freelocale(utf8);
    return ok;
}

bool paths_fetch(const path_matches *matches, error *err) {
    return !hub_is_address(matches->typed) || hub_fetch_data(matches->typed, &matches->paths, err);
}

void path_matches_free(path_matches *matches) {
    free(matches->pattern);
    text_list_free(&matches->paths);
    text_list_free(&matches->hidden);
    *matches = (path_matches){0};
}
