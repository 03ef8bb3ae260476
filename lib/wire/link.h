/* Links between hosts: ZeroMQ over TCP, encrypted by CURVE, and open only to those who hold the key's secret half.
 *
 * A *parcel* is a message, and perhaps a payload of raw bytes. Parcels arrive in order, but a connection that breaks
 * loses some without a word: numbering them, bounding what is in flight and telling silence from death are the user's.
 * Nothing here blocks, and one thread at a time may use a link. */
#pragma once

#include <zmq.h>

#include "base/text.h"
#include "wire/link_key.h"
#include "wire/message.h"

enum { LINK_FRAME_LIMIT_BYTES = 16 << 20 };

/* The threads that a process's links share. */
typedef struct link_hub link_hub;

typedef struct {
    void *socket; /* NULL while it is closed */
    bool listens;
} host_link;

/* Names a connection to a link that listens. It proves nothing, and is new after each reconnection. */
typedef struct {
    unsigned char bytes[32];
    size_t size;
} link_caller;

typedef struct {
    json_t *message;
    zmq_msg_t payload;
    link_caller caller;
    figure address; /* of the sender */
    int connection; /* as a link_incident names it */
} parcel;

/* A connection is encrypted by one of the `threads`. */
link_hub *link_hub_new(int threads);
/* Once its links are closed. Waits a moment for what they have yet to send. */
void link_hub_free(link_hub *hub);
/* For the links opened from now on: a larger frame ends its connection. */
void link_hub_limit_frames(link_hub *hub, int64_t bytes);
void *link_hub_context(const link_hub *hub); /* ZeroMQ's */

/* `address` is IPv4, or "*" for all. A *port of 0 takes a free one. All links that listen in a hub have one key.
 * Each connection queues at most `most_queued` parcels, and drops what comes on top; 0 is no limit. */
bool link_listen(host_link *self, link_hub *hub, const link_key *key, const char *address, int *port_number,
                 int most_queued, error *err);
/* Closes it first, dropping what is queued. It keeps trying to connect. */
bool link_dial(host_link *self, link_hub *hub, const link_key *key, const char *endpoint, int most_queued, error *err);
void link_close(host_link *self, double linger_seconds);

/* Takes over the message. `to` is for a link that listens. The payload is not copied: it must stay as it is until the
 * peer is known to have it. */
void link_send(host_link *self, const link_caller *to, json_t *message, const void *payload, size_t payload_bytes);
/* The same with a copy of the payload. Returns the bytes of both that were queued. */
int64_t link_send_copy(host_link *self, const link_caller *to, json_t *message, const void *payload,
                       size_t payload_bytes);
/* The next parcel, or NULL. One that cannot be read, as from another protocol version or with a second payload, has no
 * message. */
parcel *link_receive(host_link *self);
void parcel_free(parcel *self);

/* To poll for parcels: ask whether one has come, after any other call; if not, wait for the descriptor. */
bool link_has_news(const host_link *self);
int link_descriptor(const host_link *self);
