/* What a server does with its callers' messages, as a pure state machine: it hands out cards, takes calls in or
 * refuses them, and sends their answers. Parcels, incidents and the time go in; it opens no socket and reads no clock.
 * docs/protocol.md has the messages. */
#pragma once

#include "queue.h"
#include "rate_limit.h"
#include "remote/card.h"
#include "unacked_replies.h"
#include "wire/link_watch.h"

/* None of these may call back. */
typedef struct {
    void *context;
    /* Takes over the message. The body, which only an answer has, is borrowed, and follows in pieces. */
    void (*send)(void *context, const link_caller *to, json_t *message, call_body body);
    void (*warn)(void *context, const char *text);
    bool (*is_open)(void *context, int connection);
    /* A caller wants a card, and has named its own `endpoint` or NULL. Returns the fields `model` and `servers`. */
    json_t *(*introduce)(void *context, const char *endpoint);
} admission_io;

typedef struct {
    admission_io io;
    server_card card; /* its user keeps this up to date, */
    call_queue queue; /* and takes SLOT_WAITING calls from here, to leave them SLOT_ANSWERED */
    int64_t refusals; /* since its user last cleared this */

    int64_t width;
    unacked_replies unacked_replies;
    rate_limit rate_limit;
    double now, alive_time;
} admission;

/* The call with the most bytes that a server of so many `layers` takes. */
call_shape admission_largest_call(int64_t layers, int64_t width, int64_t most_tokens, int64_t most_prompt_rows);
/* The most host memory that calls and answers take, with `room` for such calls. */
int64_t admission_plan_bytes(const call_shape *largest, int64_t room);

void admission_init(admission *self, admission_io io, server_card card, const call_shape *largest, int64_t room);

/* Returns whether that has completed a call, which now waits for its turn. */
bool admission_take_parcel(admission *self, parcel *got, double now);
void admission_take_incident(admission *self, const link_incident *incident, double now);
/* Sends what has been answered, and ends waits that are over. Call it several times a second. */
void admission_attend(admission *self, double now);
