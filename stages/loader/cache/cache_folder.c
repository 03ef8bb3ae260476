#include "cache_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/pulse.h"

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool has_home(void) {
    return *path_in_cache("tokens").text;
}

file_path cache_folder_path(const char *typed) {
    if (typed)
        return path_expand(typed);
    if (!has_home())
        return path_format("%s/gradpipe-%d-tokens", variable("TMPDIR") ? variable("TMPDIR") : "/tmp", (int)geteuid());
    return path_in_cache("tokens");
}

/* Anybody may have made a name in the temporary folder first, also as a link. In a home folder a link is the user's
 * own, and root may be at work in somebody else's home. */
static bool make_private(const char *path, error *err) {
    struct stat info;
    if ((has_home() ? stat(path, &info) : lstat(path, &info)) != 0)
        return fail_errno(err, ERR_INPUT, "%s", path);
    if (S_ISDIR(info.st_mode) && info.st_uid == geteuid()) {
        if (info.st_mode & 077)
            chmod(path, 0700); /* where the file system has no modes, there is nothing more to do */
        return true;
    }
    return has_home() || fail(err, ERR_INPUT, "%s is a link or another user's folder, so it is not private", path);
}

bool cache_folder_prepare(const char *typed, error *err) {
    const file_path path = cache_folder_path(typed);
    const bool ok = folder_make(path_folder(path.text).text, err) &&
                    (mkdir(path.text, 0700) == 0 || folder_make(path.text, err)) &&
                    (typed || make_private(path.text, err));
    if (!ok)
        err->kind = ERR_INPUT; /* as for run.dir: trying again cannot help */
    return ok || wrap(err, "the token cache (loader.cache moves it)");
}

file_path cache_entry_path(const char *folder, uint64_t key, const char *ending) {
    return path_format("%s/%s%s", folder, hash_hex(hash_number(key, geteuid())).text, ending);
}

/* Some file systems show every file as one user's, so the folder's owner counts as the user too: that one could replace
 * any entry anyway. */
static bool is_own(const char *path, const struct stat *info) {
    struct stat folder;
    return S_ISREG(info->st_mode) &&
           (info->st_uid == geteuid() || (stat(path_folder(path).text, &folder) == 0 && folder.st_uid == info->st_uid));
}

/* A mapping keeps the open file, and so its lock, without using up a descriptor for each of thousands of shards. */
static void keep_locked(int descriptor) {
    if (TEMP_FAILURE_RETRY(flock(descriptor, LOCK_SH)) == 0)
        (void)mmap(NULL, 1, PROT_NONE, MAP_SHARED, descriptor, 0);
}

bool cache_entry_hold(const char *path) {
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat info;
    if (descriptor < 0)
        return false;
    const bool ok = fstat(descriptor, &info) == 0 && is_own(path, &info);
    if (ok)
        keep_locked(descriptor);
    close(descriptor);
    return ok;
}

void cache_entry_touch(const char *path) {
    utimensat(AT_FDCWD, path, NULL, 0);
}

bool cache_entry_write(const char *path, const cache_bytes *pieces, size_t count) {
    const file_path draft = path_format("%s.%d", path, (int)getpid());
    const int descriptor = open(draft.text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, CACHE_ENTRY_MODE);
    if (descriptor < 0)
        return false;
    keep_locked(descriptor);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = descriptor_write(descriptor, pieces[i].bytes, pieces[i].size);
    ok = close(descriptor) == 0 && ok && rename(draft.text, path) == 0;
    if (!ok)
        unlink(draft.text);
    return ok;
}

bool cache_entry_keep(const char *path, const void *bytes, size_t size) {
    const uint64_t hash = hash_bytes(0, bytes, size);
    return cache_entry_write(path, (const cache_bytes[]){{bytes, size}, {&hash, sizeof hash}}, 2);
}

bool cache_entry_read(const char *path, buffer *out) {
    uint64_t hash;
    error ignored;
    if (!cache_entry_hold(path) || !file_read(path, out, &ignored) || out->count < sizeof hash)
        return false;
    out->count -= sizeof hash;
    memcpy(&hash, out->items + out->count, sizeof hash);
    cache_entry_touch(path);
    return hash == hash_bytes(0, out->items, out->count);
}

/* KEY.ENDING, and for a draft .draft, .records or a process id after that. */
static bool is_entry_name(const char *name) {
    enum { KEY_DIGITS = 16 };
    static const char *const endings[] = {".tokens", ".rows", ".hash", ".images", ".overlap"};
    if (strspn(name, "0123456789abcdef") != KEY_DIGITS || strlen(name) >= sizeof(cache_entry){0}.name)
        return false;
    for (size_t i = 0; i < COUNT(endings); i++) {
        if (!text_starts(name + KEY_DIGITS, endings[i]))
            continue;
        const char *rest = name + KEY_DIGITS + strlen(endings[i]);
        return text_equal(rest, ".draft") || text_equal(rest, ".records") || !rest[strspn(rest, ".0123456789")];
    }
    return false;
}

/* A descriptor that keeps all others from holding the entry, or -1 if one does. */
static int lock_alone(const char *path) {
    const int descriptor = open(path, O_RDWR | O_CLOEXEC | O_NOFOLLOW);
    if (descriptor < 0 || flock(descriptor, LOCK_EX | LOCK_NB) == 0)
        return descriptor;
    close(descriptor);
    return -1;
}

static int compare_use(const void *a, const void *b) {
    const cache_entry *x = a, *y = b;
    if (x->used.tv_sec != y->used.tv_sec)
        return x->used.tv_sec < y->used.tv_sec ? -1 : 1;
    return x->used.tv_nsec != y->used.tv_nsec ? (x->used.tv_nsec < y->used.tv_nsec ? -1 : 1) : strcmp(x->name, y->name);
}

static cache_listing list_entries(const char *folder) {
    cache_listing entries = {0};
    text_list names = {0};
    error ignored; /* an absent folder is an empty cache */
    folder_list(folder, &names, &ignored);
    EACH (name, &names) {
        const file_path path = path_join(folder, *name);
        struct stat info;
        if (!is_entry_name(*name) || lstat(path.text, &info) != 0 || !is_own(path.text, &info))
            continue;
        if (info.st_mode & 077) /* earlier releases left the mode to the umask */
            chmod(path.text, CACHE_ENTRY_MODE);
        cache_entry entry = {.bytes = info.st_size, .used = info.st_mtim};
        snprintf(entry.name, sizeof entry.name, "%s", *name);
        PUSH(&entries, entry);
        pulse();
    }
    text_list_free(&names);
    if (entries.count)
        qsort(entries.items, entries.count, sizeof *entries.items, compare_use);
    return entries;
}

cache_listing cache_folder_list(const char *folder) {
    cache_listing entries = list_entries(folder);
    EACH (entry, &entries) {
        const int descriptor = lock_alone(path_join(folder, entry->name).text);
        entry->is_held = descriptor < 0 && errno == EWOULDBLOCK;
        if (descriptor >= 0)
            close(descriptor);
    }
    return entries;
}

int64_t cache_folder_trim(const char *folder, int64_t limit_bytes) {
    cache_listing entries = list_entries(folder);
    int64_t bytes = 0, freed = 0;
    EACH (entry, &entries)
        bytes += entry->bytes;
    EACH (entry, &entries) {
        if (limit_bytes && bytes - freed <= limit_bytes)
            break;
        const file_path path = path_join(folder, entry->name);
        const int descriptor = lock_alone(path.text);
        if (descriptor < 0)
            continue;
        freed += unlink(path.text) == 0 ? entry->bytes : 0;
        close(descriptor);
        pulse();
    }
    free(entries.items);
    return freed;
}
