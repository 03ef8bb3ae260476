/* A port: a stage's end of one kind of edge, with a ZeroMQ link to each peer and the segments that go with them.
 *
 * The side that serves binds one ROUTER and only ever answers; the other side dials it with a DEALER named after its
 * process. ZeroMQ's queues are unbounded here, because every protocol bounds what it has in flight by credits of its
 * own. One thread at a time may use a port.
 *
 * A server that is replaced gets a new endpoint, and its diallers new sockets. So nothing of the old conversation can
 * arrive late, and the new one starts from its beginning. */
#pragma once

#include <stdatomic.h>
#include <zmq.h>

#include "wire/message.h"
#include "wire/segment.h"

typedef enum { PORT_IN, PORT_OUT, PORT_BOTH } port_direction;

/* A port has room for these from the start, since another thread reads its peers. */
enum { PORT_ADDED_PEERS = 16 };

typedef struct {
    const char *type; /* batches, gradients, snapshots or events */
    port_direction direction;
    bool serves;
    bool segment;    /* this side writes one */
    bool many;       /* may be wired to several stages */
    bool lone_skips; /* may stay unwired when the stage runs as one process */
} port_spec;

typedef struct {
    char *name;
    void *socket; /* when dialling */
    segment memory;
    char *_Atomic next_endpoint;
    atomic_int queued; /* what a dialler has waiting there, for those who watch the run */
} port_peer;

typedef struct {
    void *socket; /* when serving */
    segment memory;
    int64_t generation;
    atomic_int peer_count; /* 0 if unwired; the processes of one stage are in rank order */
    int most_peers;
    port_peer *peers;
    void *context;
    const char *own_name;
    int redial_signal; /* an eventfd, when dialling */
} port;

/* The type of the message that port_receive gives in place of a peer's, when that peer is new and must be told again
 * whatever has no answer yet. */
#define PORT_REDIALLED "redialled"

json_t *port_describe(const port_spec *spec);
const char *port_direction_name(port_direction direction);

/* `wiring` is the port's entry in the supervisor's hello, or NULL. */
void port_open(port *self, void *context, const json_t *wiring, const char *own_name, int64_t generation);

/* For a port that dials: one more peer, of at most PORT_ADDED_PEERS. */
void port_add_peer(port *self, const char *name, const char *endpoint);

/* From any thread: the peer of this name, if there is one, now listens at `endpoint`. */
void port_redial(port *self, const char *name, const char *endpoint);

/* Takes over the message. Never blocks. */
void port_send(port *self, int peer, json_t *message);
/* The next message of this generation, with its sender's name in `from`, or NULL. Never blocks. */
json_t *port_receive(port *self, int *peer);

typedef VECTOR(zmq_pollitem_t) poll_list;
void port_add_to_poll(const port *self, poll_list *list);
/* Sleeps until something in the list is ready, or for `seconds` if that is not negative. Empties the list. */
void poll_list_wait(poll_list *list, double seconds);
