/* A stage's records, on their way to every logger. They are numbered, and each logger acknowledges what it has
 * written, or gets it again after a restart; a sender that gets EVENTS_IN_FLIGHT ahead waits. */
#pragma once

#include "wire/stage.h"

enum { EVENTS_IN_FLIGHT = 4096 };

/* The `once` of a run's last record. */
#define EVENT_LAST "the last"

#define EVENTS_PORT \
    { "events", PORT_OUT, .many = true }

/* For the skeleton, which takes in the loggers' answers during every wait. */
event_sender *event_sender_new(port *loggers, int64_t incarnation);
/* It gets the records from the next one on. */
void events_add_logger(event_sender *sender, const char *name, const char *endpoint);
void events_add_to_poll(const event_sender *sender, poll_list *list);
void events_attend(event_sender *sender);

/* Sends the record `event` with `fields` (taken over) and the time. Returns the seconds it had to wait. */
double event_send(stage *self, const char *event, json_t *fields);
/* For a record that this process's successor may send too: it is dropped if `once` is that of the last one. */
double event_send_once(stage *self, const char *event, json_t *fields, const char *once);
/* A `warning` record; under commands that have no logger, the supervisor prints it. */
void event_warn(stage *self, const char *format, ...) PRINTF_LIKE(2);

/* Waits until all that this stage sent is written, a logger says that it cannot write, or `seconds` pass, if that is
 * not negative. */
void events_flush(stage *self, double seconds);
/* The same without a limit, and it fails unless all is written. */
bool events_confirm(stage *self, error *err);

/* For a logger that promises nothing about the disk: its `written` to an `event`, or `secured` to a `secure`. */
json_t *events_answer(const json_t *message);

/* Names the records that this stage has sent so far, for another stage's events_secure. */
json_t *events_mark(const stage *self);
/* Waits until the records up to `mark` are on disk for good. */
bool events_secure(stage *self, const json_t *mark, error *err);
