/* Links between the processes of a fixed group that has one process on each host.
 *
 * Every message carries the group's session, its sender's rank and a sequence number. So leftovers of an earlier
 * session are dropped, and a lost message shows as a gap. Nothing is sent again, and nothing here blocks. */
#pragma once

#include "wire/link.h"

typedef struct {
    int rank, size;
    const char *session; /* copied, as is the key */
    const link_key *key;
    int threads; /* that encrypt */
} numbered_settings;

typedef struct {
    host_link link;
    int64_t sent, heard;          /* messages */
    double sent_time, heard_time; /* of the last, by clock_seconds; 0 before the first */
} numbered_link;

typedef struct {
    int rank, size;
    char *session;
    link_key key;
    link_hub *hub; /* NULL until it listens */
    host_link inbox;
    numbered_link *hosts; /* by rank */
} numbered_links;

/* At a free port of `address`. */
bool numbered_listen(numbered_links *self, numbered_settings settings, const char *address, int *port_number,
                     error *err);
/* Then for each other host, before anything is sent to it. */
bool numbered_dial(numbered_links *self, int host, const char *endpoint, error *err);
/* Drops what is unsent. One that is still zeroed is fine. */
void numbered_close(numbered_links *self);

/* Takes over the fields, which may be NULL. The payload is not copied, as in link_send. */
void numbered_send(numbered_links *self, int host, const char *type, json_t *fields, const void *payload, size_t bytes);
/* *got is the next parcel, for the caller to free, and *host its sender; or NULL if none has come. False at a gap,
 * after which the links are of no more use. */
bool numbered_receive(numbered_links *self, parcel **got, int *host, error *err);
