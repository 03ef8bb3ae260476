/* A stage's records, on their way to every logger. They are numbered, and each logger acknowledges what it has
 * written; a sender that gets EVENTS_IN_FLIGHT ahead waits. */
#pragma once

#include "wire/stage.h"

enum { EVENTS_IN_FLIGHT = 4096 };

#define EVENTS_PORT \
    { "events", PORT_OUT, .many = true }

event_sender *event_sender_new(port *loggers, int64_t incarnation);

/* Sends the record `event` with `fields` (taken over) and the time. Returns the seconds it had to wait. */
double event_send(stage *self, const char *event, json_t *fields);
/* A `warning` record; under commands that have no logger, the supervisor prints it. */
void event_warn(stage *self, const char *format, ...) PRINTF_LIKE(2);

/* Waits until all that this stage sent is written, or for `seconds` if that is not negative. */
void events_flush(stage *self, double seconds);

/* Names the records that this stage has sent so far, for another stage's events_secure. */
json_t *events_mark(const stage *self);
/* Waits until the records up to `mark` are on disk for good. */
void events_secure(stage *self, const json_t *mark);
