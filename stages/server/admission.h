/* Admission control: a state machine that sends the server's card to those who ask, queues or refuses calls, and
 * sends their answers. Its inputs are messages, link incidents and the time. It opens no socket and reads no clock.
 * docs/protocol.md has the messages. */
#pragma once

#include "queue.h"
#include "rate_limit.h"
#include "remote/card.h"
#include "unacked_replies.h"
#include "wire/link_watch.h"

/* None of these may call an admission_ function. */
typedef struct {
    void *context;
    /* Takes over the message. The body, which only an answer has, is borrowed, and follows in pieces. */
    void (*send)(void *context, const link_caller *to, json_t *message, call_body body);
    void (*warn)(void *context, const char *text);
    bool (*is_open)(void *context, int connection);
    /* A caller wants a card, and has named its own `endpoint` or NULL. Returns the fields `model` and `servers`. */
    json_t *(*describe_server)(void *context, const char *endpoint);
} admission_io;

typedef struct {
    admission_io io;
    server_card card; /* the transport keeps this up to date */
    call_queue queue; /* the transport takes SLOT_WAITING calls, and leaves them SLOT_ANSWERED */
    int64_t refusals; /* since the transport last cleared this */

    int64_t width;
    unacked_replies unacked_replies;
    rate_limit rate_limit;
    double now, alive_time;
} admission;

/* The call with the most bytes that a server with this many `layers` accepts. */
call_shape admission_largest_call(int64_t layers, int64_t width, int64_t most_tokens, int64_t most_prompt_rows);
/* The most host memory that calls and answers take, in a queue of this many `slots`. */
int64_t admission_plan_bytes(const call_shape *largest, int64_t slots);

void admission_init(admission *self, admission_io io, server_card card, const call_shape *largest, int64_t slots);

/* Returns whether the message completed a call, which is now SLOT_WAITING. */
bool admission_take_parcel(admission *self, parcel *got, double now);
void admission_take_incident(admission *self, const link_incident *incident, double now);
/* Sends the finished answers, and frees the slots that have timed out. Call it several times a second. */
void admission_tick(admission *self, double now);
