/* A server's side of the network: the state machine of admission.h and the directory of the other servers, joined to
 * the sockets and the clock. Both run on the I/O thread's thread; the functions here are for the main one. */
#pragma once

#include "admission.h"
#include "remote/directory.h"

typedef struct {
    io_thread thread;
    directory others;
    admission admission;
    host_link link;
    link_watch *watch;
} transport;

typedef struct {
    const link_key *key;
    const char *listen, *announce;
    const text_list *peers;
    const fingerprint *model;
    int64_t layers;     /* of the model */
    call_shape largest; /* that it takes */
    int64_t room;       /* for calls */
} transport_settings;

/* Listens, and starts the thread. `card` is how it begins; the id is drawn here. */
bool transport_open(transport *self, stage *owner, const transport_settings *settings, server_card card, error *err);

/* Takes the `count` layers that are served worst, once it has heard of the others and those that are also choosing and
 * come before it have chosen. Empty until then. `alone` lets it choose though no other has answered. */
layer_range transport_try_to_choose(transport *self, int64_t count, bool alone);
void transport_begin_serving(transport *self, double speed, uint64_t weights);

/* The call whose turn has come, or NULL. Its shape and body are the main thread's until it is answered. */
call_slot *transport_take_call(transport *self);
/* Takes over the answer's bytes. */
void transport_answer(transport *self, call_slot *slot, call_body answer, double flops);
/* How many servers, this one included, compute on its cores. */
int transport_count_sharers(transport *self);
/* Since it was last asked. */
int64_t transport_take_refusals(transport *self);
