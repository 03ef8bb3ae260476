#include "formats/new_file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

bool new_file_check_vacant(const char *path, error *err) {
    return !path_is_taken(path) || fail(err, ERR_INPUT, "%s already exists; remove it, or name a new file", path);
}

/* Another writer may have published the file between our opening and our locking it. */
static bool holds_draft(const new_file *self, int descriptor) {
    struct stat opened, named;
    return (flock(descriptor, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) && fstat(descriptor, &opened) == 0 &&
           lstat(self->draft.text, &named) == 0 && opened.st_ino == named.st_ino;
}

bool new_file_open(new_file *out, const char *path, int64_t bytes, error *err) {
    const file_path folder = path_folder(path);
    *out = (new_file){path_format("%s", path), path_format("%s/.%s.gradpipe-draft", folder.text, path_name(path)), -1};
    if (!new_file_check_vacant(path, err) || !folder_make(folder.text, err))
        return false;
    const int descriptor = open(out->draft.text, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (descriptor < 0)
        return fail_errno(err, ERR_SYSTEM, "writing %s", path);
    if (!holds_draft(out, descriptor)) {
        close(descriptor);
        return fail(err, ERR_INPUT, "another process is writing %s", path);
    }
    out->descriptor = descriptor;
    if (ftruncate(descriptor, 0) != 0)
        return fail_errno(err, ERR_SYSTEM, "writing %s", path);
    struct statvfs disk;
    const int64_t room =
        fstatvfs(descriptor, &disk) == 0 && disk.f_blocks ? (int64_t)(disk.f_bfree * disk.f_frsize) : bytes;
    return bytes <= room || fail(err, ERR_SYSTEM, "%s needs %s, and its disk has %s free", path,
                                 figure_bytes(bytes).text, figure_bytes(room).text);
}

bool new_file_append(new_file *self, const void *bytes, size_t size, error *err) {
    return descriptor_write(self->descriptor, bytes, size) ||
           fail_errno(err, ERR_SYSTEM, "writing %s", self->path.text);
}

bool new_file_publish(new_file *self, error *err) {
    const char *path = self->path.text;
    if (fsync(self->descriptor) != 0)
        return fail_errno(err, ERR_SYSTEM, "writing %s", path);
    if (!new_file_check_vacant(path, err))
        return false;
    if (rename(self->draft.text, path) != 0)
        return fail_errno(err, ERR_SYSTEM, "creating %s", path);
    close(self->descriptor);
    self->descriptor = -1;
    return folder_sync(path_folder(path).text, err);
}

void new_file_close(new_file *self) {
    if (self->descriptor < 0)
        return;
    unlink(self->draft.text);
    close(self->descriptor);
    self->descriptor = -1;
}
