#include "stream.h"

#include <archive.h>
#include <zlib.h>

bool stream_is_named_compressed(const char *path) {
    static const char *const endings[] = {".gz", ".zst", ".zstd", ".lz4", ".xz", ".bz2"};
    for (size_t i = 0; i < COUNT(endings); i++)
        if (text_ends(path, endings[i]))
            return true;
    return false;
}

static bool archive_failed(const byte_stream *stream, error *err) {
    const char *cause = archive_error_string(stream->archive);
    return fail(err, ERR_INPUT, "%s is truncated or damaged: %s", stream->path,
                cause ? cause : "it cannot be decompressed");
}

/* libarchive does not check gzip's CRC, and would pass a damaged file's text on. */
static bool read_gzip(byte_stream *stream, char raw[STREAM_READ_BYTES], size_t *size, error *err) {
    int got = gzread(stream->gzip, raw, STREAM_READ_BYTES), status;
    const char *cause = gzerror(stream->gzip, &status);
    if (got < 0 || status != Z_OK) /* zlib puts "PATH: " before the cause */
        return fail(err, ERR_INPUT, "%s is truncated or damaged%s", stream->path,
                    text_starts(cause, stream->path) ? cause + strlen(stream->path) : "");
    *size = (size_t)got;
    stream->exhausted = got < STREAM_READ_BYTES;
    return true;
}

bool stream_read(byte_stream *stream, char raw[STREAM_READ_BYTES], size_t *size, error *err) {
    if (stream->gzip)
        return read_gzip(stream, raw, size, err);
    for (*size = 0; *size < STREAM_READ_BYTES && !stream->exhausted;) {
        la_ssize_t got = archive_read_data(stream->archive, raw + *size, STREAM_READ_BYTES - *size);
        if (got < 0)
            return archive_failed(stream, err);
        *size += (size_t)got;
        stream->exhausted = got == 0;
    }
    return true;
}

bool stream_open(byte_stream *stream, const char *path, error *err) {
    *stream = (byte_stream){path, .archive = archive_read_new()};
    archive_read_support_filter_gzip(stream->archive);
    archive_read_support_filter_zstd(stream->archive);
    archive_read_support_filter_lz4(stream->archive);
    archive_read_support_filter_xz(stream->archive);
    archive_read_support_filter_bzip2(stream->archive);
    archive_read_support_format_raw(stream->archive);
    archive_read_support_format_empty(stream->archive);
    struct archive_entry *entry;
    int status = archive_read_open_filename(stream->archive, path, STREAM_READ_BYTES);
    if (status == ARCHIVE_OK)
        status = archive_read_next_header(stream->archive, &entry);
    stream->exhausted = status == ARCHIVE_EOF;
    if (status != ARCHIVE_OK && !stream->exhausted)
        return archive_failed(stream, err);
    /* What is left of a download that broke off early would pass for a short text. */
    if (stream_is_named_compressed(path) && archive_filter_code(stream->archive, 0) == ARCHIVE_FILTER_NONE)
        return fail(err, ERR_INPUT, "%s is truncated, or is not compressed as its name says", path);
    if (archive_filter_code(stream->archive, 0) == ARCHIVE_FILTER_GZIP && archive_filter_count(stream->archive) == 2) {
        stream->gzip = gzopen(path, "rbe");
        if (!stream->gzip)
            return fail_errno(err, ERR_INPUT, "%s", path);
        gzbuffer(stream->gzip, STREAM_READ_BYTES);
    }
    return true;
}

int64_t stream_position(const byte_stream *stream) {
    return stream->gzip ? gzoffset(stream->gzip) : archive_filter_bytes(stream->archive, -1);
}

void stream_close(byte_stream *stream) {
    if (stream->gzip)
        gzclose(stream->gzip);
    archive_read_free(stream->archive);
}
