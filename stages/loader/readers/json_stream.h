/* Finds the records in JSON that is not one value a line: the items of an array, or values that follow each other, each
 * laid out in any way. It only matches brackets and quotes, so that a file of any size can be cut as it is read and the
 * records parsed elsewhere. Where the JSON is invalid, so is the span that is found there. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Ready when zeroed. */
typedef struct {
    bool in_array; /* at the end of the input, this means that it was cut short */
    int64_t count; /* of the records found */
} json_stream;

typedef struct {
    size_t start, end;
} json_span;

/* Whether a file that starts with `head`, a C string, needs this, as opposed to being JSON lines. */
bool json_stream_is_needed(const char *head);

/* Finds the first record in `text`; go on from span->end. False if there is no whole one: go on from span->start, with
 * more text. `last` says that there is no more. */
bool json_stream_next(json_stream *stream, const char *text, size_t size, bool last, json_span *span);
