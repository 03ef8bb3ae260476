#include "stream.h"

#include <archive.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

/* libarchive checks no CRC of gzip's and takes no long window of zstd's, so those two are read by their own libraries.
 */
typedef struct stream_source {
    int descriptor;
    int64_t file_bytes, read_bytes;
    char input[STREAM_READ_BYTES];
    size_t input_start, input_end;
    bool is_inside_member;
    z_stream *gzip;
    ZSTD_DCtx *zstd;
    struct archive *archive; /* for the other kinds, and for plain files */
} stream_source;

bool stream_is_named_compressed(const char *path) {
    static const char *const endings[] = {".gz", ".zst", ".zstd", ".lz4", ".xz", ".bz2"};
    for (size_t i = 0; i < COUNT(endings); i++)
        if (text_ends(path, endings[i]))
            return true;
    return false;
}

static bool refuse(const byte_stream *stream, const char *cause, error *err) {
    return fail(err, ERR_INPUT, "%s is truncated or damaged: %s", stream->path,
                cause ? cause : "it cannot be decompressed");
}

static bool refill(byte_stream *stream, error *err) {
    stream_source *source = stream->source;
    if (source->input_start < source->input_end)
        return true;
    const ssize_t got =
        TEMP_FAILURE_RETRY(pread(source->descriptor, source->input, sizeof source->input, source->read_bytes));
    source->input_start = 0;
    source->input_end = (size_t)MAX(got, 0);
    source->read_bytes += MAX(got, 0);
    return got >= 0 || fail_errno(err, ERR_INPUT, "%s", stream->path);
}

/* This and the next two add what they can to the `size` bytes in `raw`. */
static bool step_gzip(byte_stream *stream, char *raw, size_t *size, error *err) {
    stream_source *source = stream->source;
    z_stream *gzip = source->gzip;
    while (!source->is_inside_member && source->input_start < source->input_end && !source->input[source->input_start])
        source->input_start++; /* a tape or a block device pads with zeros */
    if (!source->is_inside_member && source->input_start == source->input_end)
        return true;
    gzip->next_in = (Bytef *)source->input + source->input_start;
    gzip->avail_in = (uInt)(source->input_end - source->input_start);
    gzip->next_out = (Bytef *)raw + *size;
    gzip->avail_out = (uInt)(STREAM_READ_BYTES - *size);
    const int status = inflate(gzip, Z_NO_FLUSH);
    if (status == Z_MEM_ERROR)
        die("out of memory while decompressing %s", stream->path);
    if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR)
        return refuse(stream, gzip->msg, err);
    source->input_start = source->input_end - gzip->avail_in;
    *size = STREAM_READ_BYTES - gzip->avail_out;
    source->is_inside_member = status != Z_STREAM_END;
    if (status == Z_STREAM_END)
        inflateReset(gzip);
    return true;
}

static bool step_zstd(byte_stream *stream, char *raw, size_t *size, error *err) {
    stream_source *source = stream->source;
    if (!source->is_inside_member && source->input_start == source->input_end)
        return true;
    ZSTD_inBuffer in = {source->input, source->input_end, source->input_start};
    ZSTD_outBuffer out = {raw, STREAM_READ_BYTES, *size};
    const size_t status = ZSTD_decompressStream(source->zstd, &out, &in);
    if (ZSTD_getErrorCode(status) == ZSTD_error_memory_allocation)
        die("out of memory while decompressing %s", stream->path);
    source->input_start = in.pos;
    *size = out.pos;
    source->is_inside_member = status != 0;
    return !ZSTD_isError(status) || refuse(stream, ZSTD_getErrorName(status), err);
}

/* libarchive stops without a word at a member whose start it does not know. */
static bool step_archive(byte_stream *stream, char *raw, size_t *size, error *err) {
    const stream_source *source = stream->source;
    const la_ssize_t got = archive_read_data(source->archive, raw + *size, STREAM_READ_BYTES - *size);
    if (got < 0)
        return refuse(stream, archive_error_string(source->archive), err);
    *size += (size_t)got;
    stream->exhausted = got == 0;
    return got || !stream->is_compressed || stream_position(stream) >= source->file_bytes ||
           refuse(stream, "what follows one of its members is no other", err);
}

static bool step(byte_stream *stream, char *raw, size_t *size, error *err) {
    const stream_source *source = stream->source;
    if (source->archive)
        return step_archive(stream, raw, size, err);
    const size_t before = *size;
    if (!refill(stream, err) || !(source->gzip ? step_gzip : step_zstd)(stream, raw, size, err))
        return false;
    stream->exhausted = !source->input_end && *size == before;
    return !stream->exhausted || !source->is_inside_member || refuse(stream, "it stops inside a member", err);
}

bool stream_read(byte_stream *stream, char raw[STREAM_READ_BYTES], size_t *size, error *err) {
    for (*size = 0; *size < STREAM_READ_BYTES && !stream->exhausted;)
        if (!step(stream, raw, size, err))
            return false;
    return true;
}

static bool open_archive(byte_stream *stream, error *err) {
    stream_source *source = stream->source;
    struct archive *archive = source->archive = archive_read_new();
    archive_read_support_filter_lz4(archive);
    archive_read_support_filter_xz(archive);
    archive_read_support_filter_bzip2(archive);
    archive_read_support_format_raw(archive);
    archive_read_support_format_empty(archive);
    struct archive_entry *entry;
    int status = archive_read_open_fd(archive, source->descriptor, STREAM_READ_BYTES);
    if (status == ARCHIVE_OK)
        status = archive_read_next_header(archive, &entry);
    if (status != ARCHIVE_OK && status != ARCHIVE_EOF)
        return refuse(stream, archive_error_string(archive), err);
    stream->exhausted = status == ARCHIVE_EOF;
    stream->is_compressed = archive_filter_code(archive, 0) != ARCHIVE_FILTER_NONE;
    if (stream->exhausted && stream->is_compressed && stream_position(stream) < source->file_bytes)
        return refuse(stream, "what follows one of its members is no other", err);
    /* What is left of a download that broke off early would pass for a short text. */
    return stream->is_compressed || !stream_is_named_compressed(stream->path) ||
           fail(err, ERR_INPUT, "%s is truncated, or is not compressed as its name says", stream->path);
}

bool stream_open(byte_stream *stream, const char *path, error *err) {
    enum { GZIP_WINDOW = MAX_WBITS + 16, LONGEST_WINDOW_LOG = 31 };
    *stream = (byte_stream){path, .source = NEW(stream_source)};
    stream_source *source = stream->source;
    struct stat info;
    source->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (source->descriptor < 0 || fstat(source->descriptor, &info) != 0)
        return fail_errno(err, ERR_INPUT, "%s", path);
    source->file_bytes = info.st_size;
    uint32_t magic = 0;
    descriptor_read_at(source->descriptor, &magic, sizeof magic, 0);
    const bool is_skippable = (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START;
    if ((magic & 0xffffff) == 0x088b1f) {
        source->gzip = NEW(z_stream);
        if (inflateInit2(source->gzip, GZIP_WINDOW) != Z_OK)
            die("out of memory while decompressing %s", path);
    } else if (magic == ZSTD_MAGICNUMBER || (is_skippable && !text_ends(path, ".lz4"))) {
        source->zstd = ZSTD_createDCtx();
        if (!source->zstd)
            die("out of memory while decompressing %s", path);
        ZSTD_DCtx_setParameter(source->zstd, ZSTD_d_windowLogMax, LONGEST_WINDOW_LOG);
    } else {
        return open_archive(stream, err);
    }
    stream->is_compressed = true;
    return true;
}

int64_t stream_position(const byte_stream *stream) {
    return stream->source->archive ? archive_filter_bytes(stream->source->archive, -1) : stream->source->read_bytes;
}

void stream_close(byte_stream *stream) {
    stream_source *source = stream->source;
    if (!source)
        return;
    if (source->gzip)
        inflateEnd(source->gzip);
    free(source->gzip);
    ZSTD_freeDCtx(source->zstd);
    archive_read_free(source->archive);
    if (source->descriptor >= 0)
        close(source->descriptor);
    free(source);
    stream->source = NULL;
}
