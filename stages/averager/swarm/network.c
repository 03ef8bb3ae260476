#include "network.h"

#include <sys/epoll.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "wire/link_endpoint.h"
#include "wire/link_watch.h"

enum { MOST_QUEUED = 512, MOST_AT_A_TIME = 256, MOST_STRIKES = 1000 };

static const double FORGOTTEN_SECONDS = 3600;

typedef struct {
    char *endpoint; /* NULL for the one that listens */
    host_link link;
    link_watch *watch;
    bool is_forgotten; /* which can happen while its parcels are being handed over */
} peer_socket;

typedef struct {
    peer_socket *via;
    link_caller caller;
    int number;
    int64_t id; /* of the peer at its other end */
    bool is_route;
    int strikes; /* messages that the swarm had no use for */
    double opened_time, heard_time;
} connection;

struct network {
    link_key key;
    link_hub *hub;
    int poller;
    VECTOR(peer_socket *) lines;
    VECTOR(connection) connections;
    int64_t sent_bytes;
    void (*warn)(void *context, const char *text);
    void *context;
};

network *network_new(const link_key *key, void (*warn)(void *context, const char *text), void *context) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) /* each peer takes several */
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    network *self = NEW(network);
    *self = (network){*key, link_hub_new(1), epoll_create1(EPOLL_CLOEXEC), .warn = warn, .context = context};
    CHECK(self->poller >= 0);
    link_hub_limit_frames(self->hub, SWARM_FRAME_LIMIT_BYTES);
    return self;
}

static void poll_line(const network *self, const peer_socket *it, int operation) {
    const int descriptors[] = {link_descriptor(&it->link), link_watch_descriptor(it->watch)};
    for (size_t i = 0; i < COUNT(descriptors); i++)
        CHECK(epoll_ctl(self->poller, operation, descriptors[i], &(struct epoll_event){.events = EPOLLIN}) == 0);
}

static peer_socket *add_line(network *self, const char *endpoint, host_link link) {
    peer_socket *added = NEW(peer_socket);
    *added = (peer_socket){endpoint ? text_copy(endpoint) : NULL, .link = link};
    added->watch = link_watch_new(self->hub, &added->link);
    poll_line(self, added, EPOLL_CTL_ADD);
    PUSH(&self->lines, added);
    return added;
}

static void remove_connection(network *self, connection *it) {
    *it = self->connections.items[--self->connections.count];
}

static void remove_line(network *self, peer_socket **at, double linger_seconds) {
    peer_socket *it = *at;
    for (size_t i = self->connections.count; i-- > 0;)
        if (self->connections.items[i].via == it)
            remove_connection(self, &self->connections.items[i]);
    *at = self->lines.items[--self->lines.count];
    poll_line(self, it, EPOLL_CTL_DEL);
    link_watch_free(it->watch);
    link_close(&it->link, linger_seconds);
    free(it->endpoint);
    free(it);
}

bool network_listen(network *self, const char *endpoint, error *err) {
    link_endpoint at;
    figure address;
    host_link link;
    if (!link_endpoint_parse(endpoint, &at, err) || !link_listen_address(at.host, &address, err) ||
        !link_listen(&link, self->hub, &self->key, address.text, &at.port, MOST_QUEUED, err))
        return false;
    add_line(self, NULL, link);
    return true;
}

void network_free(network *self) {
    while (self->lines.count) {
        bool is_in_use = false;
        EACH (each, &self->connections)
            is_in_use |= each->via == self->lines.items[0] && each->is_route;
        remove_line(self, self->lines.items, is_in_use ? 0.5 : 0);
    }
    link_hub_free(self->hub);
    close(self->poller);
    free(self->lines.items);
    free(self->connections.items);
    free(self);
}

static void send_on(network *self, peer_socket *via, const link_caller *to, json_t *message, const void *payload,
                    size_t bytes) {
    self->sent_bytes += link_send_copy(&via->link, to, message, payload, bytes);
}

void network_greet(network *self, const char *endpoint, json_t *message, bool afresh) {
    peer_socket *via = NULL;
    EACH (each, &self->lines) {
        if (!text_equal((*each)->endpoint, endpoint))
            continue;
        (*each)->is_forgotten |= afresh;
        via = (*each)->is_forgotten ? via : *each;
    }
    host_link link = {0};
    if (message && !via && link_dial(&link, self->hub, &self->key, endpoint, MOST_QUEUED, &(error){0}))
        via = add_line(self, endpoint, link);
    if (message && via)
        send_on(self, via, NULL, message, NULL, 0);
    else
        json_decref(message);
}

static connection *route_to(const network *self, int64_t id) {
    EACH (each, &self->connections)
        if (each->id == id && each->is_route)
            return each;
    return NULL;
}

void network_send(network *self, int64_t to, json_t *message, const void *payload, size_t bytes) {
    const connection *route = route_to(self, to);
    if (route)
        send_on(self, route->via, &route->caller, message, payload, bytes);
    else
        json_decref(message);
}

static void refuse(const network *self, const char *address, const char *cause) {
    char *text = text_format("refused a connection%s%s: %s", *address ? " with " : "", address, cause);
    self->warn(self->context, text);
    free(text);
}

static connection *connection_of(network *self, peer_socket *via, const parcel *got, double now) {
    EACH (each, &self->connections)
        if (each->via == via && memcmp(&each->caller, &got->caller, sizeof got->caller) == 0)
            return each;
    PUSH(&self->connections, (connection){via, got->caller, got->connection, .opened_time = now});
    return &self->connections.items[self->connections.count - 1];
}

/* An incoming connection always belongs to one peer. An outgoing one may reach another peer after each reconnection. */
static bool pass_on(network *self, connection *from, parcel *got, swarm *to, double now) {
    const int64_t id = json_get_integer(got->message, "id", 0);
    const bool introduces = message_is(got->message, "hello") || message_is(got->message, "welcome");
    if (!got->message)
        refuse(self, got->address.text, "it sent what is no message");
    if (id <= 0 || (from->id && from->id != id && !from->via->endpoint))
        return false;
    connection *route = route_to(self, id);
    if (route && introduces)
        route->is_route = false;
    from->is_route = !route || introduces || route == from;
    from->id = id;
    const peer_message it = {got->message, zmq_msg_data(&got->payload), (int64_t)zmq_msg_size(&got->payload),
                             got->address.text, from->via->endpoint};
    return swarm_receive(to, &it, now);
}

static void take_parcels(network *self, peer_socket *via, swarm *to) {
    parcel *got;
    for (int count = 0; count < MOST_AT_A_TIME && (got = link_receive(&via->link)); count++, parcel_free(got)) {
        const double now = clock_seconds();
        connection *from = connection_of(self, via, got, now);
        from->heard_time = now;
        from->number = got->connection;
        if (from->strikes < MOST_STRIKES && !pass_on(self, from, got, to, now) && ++from->strikes == MOST_STRIKES)
            refuse(self, got->address.text, "it floods this peer with messages, and is no longer heard");
    }
}

static void take_incident(network *self, const peer_socket *via, const link_incident *it, swarm *to, double before) {
    if (via->endpoint && it->kind != LINK_CLOSED && it->kind != LINK_CUT_OFF)
        swarm_call_ended(to, via->endpoint,
                         it->kind == LINK_CONNECTED     ? CALL_UNANSWERED
                         : it->kind == LINK_UNREACHABLE ? CALL_UNREACHABLE
                                                        : CALL_KEY_REFUSED,
                         before);
    else if (it->kind == LINK_KEY_REFUSED)
        refuse(self, it->address.text, "it has another run.key, or is no peer");
    else if (it->kind == LINK_CUT_OFF)
        refuse(self, it->address.text, "it sent a frame of more than 1 MiB, or one that was not sealed");
    for (size_t i = self->connections.count; it->kind >= LINK_KEY_REFUSED && i-- > 0;) {
        connection *each = &self->connections.items[i];
        if (each->via != via || each->number != it->connection || each->opened_time >= before)
            continue;
        if (each->is_route)
            swarm_hang_up(to, each->id);
        remove_connection(self, each);
    }
}

/* Messages are taken before the news that their connection has ended. By then its descriptor may be another
 * connection's. */
static void attend_socket(network *self, peer_socket *via, swarm *to) {
    VECTOR(link_incident) incidents = {0};
    for (link_incident next; link_watch_next(via->watch, &next);)
        PUSH(&incidents, next);
    const double before = clock_seconds();
    take_parcels(self, via, to);
    EACH (each, &incidents)
        take_incident(self, via, each, to, before);
    free(incidents.items);
}

void network_deliver(network *self, swarm *to) {
    for (size_t i = self->lines.count; i-- > 0;) {
        if (self->lines.items[i]->is_forgotten)
            remove_line(self, &self->lines.items[i], 0);
        else
            attend_socket(self, self->lines.items[i], to);
    }
    const double now = clock_seconds();
    for (size_t i = self->connections.count; i-- > 0;)
        if (now > self->connections.items[i].heard_time + FORGOTTEN_SECONDS)
            remove_connection(self, &self->connections.items[i]);
}

bool network_has_news(const network *self) {
    EACH (each, &self->lines)
        if (link_has_news(&(*each)->link))
            return true;
    return false;
}

int network_descriptor(const network *self) {
    return self->poller;
}

int64_t network_sent_bytes(const network *self) {
    return self->sent_bytes;
}
