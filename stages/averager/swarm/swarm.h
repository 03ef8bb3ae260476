/* One peer of a swarm, as a pure state machine: messages, the trainers' questions and the time go in; messages, orders
 * and records come out. It opens no socket and reads no clock, and compares no other peer's time with its own.
 * Messages may be lost, late or repeated. docs/swarm.md describes what it does, and docs/protocol.md the questions. */
#pragma once

#include "base/text.h"
#include "chain.h"

#define ANY_ADDRESS "0.0.0.0"

enum { SWARM_FRAME_LIMIT_BYTES = 1 << 20 };

/* Borrowed for the swarm's lifetime. */
typedef struct {
    int64_t id;                 /* new with each process */
    const char *endpoint;       /* for others to dial, or NULL; ANY_ADDRESS stands for the address that they see */
    text_list seeds;            /* if there are any, it must meet a member before it trains, */
    bool was_member;            /* unless it was one a moment ago */
    text_list remembered;       /* endpoints that it met earlier */
    int64_t remembered_history; /* what swarm_history gave then, or 0 */
    json_t *terms;              /* by name: what all peers must have alike */
    int64_t steps, min_peers, batch;
    int64_t target_rows, local_steps; /* `local_steps` is 0 except in DiLoCo */
    codec format;
    double timeout, join_timeout;
    range_list ranges;
    float *flat; /* where contributions are found, and updates left */
    int64_t state_bytes;
} swarm_settings;

/* Messages and fields are taken over, and payloads borrowed. None of these may call back. */
typedef struct {
    void *context;
    /* To whoever listens there; `afresh` on a new connection. Without a message, the endpoint is forgotten. */
    void (*greet)(void *context, const char *endpoint, json_t *message, bool afresh);
    void (*send)(void *context, int64_t to, json_t *message, const void *payload, size_t bytes);
    void (*record)(void *context, const char *event, json_t *fields);
    /* Memory for a state that is downloaded, until it is called again and no longer `wanted`. */
    char *(*make_room)(void *context, bool wanted);
} swarm_io;

typedef struct {
    json_t *message;
    const char *payload;
    int64_t bytes;
    const char *address; /* of the sender's host */
    const char *dialled; /* the endpoint, if this peer opened the connection */
} peer_message;

typedef struct swarm swarm;

swarm *swarm_new(const swarm_settings *settings, swarm_io io, double now);
/* Says goodbye. */
void swarm_leave(swarm *self);
void swarm_free(swarm *self);

/* False if the sender is no member, or has been refused. */
bool swarm_receive(swarm *self, const peer_message *got, double now);
/* What the network found out: a peer's connection has ended; a call to an endpoint came to this. */
void swarm_hang_up(swarm *self, int64_t id);
typedef enum { CALL_UNANSWERED, CALL_UNREACHABLE, CALL_KEY_REFUSED } call_outcome;
void swarm_call_ended(swarm *self, const char *endpoint, call_outcome outcome, double now);

/* The trainers' question `next`. `lent` is their state if it says that they have lent it, and `change` DiLoCo's if they
 * hand it over. */
void swarm_ask(swarm *self, json_t *question, const char *lent, const float *change, double now);
/* The answer, once there is one; else NULL. */
json_t *swarm_take_order(swarm *self);

/* Acts on all of the above. Call it after them, and at least every swarm_tick_seconds. False when this peer cannot join
 * or keep up, and must give up. */
bool swarm_attend(swarm *self, double now, error *err);
double swarm_tick_seconds(const swarm *self);

/* For `status`: the peers, as formats/run/status_table.h has them; and what this one waits for. */
json_t *swarm_table(const swarm *self);
char *swarm_doing(const swarm *self);
bool swarm_is_held_up(const swarm *self);
/* The endpoints at which it has met members; NULL until it has joined. */
json_t *swarm_endpoints(const swarm *self);
/* The number by which its peers know each other from another experiment's; 0 before the first commit. */
int64_t swarm_history(const swarm *self);
