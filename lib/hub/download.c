#include "hub/download.h"

#include <errno.h>
#include <fcntl.h>
#include <nettle/base16.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "hub/owner.h"

enum { ATTEMPTS = 5, PIECE_BYTES = 1 << 20 };

typedef struct {
    const hub_snapshot *snapshot;
    const char *path, *hash;
    int64_t bytes;
    bool insists;
    const hub_tally *tally;
    file_path blob, draft, doing;

    int descriptor;         /* of the draft */
    int64_t held_bytes;     /* that are in the draft, and in the digest */
    int64_t furthest_bytes; /* that any attempt has reached */
    bool body_started;
    struct sha256_ctx large;
    struct sha1_ctx small;
} download;

/* ---- A large file is named by its SHA-256, and a small one by git's SHA-1 of a header and the content. ---- */

static bool is_large(const download *self) {
    return strlen(self->hash) == 2 * SHA256_DIGEST_SIZE;
}

static void digest_add(download *self, const char *bytes, size_t size) {
    if (is_large(self))
        sha256_update(&self->large, size, (const uint8_t *)bytes);
    else
        sha1_update(&self->small, size, (const uint8_t *)bytes);
}

static void digest_start(download *self) {
    sha256_init(&self->large);
    sha1_init(&self->small);
    file_path header = path_format("blob %" PRId64, self->bytes);
    if (!is_large(self))
        digest_add(self, header.text, strlen(header.text) + 1);
    self->held_bytes = 0;
}

static bool digest_matches(download *self) {
    uint8_t digest[SHA256_DIGEST_SIZE] = {0};
    if (is_large(self))
        sha256_digest(&self->large, SHA256_DIGEST_SIZE, digest);
    else
        sha1_digest(&self->small, SHA1_DIGEST_SIZE, digest);
    char text[BASE16_ENCODE_LENGTH(sizeof digest) + 1] = {0};
    base16_encode_update(text, sizeof digest, digest);
    return text_starts(text, self->hash);
}

/* ---- The draft ---- */

static int64_t size_of(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : -1;
}

static void show(const download *self, int64_t bytes) {
    hub_owner_progress(self->doing.text, self->tally->done_bytes + MIN(bytes, self->bytes), self->tally->total_bytes);
}

static void hold(download *self, const char *bytes, size_t size) {
    digest_add(self, bytes, size);
    self->held_bytes += (int64_t)size;
}

static bool start_over(download *self, error *err) {
    digest_start(self);
    return (ftruncate(self->descriptor, 0) == 0 && lseek(self->descriptor, 0, SEEK_SET) == 0) ||
           fail_errno(err, ERR_SYSTEM, "writing %s", self->draft.text);
}

/* Takes in what an earlier attempt left. */
static bool read_draft(download *self, error *err) {
    int64_t left = size_of(self->draft.text);
    if (left > self->bytes)
        return start_over(self, err);
    digest_start(self);
    char *piece = allocate(PIECE_BYTES, 1);
    ssize_t got;
    while ((got = TEMP_FAILURE_RETRY(read(self->descriptor, piece, PIECE_BYTES))) > 0) {
        hold(self, piece, (size_t)got);
        show(self, left);
    }
    bool ok = got == 0 || fail_errno(err, ERR_SYSTEM, "reading %s", self->draft.text);
    free(piece);
    return ok;
}

/* For all the files still to come, so that a large model does not fill the disk and then fail. */
static bool check_room(const download *self, error *err) {
    struct statvfs disk;
    int64_t needed = self->tally->total_bytes - self->tally->done_bytes - self->held_bytes;
    if (fstatvfs(self->descriptor, &disk) != 0 || !disk.f_blocks)
        return true;
    double free_bytes = (double)disk.f_bavail * (double)disk.f_frsize;
    return (double)needed <= free_bytes ||
           fail(err, ERR_SYSTEM, "%s are still to come, and %s has room for %s; HF_HUB_CACHE moves the cache",
                figure_bytes(needed).text, path_folder(self->blob.text).text, figure_bytes((int64_t)free_bytes).text);
}

static bool take_piece(void *context, const hub_reply *reply, const char *bytes, size_t size, error *err) {
    download *self = context;
    if (!self->body_started && reply->status != 206 && self->held_bytes && !start_over(self, err))
        return false;
    self->body_started = true;
    if ((int64_t)size > self->bytes - self->held_bytes)
        return fail(err, ERR_SYSTEM, "the hub sends more than the %s bytes that it lists",
                    figure_count(self->bytes).text);
    if (!descriptor_write(self->descriptor, bytes, size))
        return fail_errno(err, ERR_SYSTEM, "writing %s", self->draft.text);
    hold(self, bytes, size);
    show(self, self->held_bytes);
    return true;
}

static bool attempt(download *self, hub_reply *reply, error *err) {
    const hub_request request = {.offset = self->held_bytes, .take = take_piece, .context = self};
    self->body_started = false;
    show(self, self->held_bytes);
    if (!hub_api_get_file(self->snapshot, self->path, request, reply, err))
        return false;
    reply->transient = true;
    return self->held_bytes == self->bytes || fail(err, ERR_SYSTEM, "the hub sent only %s of %s bytes",
                                                   figure_count(self->held_bytes).text, figure_count(self->bytes).text);
}

/* Only attempts that get no further count, so a long download survives any number of broken connections. */
static bool fill_draft(download *self, error *err) {
    hub_reply reply;
    for (int failures = 0; self->held_bytes < self->bytes;) {
        self->furthest_bytes = MAX(self->furthest_bytes, self->held_bytes);
        if (attempt(self, &reply, err))
            break;
        failures = self->held_bytes > self->furthest_bytes ? 0 : failures + 1;
        if (!reply.transient || failures == (self->insists ? ATTEMPTS : 1))
            return false;
        hub_http_back_off(&reply, failures);
    }
    return true;
}

static bool complete_draft(download *self, error *err) {
    if (!read_draft(self, err) || !check_room(self, err))
        return false;
    for (bool resumed = self->held_bytes > 0;; resumed = false) { /* the damage may lie in what was left */
        if (!fill_draft(self, err))
            return false;
        if (digest_matches(self))
            return true;
        if (!start_over(self, err))
            return false;
        if (!resumed)
            return fail(err, ERR_SYSTEM, "what arrived does not have the hash that the hub lists, and was discarded");
        self->furthest_bytes = 0;
    }
}

/* Where locks do nothing, another process may have written the same bytes to the draft, and renamed it. */
static bool publish_draft(const download *self, error *err) {
    return (fsync(self->descriptor) == 0 &&
            (rename(self->draft.text, self->blob.text) == 0 || size_of(self->blob.text) == self->bytes)) ||
           fail_errno(err, ERR_SYSTEM, "writing %s", self->blob.text);
}

static bool open_in_cache(const char *path, int flags, int *descriptor, error *err) {
    bool ok = folder_make(path_folder(path).text, err) &&
              ((*descriptor = open(path, flags | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)) >= 0 ||
               fail_errno(err, ERR_INPUT, "%s", path));
    if (!ok)
        err->kind = ERR_INPUT; /* trying again cannot help */
    return ok || wrap(err, "the hub's cache (HF_HUB_CACHE moves it)");
}

static bool make_blob(download *self, error *err) {
    if (!open_in_cache(self->draft.text, O_RDWR, &self->descriptor, err))
        return false;
    bool ok = complete_draft(self, err) && publish_draft(self, err);
    close(self->descriptor);
    if (!ok && size_of(self->draft.text) == 0)
        unlink(self->draft.text);
    return ok;
}

/* The kind of lock that huggingface_hub takes, which goes with its holder. Whoever waits shows the holder's progress.
 * A file system that has no locks is used without. */
static void wait_for_lock(const download *self, int lock) {
    while (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        int64_t arrived = size_of(self->draft.text);
        show(self, MAX(arrived, 0));
        hub_owner_pause(0.02);
    }
}

static bool fetch_under_lock(download *self, error *err) {
    int lock;
    if (!open_in_cache(hub_cache_lock(self->snapshot, self->hash).text, O_RDWR, &lock, err))
        return false;
    wait_for_lock(self, lock);
    bool ok = hub_cache_has(self->snapshot, self->path, self->bytes) ||
              ((size_of(self->blob.text) == self->bytes || make_blob(self, err)) &&
               hub_cache_link(self->snapshot, self->path, self->hash, err));
    close(lock);
    return ok;
}

/* The listing does not say why it hides a hash; asking for the file does. */
static bool explain_missing_hash(const download *self, error *err) {
    hub_reply reply;
    return hub_api_get_file(self->snapshot, self->path, (hub_request){0}, &reply, err) &&
           fail(err, ERR_SYSTEM, "the hub lists no hash and size for it");
}

bool hub_download(const hub_snapshot *snapshot, const char *path, const json_t *entry, bool insists, hub_tally *tally,
                  error *err) {
    download self = {snapshot,
                     path,
                     hub_entry_hash(entry),
                     json_get_integer(entry, "size", 0),
                     insists,
                     tally,
                     .doing = path_format("downloading %s", snapshot->name.id)};
    if (!self.hash)
        return explain_missing_hash(&self, err);
    self.blob = hub_cache_blob(snapshot, self.hash);
    self.draft = path_format("%s.incomplete", self.blob.text);
    if (!fetch_under_lock(&self, err))
        return false;
    tally->done_bytes += self.bytes;
    return true;
}
