/* A swarm's sockets: one that listens, if this peer can, and one for each endpoint that it dials. Messages for a peer
 * take the connection on which it last introduced itself, whichever side opened that. */
#pragma once

#include "swarm.h"
#include "wire/link_key.h"

typedef struct network network;

/* `warn` gets a line for each refusal. */
network *network_new(const link_key *key, void (*warn)(void *context, const char *text), void *context);
bool network_listen(network *self, const char *endpoint, error *err);
/* Gives what is unsent a moment to leave. */
void network_free(network *self);

/* As in swarm_io. */
void network_greet(network *self, const char *endpoint, json_t *message, bool afresh);
void network_send(network *self, int64_t to, json_t *message, const void *payload, size_t bytes);

/* Hands over what has come, or a fair part of it. */
void network_deliver(network *self, swarm *to);
/* If there is no news, the descriptor becomes readable with the next. */
bool network_has_news(const network *self);
int network_descriptor(const network *self);

/* Of messages and payloads, without what CURVE and TCP add. */
int64_t network_sent_bytes(const network *self);
