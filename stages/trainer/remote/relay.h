/* A client's side of the network: it takes micro-batches through all layers, from server to server, on the I/O
 * thread. It keeps the input of each span, so when a server fails only that span is done again elsewhere. The functions
 * here are for the main thread. */
#pragma once

#include "remote/call.h"
#include "remote/directory.h"

/* A packed input of a layer at which a trip went from one server to another. */
typedef struct {
    int64_t layer;
    char *input;
} cut;

/* One micro-batch's way forward, and then perhaps backward. While it travels it is the relay's. Buffers are owned. */
typedef struct {
    call_shape shape; /* its `layers` and `backward` are those of the call under way */
    int32_t *outline;
    const char *prompts; /* every layer's, packed; borrowed */
    VECTOR(cut) cuts;    /* from layer 0 on. Once it has arrived forward, the last is the output */
    char *gradient;      /* on the way back: of the input of the layer that it has `reached`; else NULL */
    int64_t reached;
    char *prompt_gradients; /* every layer's, packed */
    double flops;

    bool travels;
    known_server *at; /* NULL between calls */
    int64_t number;
    double sent_time;
    call_body answer;
    double answer_flops;
    /* Who last told it to try again, if that server has answered no trip since; else NULL. Only to be compared. */
    const known_server *refuser;
    double first_refusal_time, last_refusal_time;
} trip;

/* Since they were last taken. */
typedef struct {
    int64_t calls, repeated_calls, sent_bytes, received_bytes;
    double waited_seconds;
} relay_tally;

typedef struct {
    const link_key *key;
    const text_list *endpoints;
    const fingerprint *model; /* with all layers hashed */
    int64_t layers;
    call_shape largest;         /* that a server must take */
    precision_policy precision; /* this process's own */
    double silence_seconds, wait_seconds;
} relay_settings;

typedef struct {
    io_thread thread;
    directory servers;
    relay_settings settings;
    VECTOR(trip *) trips; /* that travel, oldest first */
    int64_t numbers;
    relay_tally tally;
    bool may_move; /* something has happened since trips were last dispatched */
    double dispatch_time;
    double stranded_time; /* since when some trip has had no route; else 0 */
    file_path refusal;    /* the last with `retry`: its server and its cause */

    /* The main thread's. */
    double warned_time;      /* the stranded_time that has been reported */
    bool warned_of_refusals; /* which still go on */
    bool has_arrived;        /* any trip, ever */
    bool gave_up, timed_out;
    error cause; /* if it timed out */
} relay;

relay *relay_new(stage *owner, const relay_settings *settings);

/* Forward from its one cut, or backward if it has a gradient. */
void relay_send(relay *self, trip *one);
/* Waits for the first of two trips to arrive; either may be NULL. Returns NULL if it gives up, which it does for good:
 * when layers have had no server, or a trip has been turned away, for too long or while the run is to stop. */
trip *relay_await(relay *self, trip *one, trip *other);
/* Frees its buffers, once it has arrived or the relay has given up. */
void trip_clear(trip *self);

relay_tally relay_take_tally(relay *self);
