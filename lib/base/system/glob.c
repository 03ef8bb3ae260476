#include "base/system/glob.h"

#include <fnmatch.h>

#include "base/text.h"

static const char *next_part(const char *path) {
    path += strcspn(path, "/");
    return path + strspn(path, "/");
}

static bool first_parts_match(const char *glob, const char *path) {
    char *pattern = text_format("%.*s", (int)strcspn(glob, "/"), glob);
    char *name = text_format("%.*s", (int)strcspn(path, "/"), path);
    const bool matches = text_equal(pattern, name) || fnmatch(pattern, name, FNM_PERIOD) == 0;
    free(pattern);
    free(name);
    return matches;
}

int glob_relate(const char *glob, const char *path) {
    if (!*path)
        return *glob ? GLOB_BELOW : GLOB_AS_FILE | GLOB_AS_FOLDER;
    if (!*glob)
        return *path != '.' && !strstr(path, "/.") ? GLOB_INSIDE : 0;
    if (text_starts(glob, "**/"))
        return (glob_relate(next_part(glob), path) | (*path != '.' ? glob_relate(glob, next_part(path)) : 0)) &
               (GLOB_AS_FILE | GLOB_BELOW);
    return first_parts_match(glob, path) ? glob_relate(next_part(glob), next_part(path)) : 0;
}
