#include "follower.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "formats/run/run_folder.h"

enum { PIECE_BYTES = 256 << 10 };

follower follower_new(const char *run_folder) {
    return (follower){.path = path_join(run_folder, RUN_METRICS), .descriptor = -1};
}

void follower_free(follower *self) {
    if (self->descriptor >= 0)
        close(self->descriptor);
    free(self->piece.items);
}

/* A torn line may be cut off and written over, so a line is never joined from two reads. */
static const char *read_piece(follower *self) {
    self->used = 0;
    for (size_t wanted = PIECE_BYTES;; wanted *= 2) {
        self->piece.count = 0;
        RESERVE(&self->piece, wanted);
        ssize_t size = pread(self->descriptor, self->piece.items, wanted, self->offset);
        if (size < 0) {
            self->failure = errno;
            return NULL;
        }
        const char *end = memchr(self->piece.items, '\n', (size_t)size);
        self->piece.count = end ? (size_t)size : 0;
        if (end || (size_t)size < wanted)
            return end;
    }
}

const char *follower_next(follower *self, size_t *size) {
    if (self->descriptor < 0 && (self->descriptor = open(self->path.text, O_RDONLY | O_CLOEXEC)) < 0) {
        self->failure = errno == ENOENT ? 0 : errno;
        return NULL;
    }
    size_t left = self->piece.count - self->used;
    const char *end = left ? memchr(self->piece.items + self->used, '\n', left) : NULL;
    if (!end && !(end = read_piece(self)))
        return NULL;
    const char *line = self->piece.items + self->used;
    *size = (size_t)(end + 1 - line);
    self->used += *size;
    self->offset += (int64_t)*size;
    return line;
}

void follower_rewind(follower *self) {
    self->offset = 0;
    self->used = self->piece.count = 0;
}

double follower_progress(const follower *self) {
    struct stat held;
    bool more = fstat(self->descriptor, &held) == 0 && held.st_size > self->offset;
    return more ? (double)self->offset / (double)held.st_size : 1;
}

bool follower_is_stale(const follower *self) {
    struct stat held, named;
    if (self->descriptor < 0 || stat(self->path.text, &named) != 0)
        return false;
    /* Over NFS, a file that was replaced is gone even for a process that has it open. */
    return fstat(self->descriptor, &held) != 0 || held.st_ino != named.st_ino || held.st_size < self->offset;
}

bool follower_check(const follower *self, error *err) {
    errno = self->failure;
    return !self->failure || self->failure == ESTALE || fail_errno(err, ERR_INPUT, "reading %s", self->path.text);
}
