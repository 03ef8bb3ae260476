/* A server's side of the network: the state machine of reception.h and the directory of the other servers, joined to
 * the sockets and the clock. Both run on the attendant's thread; the functions here are for the main one. */
#pragma once

#include "reception.h"
#include "remote/directory.h"

typedef struct {
    attendant thread;
    directory others;
    reception reception;
    host_link link;
    link_watch *watch;
} desk;

typedef struct {
    const link_key *key;
    const char *listen, *announce;
    const text_list *peers;
    const likeness *model;
    int64_t layers;     /* of the model */
    call_shape largest; /* that it takes */
    int64_t room;       /* for calls */
} desk_settings;

/* Listens, and starts the thread. `card` is how it begins; the id is drawn here. */
bool desk_open(desk *self, stage *owner, const desk_settings *settings, server_card card, error *err);

/* Takes the `count` layers that are served worst, once it has heard of the others and those that are also choosing and
 * come before it have chosen. Empty until then. `alone` lets it choose though no other has answered. */
layer_range desk_try_to_choose(desk *self, int64_t count, bool alone);
void desk_begin_serving(desk *self, double speed, uint64_t weights);

/* The call whose turn has come, or NULL. Its shape and body are the main thread's until it is answered. */
call_slot *desk_take_call(desk *self);
/* Takes over the answer's bytes. */
void desk_answer(desk *self, call_slot *slot, call_body answer, double flops);
/* How many servers, this one included, compute on its cores. */
int desk_count_sharers(desk *self);
/* Since it was last asked. */
int64_t desk_take_refusals(desk *self);
