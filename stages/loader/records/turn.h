/* One turn of a chat, as data sets write it, to a message as a chat template takes it. */
#pragma once

#include "text/chat/chat.h"
#include "unused_fields.h"

typedef struct {
    chat_places places;
    field_account *account;
    const char *path;                    /* of the field that lists the turns */
    bool has_calls, has_named_reasoning; /* are set when a turn has */
} turn_reader;

/* `*message` is a new object, or NULL, also after a failure. `*learned` turns false unless it is an assistant's turn
 * that is not marked as context. */
bool turn_read(turn_reader *reader, json_t *turn, json_t **message, bool *learned, error *err);

/* Puts it where the template writes it. If that has no place for it, it opens the content, between think tags. */
void turn_set_reasoning(json_t *message, const chat_places *places, const buffer *reasoning);
