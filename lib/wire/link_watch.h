/* What becomes of a link's connections. ZeroMQ turns away a wrong key or an oversized frame without a word to either
 * side; a watch finds out, so that both can say so. */
#pragma once

#include "wire/link.h"

typedef enum {
    LINK_CONNECTED,   /* the keys agree */
    LINK_UNREACHABLE, /* to one that dials: nothing listens there */
    LINK_KEY_REFUSED, /* the handshake failed: the other end has another key, or is no gradpipe */
    LINK_CUT_OFF,     /* the other end sent a frame over the limit, or one that was not sealed */
    LINK_CLOSED,
} link_incident_kind;

typedef struct {
    link_incident_kind kind;
    figure address; /* of the other end; empty if it was gone too soon */
    int connection; /* that has ended; a later one may get its number */
} link_incident;

typedef struct link_watch link_watch;

/* Of an open link. Free the watch before the link is closed or dialled anew; NULL is fine. */
link_watch *link_watch_new(link_hub *hub, host_link *watched);
void link_watch_free(link_watch *self);

/* Never blocks. Call it until it is false whenever the descriptor is readable: a connection that ZeroMQ has
 * dropped stays open until then. */
bool link_watch_next(link_watch *self, link_incident *out);
int link_watch_descriptor(const link_watch *self);
/* Whether that connection has begun, and no incident has told of its end. */
bool link_watch_is_open(const link_watch *self, int number);
