#include "paths.h"

#include <errno.h>
#include <locale.h>
#include <sys/stat.h>

#include "base/system/glob.h"
#include "base/system/walk.h"
#include "hub/hub.h"

#define WILDCARDS "*?["

static bool add_entry(folder_walk *walk, const char *path, path_matches *out, error *err) {
    const walk_kind kind = walk_look(walk);
    if (kind == WALK_UNREACHABLE)
        return fail_errno(err, ERR_INPUT, "%s", path);
    if (kind == WALK_SPECIAL)
        return fail(err, ERR_INPUT, "%s is not a regular file, so it could not be read again on resume", path);
    if (kind == WALK_FILE)
        PUSH(&out->paths, text_copy(path));
    return kind == WALK_FILE || walk_enter(walk, err);
}

/* A file, or all files below a folder. */
static bool add_path(const char *root, path_matches *out, error *err) {
    if (stat(root, &(struct stat){0}) != 0) /* also a name that is empty or too long, which cannot be walked */
        return fail_errno(err, ERR_INPUT, "%s", root);
    folder_walk *walk = walk_new(root);
    bool ok = add_entry(walk, walk_next(walk), out, err);
    for (const char *path; ok && (path = walk_next(walk));) {
        if (*path_name(path) == '.')
            PUSH(&out->hidden, text_copy(path));
        else
            ok = add_entry(walk, path, out, err);
    }
    walk_free(walk);
    return ok;
}

static bool search(const char *root, const char *glob, text_list *found, error *err);

/* A link that leads nowhere counts as a match, so that reading it fails with its name. Only two stars go on in the same
 * walk, where a loop of links is an error. Any other glob has an end, and may pass through such a link. */
static bool search_entry(folder_walk *walk, const char *path, const char *glob, int relations, text_list *found,
                         error *err) {
    const walk_kind kind = walk_look(walk);
    if (kind == WALK_UNREACHABLE && (relations & GLOB_BELOW) && errno != ENOENT && errno != ENOTDIR)
        return fail_errno(err, ERR_INPUT, "%s", path);
    if (relations & (kind == WALK_FOLDER ? GLOB_AS_FOLDER : GLOB_AS_FILE))
        PUSH(found, text_copy(path));
    if (kind != WALK_FOLDER || !(relations & GLOB_BELOW))
        return true;
    const char *slash = strchrnul(glob, '/');
    return text_starts(glob, "**/") ? walk_enter(walk, err)
                                    : search(path_join(path, "").text, slash + strspn(slash, "/"), found, err);
}

/* The length of the folders at the start of `text`, up to their last slash, that lie within `plain_bytes` or have no
 * wildcard. */
static size_t spelled_bytes(const char *text, size_t plain_bytes) {
    const char *slash = memrchr(text, '/', plain_bytes + strcspn(text + plain_bytes, WILDCARDS "\\"));
    return slash ? (size_t)(slash + 1 - text) : 0;
}

/* glob() is not used, since it takes two stars for one, and passes over a folder that it may not search. `root` is
 * empty or ends with a slash. */
static bool search(const char *root, const char *glob, text_list *found, error *err) {
    const size_t spelled = spelled_bytes(glob, 0), added_bytes = *root || spelled ? 0 : strlen("./");
    const file_path start = path_format("%s%s%.*s", added_bytes ? "./" : "", root, (int)spelled, glob);
    glob += spelled;
    folder_walk *walk = walk_new(start.text);
    walk_next(walk);
    bool ok = walk_look(walk) == WALK_FOLDER
                  ? walk_enter(walk, err)
                  : errno == ENOENT || errno == ENOTDIR || fail_errno(err, ERR_INPUT, "%s", start.text);
    for (const char *path; ok && (path = walk_next(walk));) {
        const int relations = glob_relate(glob, path + strlen(start.text));
        ok = !relations || search_entry(walk, path + added_bytes, glob, relations, found, err);
    }
    walk_free(walk);
    return ok;
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static bool add_glob(path_matches *out, error *err) {
    const file_path root = path_format("%.*s", (int)out->root_bytes, out->pattern);
    text_list found = {0};
    bool ok = search(root.text, out->pattern + out->root_bytes, &found, err) &&
              (found.count || fail(err, ERR_INPUT, "no file matches %s", out->pattern));
    if (ok)
        qsort(found.items, found.count, sizeof *found.items, compare_paths);
    EACH (path, &found)
        ok = ok && add_path(*path, out, err);
    text_list_free(&found);
    return ok;
}

/* The first `plain_bytes` of the pattern hold no wildcard, whatever their characters. */
static void set_pattern(path_matches *out, const char *pattern, size_t plain_bytes, pattern_form form) {
    out->form = form;
    out->pattern = text_copy(form == PATTERN_FOLDER ? path_join(pattern, "").text : pattern);
    out->root_bytes = spelled_bytes(out->pattern, form == PATTERN_GLOB ? plain_bytes : strlen(out->pattern));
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
    return (is_glob ? add_glob(out, err) : add_path(pattern.text, out, err)) &&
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
