/* A server's side of the network: it connects admission.h and the directory of the other servers to the sockets and
 * the clock. Both run on the I/O thread. The functions here are for the main thread. */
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
    call_shape largest; /* of the calls that this server takes */
    int64_t queue_slots;
} transport_settings;

/* Listens, and starts the thread. `card` is the server's first card; its id is drawn here. */
bool transport_open(transport *self, stage *owner, const transport_settings *settings, server_card card, error *err);

/* Claims the `count` layers that are served worst. Returns an empty range until the other servers have answered, and
 * those with a lower id have chosen their layers. With `alone`, it chooses even if no other server has answered. */
layer_range transport_try_to_choose(transport *self, int64_t count, bool alone);
void transport_begin_serving(transport *self, double speed, uint64_t weights);

/* The next call to compute, or NULL. The main thread owns its shape and body until it answers. */
call_slot *transport_take_call(transport *self);
/* Takes over the answer's bytes. */
void transport_answer(transport *self, call_slot *slot, call_body answer, double flops);
/* How many servers, this one included, compute on the same CPU cores. */
int transport_count_sharers(transport *self);
/* How many messages were refused since the last call of this function. */
int64_t transport_take_refusals(transport *self);
