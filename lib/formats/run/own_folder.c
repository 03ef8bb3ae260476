#include "formats/run/own_folder.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "base/hash.h"
#include "base/system/walk.h"
#include "formats/model_card.h"
#include "formats/run/checkpoint.h"
#include "formats/run/run_folder.h"

#define INDEX "index.json"

static text_list kept_paths;

text_list own_folder_take_kept(void) {
    const text_list taken = kept_paths;
    kept_paths = (text_list){0};
    return taken;
}

static bool list_file(const char *path, const char *name, json_t *files, error *err) {
    struct stat info;
    uint64_t hash;
    if (stat(path, &info) != 0)
        return fail_errno(err, ERR_SYSTEM, "%s", path);
    return hash_file(path, &hash, err) &&
           json_object_set_new(files, name, checkpoint_file_entry(info.st_size, hash)) == 0;
}

bool own_folder_list(const char *draft, json_t *files, error *err) {
    const file_path root = path_join(draft, "");
    folder_walk *walk = walk_new(root.text);
    bool ok = true;
    for (const char *path; ok && (path = walk_next(walk));) {
        const char *name = path + strlen(root.text);
        if (!json_object_get(files, name))
            ok = walk_look(walk) == WALK_FOLDER ? walk_enter(walk, err) : list_file(path, name, files, err);
    }
    walk_free(walk);
    if (!ok)
        err->kind = ERR_SYSTEM;
    return ok;
}

/* The name of the file that has the list, or NULL. */
static const char *list_name(const char *folder) {
    return path_is_taken(path_join(folder, FINAL_STAMP).text) ? FINAL_STAMP
           : path_is_taken(path_join(folder, INDEX).text)     ? INDEX
                                                              : NULL;
}

static json_t *read_list(const char *folder) {
    const char *name = list_name(folder);
    json_t *list = NULL;
    if (text_equal(name, INDEX))
        checkpoint_read_index(folder, &list, &(error){0});
    else if (name)
        json_read_file(path_join(folder, name).text, &list, &(error){0});
    return list;
}

json_t *own_folder_files(const char *folder) {
    json_t *list = read_list(folder), *files = json_incref(json_object_get(list, "files"));
    json_decref(list);
    return files;
}

static bool has_hash(const char *path, const char *expected) {
    uint64_t hash;
    return hash_file(path, &hash, &(error){0}) && text_equal(hash_hex(hash).text, expected);
}

typedef struct {
    const char *folder, *successor;
    const json_t *list;
} leaving_folder;

static bool successor_has_the_same(const leaving_folder *from, const char *name, int64_t bytes) {
    const file_path twin = path_join(from->successor, name);
    struct stat info;
    uint64_t hash;
    return lstat(twin.text, &info) == 0 && S_ISREG(info.st_mode) && info.st_size == bytes &&
           hash_file(twin.text, &hash, &(error){0}) &&
           has_hash(path_join(from->folder, name).text, hash_hex(hash).text);
}

static bool file_is_as_written(const leaving_folder *from, const char *name, int64_t bytes) {
    /* A stamp of the first release lists no files, so it vouches for none. */
    const json_t *entry = json_object_get(json_object_get(from->list, "files"), name);
    /* Reading a checkpoint's tensors again would double the cost of every save. */
    const bool goes_by_size = json_object_get(from->list, "tensors") && text_ends(name, ".safetensors");
    return json_get_integer(entry, "bytes", -1) == bytes &&
           (goes_by_size || has_hash(path_join(from->folder, name).text, json_get_text(entry, "xxh3")));
}

static bool may_be_removed(const leaving_folder *from, const char *name) {
    const file_path path = path_join(from->folder, name);
    struct stat info;
    if (text_equal(name, list_name(from->folder)) || text_starts(name, ".nfs")) /* NFS's own, for a file that is open */
        return true;
    if (lstat(path.text, &info) != 0)
        return false;
    if (S_ISREG(info.st_mode))
        return file_is_as_written(from, name, info.st_size) || successor_has_the_same(from, name, info.st_size);
    text_list names = {0};
    bool all = S_ISDIR(info.st_mode) && folder_list(path.text, &names, &(error){0}) && names.count;
    EACH (inner, &names)
        all = all && may_be_removed(from, path_join(name, *inner).text);
    text_list_free(&names);
    return all;
}

file_path own_folder_free_path(const char *wanted) {
    file_path path = path_format("%s", wanted);
    for (int number = 1; path_is_taken(path.text); number++)
        path = path_format("%s.%d", wanted, number);
    return path;
}

static bool move_under_free_name(const char *path, const char *folder, const char *name, file_path *moved, error *err) {
    *moved = own_folder_free_path(path_join(folder, name).text);
    return folder_make(folder, err) &&
           (rename(path, moved->text) == 0 || fail_errno(err, ERR_SYSTEM, "moving %s to %s", path, moved->text));
}

bool own_folder_set_aside(const char *path, const char *folder, file_path *moved, error *err) {
    return move_under_free_name(path, folder, path_name(path), moved, err);
}

static file_path kept_folder(const char *draft) {
    return path_join(path_folder(draft).text, RUN_KEPT);
}

static bool keep(const char *path, const char *folder, const char *name, error *err) {
    file_path moved;
    if (!move_under_free_name(path, folder, name, &moved, err))
        return false;
    PUSH(&kept_paths, text_copy(moved.text));
    return true;
}

bool own_folder_keep(const char *path, error *err) {
    return keep(path, kept_folder(path).text, path_name(path), err);
}

/* kept/ is no more open to others than the folder that the file comes from. */
static bool keep_entry(const leaving_folder *from, const char *name, error *err) {
    const file_path outer = kept_folder(from->folder), aside = path_join(outer.text, path_name(from->successor));
    struct stat info;
    if (!folder_make(outer.text, err))
        return false;
    if (stat(from->folder, &info) == 0)
        mkdir(aside.text, (info.st_mode & ACCESSPERMS) | S_IRWXU);
    return keep(path_join(from->folder, name).text, aside.text, name, err);
}

/* The model card that gradpipe wrote gives way to the user's. */
static bool has_room_for(const char *folder, const char *name) {
    struct stat info;
    if (!path_is_taken(path_join(folder, name).text))
        return true;
    json_t *list = text_equal(name, MODEL_CARD) ? read_list(folder) : NULL;
    const bool is_ours = list && lstat(path_join(folder, name).text, &info) == 0 && S_ISREG(info.st_mode) &&
                         file_is_as_written(&(leaving_folder){folder, NULL, list}, name, info.st_size);
    json_decref(list);
    return is_ours;
}

static bool move_users_files(const leaving_folder *from, error *err) {
    text_list names = {0};
    bool ok = folder_list(from->folder, &names, err);
    EACH (name, &names) {
        if (!ok || may_be_removed(from, *name))
            continue;
        const file_path home = path_join(from->successor, *name);
        if (!has_room_for(from->successor, *name) || rename(path_join(from->folder, *name).text, home.text) != 0)
            ok = keep_entry(from, *name, err);
    }
    text_list_free(&names);
    return ok;
}

static bool discard(const char *folder, const char *path, error *err) {
    json_t *list = read_list(folder);
    bool ok = true;
    if (list)
        ok = move_users_files(&(leaving_folder){folder, path, list}, err);
    else if (list_name(folder)) /* it was complete, and nothing tells what in it is whose */
        ok = keep(folder, kept_folder(folder).text, path_name(path), err);
    json_decref(list);
    if (ok)
        folder_remove(folder);
    return ok;
}

static file_path old_path(const char *draft) {
    return path_format("%s.old", draft);
}

bool own_folder_discard(const char *draft, const char *path, error *err) {
    const file_path old = old_path(draft);
    if (list_name(old.text) && !path_is_taken(path)) /* the two renames of a replacement were cut short */
        rename(old.text, path);
    return discard(old.text, path, err) && discard(draft, path, err);
}

/* Leaves the folder that was at `path` under the draft's name, or its old_path. */
static bool put_in_place(const char *draft, const char *path, error *err) {
    if (path_exists(path) && renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_EXCHANGE) == 0)
        return true;
    /* This file system cannot swap two names, so `path` is absent for a moment. */
    if (path_exists(path) && rename(path, old_path(draft).text) != 0)
        return fail_errno(err, ERR_SYSTEM, "replacing %s", path);
    return rename(draft, path) == 0 || fail_errno(err, ERR_SYSTEM, "creating %s", path);
}

/* Gives `draft`, and all in it, the permissions of what has the same name at `path`. */
static void inherit_permissions(const char *draft, const char *path) {
    struct stat old, new;
    if (lstat(path, &old) != 0 || lstat(draft, &new) != 0 || (old.st_mode & S_IFMT) != (new.st_mode &S_IFMT))
        return;
    chmod(draft, (old.st_mode & ALLPERMS) | (S_ISDIR(old.st_mode) ? S_IRWXU : S_IRUSR));
    text_list names = {0};
    if (S_ISDIR(old.st_mode))
        folder_list(draft, &names, &(error){0});
    EACH (name, &names)
        inherit_permissions(path_join(draft, *name).text, path_join(path, *name).text);
    text_list_free(&names);
}

bool own_folder_publish(const char *draft, const char *path, error *err) {
    struct stat info;
    const bool replaces = lstat(path, &info) == 0, is_own = replaces && S_ISDIR(info.st_mode) && list_name(path);
    if (is_own)
        inherit_permissions(draft, path);
    return folder_sync(draft, err) &&
           (!replaces || is_own || keep(path, kept_folder(draft).text, path_name(path), err)) &&
           put_in_place(draft, path, err) && folder_sync(path_folder(path).text, err) &&
           own_folder_discard(draft, path, err);
}
