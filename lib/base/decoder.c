#include "base/decoder.h"

#include <errno.h>
#include <string.h>
#include <strings.h>

static const struct {
    const char *bytes, *encoding;
    size_t size;
} marks[] = {
    {"\xef\xbb\xbf", NULL, 3},   {"\xff\xfe\0\0", "UTF-32LE", 4}, {"\0\0\xfe\xff", "UTF-32BE", 4},
    {"\xff\xfe", "UTF-16LE", 2}, {"\xfe\xff", "UTF-16BE", 2},
};

bool text_encoding_is_known(const char *name) {
    iconv_t converter = iconv_open("UTF-8", name);
    return (intptr_t)converter != -1 && iconv_close(converter) == 0;
}

size_t text_mark_bytes(const char *text, size_t size) {
    return size >= marks[0].size && memcmp(text, marks[0].bytes, marks[0].size) == 0 ? marks[0].size : 0;
}

static bool read_mark(text_decoder *decoder, error *err) {
    for (size_t i = 0; i < COUNT(marks); i++) {
        if (decoder->undecoded.count < marks[i].size ||
            memcmp(decoder->undecoded.items, marks[i].bytes, marks[i].size) != 0)
            continue;
        buffer_drop_front(&decoder->undecoded, marks[i].size);
        decoder->encoding = marks[i].encoding;
        break;
    }
    if (!decoder->encoding || strcasecmp(decoder->encoding, "UTF-8") == 0 || strcasecmp(decoder->encoding, "UTF8") == 0)
        return true;
    decoder->converter = iconv_open("UTF-8", decoder->encoding);
    decoder->converts = (intptr_t)decoder->converter != -1;
    return decoder->converts || fail_errno(err, ERR_SYSTEM, "cannot convert from %s", decoder->encoding);
}

static bool convert(text_decoder *decoder, bool last, buffer *out, error *err) {
    enum { MOST_GROWTH = 12 }; /* one byte of TSCII may be four characters */
    char *from = decoder->undecoded.items;
    size_t left = decoder->undecoded.count, room = (left + 1) * MOST_GROWTH;
    if (decoder->converts) {
        RESERVE(out, room + 1);
        char *to = out->items + out->count;
        bool stopped = iconv(decoder->converter, &from, &left, &to, &room) == (size_t)-1;
        stopped = stopped && (errno != EINVAL || last);
        if (last) /* some converters hold a letter back until they know whether an accent follows */
            iconv(decoder->converter, NULL, NULL, &to, &room);
        out->count = (size_t)(to - out->items);
        *to = '\0';
        if (stopped)
            return fail(err, ERR_INPUT, "the text is read as %s, and is damaged, cut short or in another encoding",
                        decoder->encoding);
    } else {
        buffer_append(out, from, left);
        left = 0;
    }
    buffer_drop_front(&decoder->undecoded, decoder->undecoded.count - left);
    return true;
}

static void unify_line_ends(text_decoder *decoder, bool last, buffer *out, size_t from) {
    char *end = out->items + out->count, *to = memchr(out->items + from, '\r', out->count - from);
    for (const char *at = to; at && at < end; at++) {
        if (*at != '\r')
            *to++ = *at;
        else if (at + 1 == end && !last)
            decoder->held_return = true;
        else if (at + 1 == end || at[1] != '\n')
            *to++ = decoder->lone_returns ? '\n' : '\r';
    }
    if (to)
        out->count = (size_t)(to - out->items);
    out->items[out->count] = '\0';
}

bool text_decode(text_decoder *decoder, const char *bytes, size_t size, bool last, buffer *out, error *err) {
    enum { HEAD_BYTES = 1 << 16 }; /* always this much is examined, whatever the size of the pieces */
    buffer_append(&decoder->undecoded, bytes, size);
    buffer_append(out, "", 0);
    if (!decoder->started) {
        if (decoder->undecoded.count < HEAD_BYTES && !last)
            return true;
        decoder->started = true;
        size_t head = MIN(decoder->undecoded.count, HEAD_BYTES);
        decoder->lone_returns =
            !memchr(decoder->undecoded.items, '\n', head) && memchr(decoder->undecoded.items, '\r', head);
        if (!read_mark(decoder, err))
            return false;
    }
    size_t from = out->count;
    if (decoder->held_return)
        buffer_append(out, "\r", 1);
    decoder->held_return = false;
    if (!convert(decoder, last, out, err))
        return false;
    unify_line_ends(decoder, last, out, from);
    return true;
}

void text_decoder_free(text_decoder *decoder) {
    if (decoder->converts)
        iconv_close(decoder->converter);
    free(decoder->undecoded.items);
    *decoder = (text_decoder){0};
}
