#include "formats/new_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "formats/adapter.h"

#define DRAFT ".gradpipe-draft"

bool new_folder_check_vacant(const char *path, error *err) {
    text_list names = {0};
    bool ok = !path_exists(path) || folder_list(path, &names, err);
    EACH (name, &names)
        if (ok && !text_equal(*name, DRAFT) && !text_equal(*name, "lost+found")) /* a fresh volume has the latter */
            ok = fail(err, ERR_INPUT, "%s already holds files; remove it, or name a new folder", path);
    text_list_free(&names);
    return ok;
}

/* Holds the draft until *descriptor is closed, and empties it of what a killed writer left. */
static bool claim(const char *draft, const char *path, int *descriptor, error *err) {
    if (!folder_make(draft, err))
        return false;
    *descriptor = open(draft, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (*descriptor < 0)
        return fail_errno(err, ERR_SYSTEM, "%s", draft);
    if (flock(*descriptor, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return fail(err, ERR_INPUT, "another process is writing %s", path);
    text_list names = {0};
    const bool ok = folder_list(draft, &names, err);
    EACH (name, &names)
        folder_remove(path_join(draft, *name).text);
    text_list_free(&names);
    return ok;
}

/* Without its config, nothing takes the folder for a model. */
static bool move_in(const char *draft, const char *path, error *err) {
    text_list names = {0};
    bool ok = new_folder_check_vacant(path, err) && folder_list(draft, &names, err);
    for (int configs = 0; configs <= 1; configs++)
        EACH (name, &names)
            if (ok && configs == (text_equal(*name, "config.json") || text_equal(*name, ADAPTER_CONFIG)) &&
                rename(path_join(draft, *name).text, path_join(path, *name).text) != 0)
                ok = fail_errno(err, ERR_SYSTEM, "writing %s", path_join(path, *name).text);
    text_list_free(&names);
    return ok && folder_sync(path, err);
}

static bool move_whole(const char *draft, const char *path, error *err) {
    return folder_sync(draft, err) && (rename(draft, path) == 0 || fail_errno(err, ERR_SYSTEM, "creating %s", path)) &&
           folder_sync(path_folder(path).text, err);
}

bool new_folder_write(const char *path, bool (*fill)(void *context, const char *draft, error *err), void *context,
                      error *err) {
    const bool exists = path_exists(path);
    const file_path draft =
        exists ? path_join(path, DRAFT) : path_format("%s/.%s" DRAFT, path_folder(path).text, path_name(path));
    int descriptor = -1;
    bool ok = new_folder_check_vacant(path, err) && claim(draft.text, path, &descriptor, err);
    if (ok) {
        ok = fill(context, draft.text, err) && (exists ? move_in : move_whole)(draft.text, path, err);
        folder_remove(draft.text);
    }
    if (descriptor >= 0)
        close(descriptor);
    return ok;
}
