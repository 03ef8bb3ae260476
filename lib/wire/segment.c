#include "wire/segment.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/text.h"

/* Linux gives /dev/shm half the memory; containers often give it 64 MB. */
static bool shm_is_roomy(void) {
    struct statvfs space;
    return statvfs("/dev/shm", &space) == 0 &&
           (int64_t)(space.f_bavail * space.f_frsize) >= memory_total_bytes() / 5 * 2;
}

bool segment_create(int *descriptor, error *err) {
    char name[64];
    snprintf(name, sizeof name, "/gradpipe-%d", (int)getpid());
    *descriptor = shm_is_roomy() ? shm_open(name, O_RDWR | O_CREAT | O_EXCL, 0600) : -1;
    if (*descriptor >= 0)
        shm_unlink(name);
    else
        *descriptor = memfd_create(name + 1, MFD_CLOEXEC);
    return *descriptor >= 0 || fail_errno(err, ERR_SYSTEM, "creating shared memory");
}

static bool map(segment *self, int64_t bytes, int protection) {
    void *base = mmap(NULL, (size_t)bytes, protection, MAP_SHARED, self->descriptor, 0);
    if (base == MAP_FAILED)
        return false;
    madvise(base, (size_t)bytes, MADV_HUGEPAGE);
    self->base = base;
    self->bytes = bytes;
    return true;
}

bool segment_size(segment *own, int64_t bytes, error *err) {
    struct stat info; /* a peer may still read what this process's predecessor wrote */
    return (fstat(own->descriptor, &info) == 0 && (info.st_size >= bytes || ftruncate(own->descriptor, bytes) == 0) &&
            map(own, bytes, PROT_READ | PROT_WRITE)) ||
           fail_errno(err, ERR_SYSTEM, "mapping %s of shared memory", figure_bytes(bytes).text);
}

bool segment_reserve(segment *own, int64_t offset, int64_t bytes, error *err) {
    CHECK(offset + bytes <= own->bytes);
    do
        errno = posix_fallocate(own->descriptor, offset, bytes);
    while (errno == EINTR);
    if (errno)
        return fail_errno(err, ERR_SYSTEM, "reserving %s of shared memory", figure_bytes(own->bytes).text);
#ifdef MADV_POPULATE_WRITE
    madvise(own->base + offset, (size_t)bytes, MADV_POPULATE_WRITE); /* one call is cheaper than a fault a page */
#endif
    return true;
}

void segment_discard(segment *own, int64_t offset, int64_t bytes) {
    fallocate(own->descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, bytes);
}

static bool holds(int64_t size, int64_t offset, int64_t bytes) {
    return size > 0 && offset >= 0 && bytes >= 0 && offset <= size && bytes <= size - offset;
}

const void *segment_view(segment *peer, int64_t offset, int64_t bytes) {
    struct stat info;
    if (holds(peer->bytes, offset, bytes) || (fstat(peer->descriptor, &info) == 0 &&
                                              holds(info.st_size, offset, bytes) && map(peer, info.st_size, PROT_READ)))
        return peer->base + offset;
    return NULL;
}
