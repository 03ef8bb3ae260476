#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/decoder.h"
#include "base/pulse.h"

file_path path_format(const char *format, ...) {
    file_path path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

file_path path_join(const char *folder, const char *name) {
    return path_format("%s%s%s", folder, text_ends(folder, "/") ? "" : "/", name);
}

file_path path_folder(const char *path) {
    int size = (int)(path_name(path) - path);
    return size ? path_format("%.*s", MAX(size - 1, 1), path) : path_format(".");
}

const char *path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

file_path path_programs(void) {
    file_path self = {{0}};
    if (readlink("/proc/self/exe", self.text, PATH_MAX) < 0)
        die("cannot find this program through /proc/self/exe: %s", strerror(errno));
    return path_folder(self.text);
}

file_path path_expand(const char *typed) {
    if (text_starts(typed, "share:"))
        return path_format("%s/share/gradpipe/%s", path_folder(path_programs().text).text, typed + strlen("share:"));
    const char *home = getenv("HOME");
    file_path path = home && text_starts(typed, "~/") ? path_join(home, typed + 2) : path_format("%s", typed);
    for (size_t size = strlen(path.text); size > 1 && path.text[size - 1] == '/';)
        path.text[--size] = '\0';
    return path;
}

file_path path_in_cache(const char *name) {
    const char *shared = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (shared && *shared)
        return path_format("%s/%s", path_join(shared, "gradpipe").text, name);
    return home && *home ? path_format("%s/%s", path_join(home, ".cache/gradpipe").text, name) : (file_path){""};
}

bool path_exists(const char *path) {
    return access(path, F_OK) == 0;
}

bool path_is_taken(const char *path) {
    struct stat info;
    return lstat(path, &info) == 0 || (errno != ENOENT && errno != ENOTDIR && errno != ENAMETOOLONG && errno != EACCES);
}

bool path_is_folder(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool file_check_regular(const char *path, error *err) {
    struct stat info;
    return stat(path, &info) != 0 || S_ISREG(info.st_mode) || S_ISDIR(info.st_mode) ||
           fail(err, ERR_INPUT, "%s is a device or a pipe, not a file", path);
}

bool file_check_size(const char *path, int64_t most_bytes, error *err) {
    struct stat info;
    return stat(path, &info) != 0 || info.st_size <= most_bytes ||
           fail(err, ERR_INPUT, "%s has %s bytes, and such a file may have %s", path, figure_count(info.st_size).text,
                figure_bytes(most_bytes).text);
}

bool file_read(const char *path, buffer *out, error *err) {
    enum { LEAST_ROOM_BYTES = 1 << 12, PIECE_BYTES = 1 << 16, LIMIT_BYTES = 1 << 30 };
    if (!file_check_size(path, LIMIT_BYTES, err))
        return false;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return fail_errno(err, ERR_INPUT, "%s", path);
    ssize_t got;
    do {
        RESERVE(out, LEAST_ROOM_BYTES);
        const size_t room = MIN(out->capacity - out->count - 1, PIECE_BYTES);
        got = TEMP_FAILURE_RETRY(read(descriptor, out->items + out->count, room));
        out->count += (size_t)MAX(got, 0);
        pulse();
    } while (got > 0 && out->count <= LIMIT_BYTES);
    out->items[out->count] = '\0';
    if (got > 0)
        errno = EFBIG;
    bool ok = got == 0 || fail_errno(err, ERR_INPUT, "%s", path);
    close(descriptor);
    return ok;
}

bool file_read_text(const char *path, buffer *out, error *err) {
    buffer raw = {0};
    text_decoder decoder = {0};
    bool ok = file_read(path, &raw, err) &&
              (text_decode(&decoder, raw.items, raw.count, true, out, err) || wrap(err, "%s", path));
    text_decoder_free(&decoder);
    free(raw.items);
    return ok;
}

bool descriptor_write(int descriptor, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t wrote = TEMP_FAILURE_RETRY(write(descriptor, (const char *)bytes + done, size - done));
        if (wrote < 0)
            return false;
        done += (size_t)wrote;
        pulse();
    }
    return true;
}

bool descriptor_read_at(int descriptor, void *bytes, size_t size, int64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t got = TEMP_FAILURE_RETRY(pread(descriptor, (char *)bytes + done, size - done, offset + (off_t)done));
        if (got == 0)
            errno = ENODATA;
        if (got <= 0)
            return false;
        done += (size_t)got;
        pulse();
    }
    return true;
}

int file_open_draft(const char *path, file_path *draft) {
    *draft = path_format("%s.%d.tmp", path, (int)getpid());
    struct stat info;
    const bool replaces = stat(path, &info) == 0;
    const int descriptor =
        open(draft->text, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, replaces ? 0600 : 0666);
    if (descriptor >= 0 && replaces)
        fchmod(descriptor, info.st_mode & ACCESSPERMS);
    return descriptor;
}

bool file_replace(const char *path, const void *bytes, size_t size, bool durable, error *err) {
    file_path draft;
    int descriptor = file_open_draft(path, &draft);
    if (descriptor < 0)
        return fail_errno(err, ERR_SYSTEM, "writing %s", path);
    bool ok = descriptor_write(descriptor, bytes, size) && (!durable || fsync(descriptor) == 0);
    if (close(descriptor) != 0 || !ok || rename(draft.text, path) != 0) {
        error_set_errno(err, ERR_SYSTEM, "writing %s", path);
        unlink(draft.text);
        return false;
    }
    return !durable || folder_sync(path_folder(path).text, err);
}

bool folder_make(const char *path, error *err) {
    file_path part = path_format("%s", path);
    for (char *end = part.text; *end;) {
        end = strchrnul(end + 1, '/');
        char kept = *end;
        *end = '\0';
        if (mkdir(part.text, 0777) != 0) {
            error_set_errno(err, ERR_SYSTEM, "creating the folder %s", part.text);
            if (!path_is_folder(part.text))
                return false;
        }
        *end = kept;
    }
    return true;
}

bool folder_sync(const char *path, error *err) {
    int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some network file systems have no such operation. */
    bool ok = (descriptor >= 0 && (fsync(descriptor) == 0 || errno == EINVAL)) ||
              fail_errno(err, ERR_SYSTEM, "syncing %s", path);
    if (descriptor >= 0)
        close(descriptor);
    return ok;
}

static int compare_names(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

bool folder_list(const char *path, text_list *names, error *err) {
    DIR *folder = opendir(path);
    if (!folder)
        return fail_errno(err, ERR_INPUT, "%s", path);
    for (const struct dirent *entry; errno = 0, (entry = readdir(folder));)
        if (!text_equal(entry->d_name, ".") && !text_equal(entry->d_name, ".."))
            PUSH(names, text_copy(entry->d_name));
    const bool ok = errno == 0 || fail_errno(err, ERR_INPUT, "%s", path);
    closedir(folder);
    if (!ok)
        text_list_free(names);
    if (names->count)
        qsort(names->items, names->count, sizeof *names->items, compare_names);
    return ok;
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk) {
    (void)info, (void)type, (void)walk;
    remove(path);
    pulse();
    return 0;
}

void folder_remove(const char *path) {
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

/* copy_file_range clones where it can, and most file systems refuse it for a file of another. */
static ssize_t copy_piece(int source, int copy) {
    const size_t most = 1 << 24;
    const ssize_t copied = TEMP_FAILURE_RETRY(copy_file_range(source, NULL, copy, NULL, most, 0));
    return copied > 0 ? copied : TEMP_FAILURE_RETRY(sendfile(copy, source, NULL, most));
}

/* If the copy belongs to another group than the original, that group does not get the original's permissions. */
static bool limit_group(const char *copy, const struct stat *original) {
    struct stat info;
    return stat(copy, &info) == 0 && (info.st_gid == original->st_gid || (original->st_mode & S_IROTH) ||
                                      chmod(copy, info.st_mode & ALLPERMS & ~(mode_t)S_IRWXG) == 0);
}

static bool copy_file(const char *from, const char *to, const struct stat *info, error *err) {
    const int source = open(from, O_RDONLY | O_CLOEXEC);
    if (source < 0)
        return fail_errno(err, ERR_INPUT, "%s", from);
    const int copy = open(to, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, info->st_mode & 0666);
    ssize_t sent = -1;
    while (copy >= 0 && (sent = copy_piece(source, copy)) > 0)
        pulse();
    const bool ok = (sent == 0 && limit_group(to, info) && fsync(copy) == 0) ||
                    fail_errno(err, ERR_SYSTEM, "copying %s to %s", from, to);
    if (copy >= 0)
        close(copy);
    close(source);
    return ok;
}

/* A symbolic link stays one, so that whoever reads it can still tell that it leads elsewhere. */
static bool copy_entry(const char *from, const char *to, link_rule *may_link, error *err) {
    struct stat info;
    char target[PATH_MAX];
    if (lstat(from, &info) != 0)
        return fail_errno(err, ERR_INPUT, "%s", from);
    if (S_ISDIR(info.st_mode))
        return (mkdir(to, (info.st_mode & ACCESSPERMS) | S_IRWXU) == 0 && limit_group(to, &info))
                   ? folder_copy(from, to, may_link, err)
                   : fail_errno(err, ERR_SYSTEM, "creating the folder %s", to);
    if (S_ISLNK(info.st_mode))
        return !realpath(from, target) || symlink(target, to) == 0 || fail_errno(err, ERR_SYSTEM, "creating %s", to);
    return !S_ISREG(info.st_mode) || (may_link && may_link(from, info.st_size) && link(from, to) == 0) ||
           copy_file(from, to, &info, err);
}

bool folder_copy(const char *from, const char *to, link_rule *may_link, error *err) {
    text_list names = {0};
    bool ok = folder_list(from, &names, err) && folder_make(to, err);
    EACH (name, &names)
        ok = ok && copy_entry(path_join(from, *name).text, path_join(to, *name).text, may_link, err);
    text_list_free(&names);
    return ok && folder_sync(to, err);
}
