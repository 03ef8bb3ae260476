/* Turns text as editors save it into clean UTF-8, piece by piece: a byte-order mark is dropped, UTF-16 and UTF-32
 * with such a mark are converted, and CRLF becomes LF, as does a lone CR in a file that shows no LF. Everything else
 * passes through unchanged, invalid UTF-8 included: the reader judges that, since it knows the line. */
#pragma once

#include <iconv.h>

#include "base/memory.h"

/* Ready when zeroed. */
typedef struct {
    const char *encoding; /* of text without a mark, by iconv's name; NULL for UTF-8 */
    bool started, converts, lone_returns;
    iconv_t converter;
    buffer undecoded; /* a partial character */
    bool held_return; /* a CR at the end of the last piece */
} text_decoder;

bool text_encoding_is_known(const char *name);

/* The length of the UTF-8 byte-order mark that the text starts with, or 0. It is for lines that no decoder has seen the
 * start of: those of standard input, and those where two files were joined. */
size_t text_mark_bytes(const char *text, size_t size);

/* Appends to `out`. `last` marks the end of the input. */
bool text_decode(text_decoder *decoder, const char *bytes, size_t size, bool last, buffer *out, error *err);
void text_decoder_free(text_decoder *decoder);
