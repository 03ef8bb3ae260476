/* The bytes of one data file, decompressed if need be. A compressed file is read to its last byte, or is an error. */
#pragma once

#include "base/file.h"

enum { STREAM_READ_BYTES = 1 << 16 };

typedef struct {
    const char *path;
    struct stream_source *source;
    bool is_compressed, exhausted;
} byte_stream;

bool stream_is_named_compressed(const char *path);

/* Close the stream even if this fails. One that is zeroed may be closed too. */
bool stream_open(byte_stream *stream, const char *path, error *err);
/* Fills `raw` unless the file ends first. */
bool stream_read(byte_stream *stream, char raw[STREAM_READ_BYTES], size_t *size, error *err);
/* How far into the file on disk it has read. */
int64_t stream_position(const byte_stream *stream);
void stream_close(byte_stream *stream);
