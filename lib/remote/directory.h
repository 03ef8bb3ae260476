/* The servers that a process knows of, client or server, each with a link of its own.
 *
 * It asks each for its card every second or two. A card lists the servers that its writer is in touch with, and a
 * server that asks says where it listens, so one address leads to all. Only addresses are passed on, and all else is
 * heard from the server itself: nothing goes stale, and no clocks are compared. Everything here runs under the
 * I/O thread's lock. */
#pragma once

#include "remote/card.h"
#include "remote/fingerprint.h"
#include "remote/io_thread.h"
#include "wire/link_watch.h"

enum { DIRECTORY_MOST_SERVERS = 128, DIRECTORY_GREETING_SECONDS = 5 };

typedef enum {
    STANDING_UNHEARD,
    STANDING_PRESENT,
    STANDING_REFUSED, /* it answers, and is of no use */
    STANDING_ABSENT,
    STANDING_ALIAS, /* another name of a server that is present, or of this process */
} standing;

typedef struct {
    char *endpoint;
    bool given; /* by the user, so it is never forgotten */
    standing standing;
    char *cause;      /* why it is absent or refused */
    server_card card; /* its last; the id is 0 before the first */
    double round_trip;
    host_link link;
    double busy_time, busy_seconds; /* a client's: until when it is not called, and how long that last was */

    double known_time, heard_time, asked_time, next_time; /* the last is when to ask or dial again */
    double awaited_time; /* since when it is said to be there and has not answered; else 0 */
    bool has_called;     /* itself, in that time */
    bool owes_card, is_banned;
    double redial_seconds;
    link_watch *watch;
} known_server;

typedef struct {
    io_thread *thread;
    link_hub *hub;
    const link_key *key;
    const fingerprint *model;
    int64_t layers;
    double silence_seconds; /* after which a server counts as absent */

    /* A server's; NULL in a client. */
    const server_card *own;
    const char *own_endpoint;

    /* A client's, with the I/O thread's context; NULL in a server. */
    bool (*suits)(void *context, const server_card *card, error *err); /* the error goes on from the server's name */
    void (*on_parcel)(void *context, known_server *from, parcel *got); /* a card too, once it is filed */
    void (*on_loss)(void *context, known_server *lost);                /* nothing that was sent will be answered */

    VECTOR(known_server *) servers;
    text_list newcomers; /* that found it full */
    bool warned_of_crowd;
} directory;

/* For those that a user gives. */
bool directory_check_endpoints(const text_list *endpoints, error *err);
/* One that is no endpoint is left out. One too many takes the place of the oldest that was neither given nor ever heard
 * from, at the next directory_attend. One that is known and absent is tried again. */
void directory_add(directory *self, const char *endpoint, bool given);
/* The same for one that has called, and named itself. */
void directory_meet(directory *self, const char *endpoint);
/* Dials, asks, reads and forgets, as is due, and lists what should wake it again. */
void directory_attend(directory *self, poll_list *wakers);
/* What that does with each parcel that it reads. It opens no socket. */
void directory_hear(directory *self, known_server *from, parcel *got);
/* Forgets all, and closes their links. */
void directory_clear(directory *self);

/* Closes its link, and dials it again after a while. */
void directory_lose(directory *self, known_server *server, const char *cause);
/* Refuses it until another process answers there. The cause goes on from its name. */
void directory_ban(directory *self, known_server *server, const char *cause);

/* Whether all have answered or had DIRECTORY_GREETING_SECONDS to. */
bool directory_is_settled(const directory *self);
/* The spans of those that are present and have got as far as `least`, this process's among them. */
holder_list directory_holders(const directory *self, server_state least);
/* Of those that are present, or have just called: two that join at once must learn of each other. */
json_t *directory_endpoints(const directory *self);
/* A row for each server, and one for the layers that nobody serves. */
json_t *directory_table(const directory *self);
