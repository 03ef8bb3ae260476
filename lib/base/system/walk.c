#include "base/system/walk.h"

#include <errno.h>
#include <fts.h>
#include <sys/stat.h>

#include "base/file.h"
#include "base/pulse.h"

struct folder_walk {
    FTS *tree;
    FTSENT *entry;
    bool entered;
};

static int compare_names(const FTSENT **a, const FTSENT **b) {
    return strcmp((*a)->fts_name, (*b)->fts_name);
}

/* FTS_LOGICAL would look at all files of a folder in one call, and the stage would seem frozen meanwhile. */
folder_walk *walk_new(const char *root) {
    folder_walk *walk = NEW(folder_walk);
    walk->tree = fts_open((char *[]){(char *)root, NULL}, FTS_PHYSICAL | FTS_NOSTAT | FTS_NOCHDIR, compare_names);
    if (!walk->tree)
        die("cannot walk through \"%s\": %s", root, strerror(errno));
    return walk;
}

void walk_free(folder_walk *walk) {
    fts_close(walk->tree);
    free(walk);
}

const char *walk_next(folder_walk *walk) {
    if (walk->entry && walk->entry->fts_info == FTS_D && !walk->entered)
        fts_set(walk->tree, walk->entry, FTS_SKIP);
    walk->entered = false;
    pulse();
    do
        walk->entry = fts_read(walk->tree);
    while (walk->entry && walk->entry->fts_info == FTS_DP);
    if (!walk->entry && errno != 0)
        die("cannot walk through a folder: %s", strerror(errno));
    return walk->entry ? walk->entry->fts_path : NULL;
}

static void read_again(folder_walk *walk, int instruction) {
    fts_set(walk->tree, walk->entry, instruction);
    CHECK(fts_read(walk->tree) == walk->entry);
}

walk_kind walk_look(folder_walk *walk) {
    const FTSENT *entry = walk->entry;
    if (entry->fts_info == FTS_NSOK)
        read_again(walk, FTS_AGAIN);
    if (entry->fts_info == FTS_SL)
        read_again(walk, FTS_FOLLOW);
    if (entry->fts_info == FTS_D || entry->fts_info == FTS_DC)
        return WALK_FOLDER;
    if (entry->fts_info == FTS_F || entry->fts_info == FTS_DEFAULT)
        return entry->fts_info == FTS_F ? WALK_FILE : WALK_SPECIAL;
    errno = entry->fts_errno;
    if (entry->fts_info == FTS_SLNONE) /* fts does not keep the cause */
        stat(entry->fts_path, &(struct stat){0});
    return WALK_UNREACHABLE;
}

bool walk_enter(folder_walk *walk, error *err) {
    const file_path path = path_format("%s", walk->entry->fts_path);
    if (walk->entry->fts_info == FTS_DC)
        return fail(err, ERR_INPUT, "%s leads back to a folder above it, which makes a loop of links", path.text);
    walk->entered = true;
    /* Only errno tells of a listing that broke off. ENOENT is that of an entry that has gone since. */
    const bool has_entries = fts_children(walk->tree, 0) != NULL;
    return errno == 0 || (has_entries && errno == ENOENT) || fail_errno(err, ERR_INPUT, "%s", path.text);
}
