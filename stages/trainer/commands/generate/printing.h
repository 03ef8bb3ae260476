/* Generated text on standard output, in forms that cannot steer a terminal. */
#pragma once

#include "completer.h"

/* Prints a text as it grows. Ready once the first is set. */
typedef struct {
    const tokenizer *tokenizer;
    token_list lead; /* the ids that are shown before the completion */
    size_t printed_bytes;
} text_stream;

/* Prints what is new, and ends the line once the completion has stopped. After that it starts a new text. */
bool text_stream_print(text_stream *self, const completion *made, error *err);
/* For a completer's `on_token`, with the stream as its context. The end is left to its taker. */
completion_taker text_stream_print_growth;

/* Says on standard error that an answer ran out of tokens. */
void completion_mention_cut(const completion *made);

/* A new JSON string. Bytes that are no UTF-8 are written as \xNN. */
json_t *completion_text(const tokenizer *words, const token_list *ids);

/* Both print one line, for a fault too. A note's `place` says where that is, and its `line` goes into the JSON. */
bool completion_print_json(const tokenizer *words, const completion *made, error *err);
bool completion_print_line(const tokenizer *words, const completion *made, error *err);
