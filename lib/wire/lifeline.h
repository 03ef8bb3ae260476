/* One end of the socket pair between the supervisor and a stage: messages, each after its length (four bytes,
 * little-endian). Nothing here blocks; what the socket does not take waits in `unsent`. */
#pragma once

#include "wire/message.h"

enum { LIFELINE_DESCRIPTOR = 3 }; /* in a stage */

typedef struct {
    int descriptor;
    bool closed; /* the other end is gone */
    buffer unread, unsent;
} lifeline;

void lifeline_send(lifeline *line, const json_t *message);
void lifeline_flush(lifeline *line);
/* *message is NULL when no whole one has arrived. */
bool lifeline_receive(lifeline *line, json_t **message, error *err);
void lifeline_close(lifeline *line);
