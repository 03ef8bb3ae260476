/* The servers that a process knows of, client or server, each with a link of its own.
 *
 * The directory asks each server for its card every second or two. A card lists the other servers that its sender
 * knows, and a server that asks says where it listens, so one address leads to all of them. Only addresses are passed
 * on. All else comes from the server itself, so nothing goes stale and no clocks are compared. Everything here runs
 * under the I/O thread's lock. */
#pragma once

#include "remote/card.h"
#include "remote/fingerprint.h"
#include "remote/io_thread.h"
#include "wire/link_watch.h"

enum { DIRECTORY_MOST_SERVERS = 128, DIRECTORY_GREETING_SECONDS = 5 };

typedef enum {
    SERVER_UNKNOWN,
    SERVER_PRESENT,
    SERVER_REFUSED, /* it answers, but cannot be used */
    SERVER_ABSENT,
    SERVER_ALIAS, /* another name of a server that is present, or of this process */
} server_status;

typedef struct {
    char *endpoint;
    bool given; /* by the user, so it is never forgotten */
    server_status status;
    char *cause;      /* why it is absent or refused */
    server_card card; /* its last; the id is 0 before the first */
    double round_trip;
    host_link link;
    double busy_time, busy_seconds; /* a client's: until when it is not called, and how long that last was */

    double known_time, heard_time, asked_time, next_time; /* the last is when to ask or dial again */
    double awaited_time; /* since when it is said to be there and has not answered; else 0 */
    bool has_called;     /* itself, in that time */
    bool card_is_pending, is_banned;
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
    bool (*suits)(void *context, const server_card *card, error *err); /* the error follows the server's name */
    void (*on_parcel)(void *context, known_server *from, parcel *got); /* a card too, once it is stored */
    void (*on_loss)(void *context, known_server *lost);                /* nothing that was sent will be answered */

    VECTOR(known_server *) servers;
    text_list overflow; /* endpoints that came when the directory was full */
    bool warned_of_overflow;
} directory;

/* Checks the endpoints that a user gives. */
bool directory_check_endpoints(const text_list *endpoints, error *err);
/* An invalid endpoint is ignored, and a known one that is absent is dialled again. If the directory is full, the next
 * directory_poll makes room by dropping the oldest server that the user did not give and that never answered. */
void directory_add(directory *self, const char *endpoint, bool given);
/* The same for a server that has asked for our card, and given its endpoint. */
void directory_add_caller(directory *self, const char *endpoint);
/* Dials, asks, reads and forgets, as is due, and lists the sockets to wait on next. */
void directory_poll(directory *self, poll_list *polled);
/* Handles one message that directory_poll has read. It opens no socket. */
void directory_receive(directory *self, known_server *from, parcel *got);
/* Forgets all servers, and closes their links. */
void directory_clear(directory *self);

/* Closes its link, and dials it again after a while. */
void directory_lose(directory *self, known_server *server, const char *cause);
/* Refuses it until another process answers there. The cause is worded to follow the server's name. */
void directory_ban(directory *self, known_server *server, const char *cause);

/* Whether every server has answered, or has had DIRECTORY_GREETING_SECONDS to do so. */
bool directory_is_settled(const directory *self);
/* The layers of the servers that are present and have reached the state `least`, including this process. */
holder_list directory_holders(const directory *self, server_state least);
/* Of the servers that are present or have just called: two servers that join at once must learn of each other. */
json_t *directory_endpoints(const directory *self);
/* A row for each server, and one for the layers that nobody serves. */
json_t *directory_table(const directory *self);
