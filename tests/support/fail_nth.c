/* Preloaded into a stage, fails its Nth operation on a file under FAIL_UNDER, where N is FAIL_NTH; or with FAIL_KILLS
 * kills it there. It does so once: the file FAIL_NOTE then exists, and names the operation. With FAIL_NO_REPEATS an
 * operation does not count if it is the same as one of the last two, as in a loop that reads or copies a file. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))

static bool is_repeat(const char *operation, const char *path) {
    static char last[2][PATH_MAX + 16];
    static unsigned seen;
    char this[sizeof *last];
    snprintf(this, sizeof this, "%s %s", operation, path);
    const bool repeats = strcmp(this, last[0]) == 0 || strcmp(this, last[1]) == 0;
    memcpy(last[seen++ % 2], this, sizeof this);
    return repeats;
}

static bool fails_on(const char *operation, const char *path) {
    static long count;
    const char *under = getenv("FAIL_UNDER"), *nth = getenv("FAIL_NTH"), *note = getenv("FAIL_NOTE");
    if (!under || !nth || !note || strncmp(path, under, strlen(under)) != 0 || strstr(path, "/logs/") ||
        (getenv("FAIL_NO_REPEATS") && is_repeat(operation, path)) || ++count != strtol(nth, NULL, 10))
        return false;
    const int descriptor = (int)syscall(SYS_openat, AT_FDCWD, note, O_WRONLY | O_CREAT | O_EXCL, 0666);
    if (descriptor < 0)
        return false;
    dprintf(descriptor, "%s %s", operation, path);
    syscall(SYS_close, descriptor);
    if (getenv("FAIL_KILLS"))
        raise(SIGKILL);
    errno = count % 2 ? ENOSPC : EIO;
    return true;
}

static bool fails_at(const char *operation, int descriptor) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && fails_on(operation, path);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

int open(const char *path, int flags, ...) {
    va_list arguments;
    va_start(arguments, flags);
    const int mode = flags & O_CREAT ? va_arg(arguments, int) : 0;
    va_end(arguments);
    return fails_on("open", path) ? -1 : REAL(open)(path, flags, mode);
}

ssize_t read(int descriptor, void *bytes, size_t size) {
    return fails_at("read", descriptor) ? -1 : REAL(read)(descriptor, bytes, size);
}

ssize_t pread(int descriptor, void *bytes, size_t size, off_t offset) {
    return fails_at("pread", descriptor) ? -1 : REAL(pread)(descriptor, bytes, size, offset);
}

/* Half of it gets through, as on a disk that fills. */
ssize_t write(int descriptor, const void *bytes, size_t size) {
    if (!fails_at("write", descriptor))
        return REAL(write)(descriptor, bytes, size);
    const int cause = errno;
    REAL(write)(descriptor, bytes, size / 2);
    errno = cause;
    return -1;
}

int fsync(int descriptor) {
    return fails_at("fsync", descriptor) ? -1 : REAL(fsync)(descriptor);
}

int fdatasync(int descriptor) {
    return fails_at("fdatasync", descriptor) ? -1 : REAL(fdatasync)(descriptor);
}

int close(int descriptor) {
    const bool fails = fails_at("close", descriptor);
    const int cause = errno, status = REAL(close)(descriptor);
    errno = fails ? cause : errno;
    return fails ? -1 : status;
}

int mkdir(const char *path, mode_t mode) {
    return access(path, F_OK) != 0 && fails_on("mkdir", path) ? -1 : REAL(mkdir)(path, mode);
}

int rename(const char *from, const char *to) {
    return fails_on("rename", from) ? -1 : REAL(rename)(from, to);
}

int renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
    return fails_on("renameat2", from) ? -1 : REAL(renameat2)(from_folder, from, to_folder, to, flags);
}

int remove(const char *path) {
    return fails_on("remove", path) ? -1 : REAL(remove)(path);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
