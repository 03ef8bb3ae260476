#include "wire/link_watch.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/file.h"

/* ZeroMQ does not say why a connection ended. A second descriptor of it does: if the other end has not hung up, ZeroMQ
 * has. */
typedef struct {
    int number, copy;
    figure address;
    bool is_fresh; /* its events were already waiting, so the number may have passed to another connection */
} connection;

struct link_watch {
    host_link *watched, events;
    VECTOR(connection) connections;
    bool handshake_failed; /* of the connection whose end comes next */
};

link_watch *link_watch_new(link_hub *hub, host_link *watched) {
    static atomic_long count;
    const file_path endpoint = path_format("inproc://watch.%ld", ++count);
    link_watch *self = NEW(link_watch);
    self->watched = watched;
    self->events.socket = zmq_socket(link_hub_context(hub), ZMQ_PAIR);
    /* A full queue of events would stop ZeroMQ's thread. */
    if (!self->events.socket || zmq_setsockopt(self->events.socket, ZMQ_RCVHWM, &(int){0}, sizeof(int)) != 0 ||
        zmq_socket_monitor(watched->socket, endpoint.text, ZMQ_EVENT_ALL) != 0 ||
        zmq_connect(self->events.socket, endpoint.text) != 0)
        die("watching a link between hosts: %s", zmq_strerror(errno));
    return self;
}

void link_watch_free(link_watch *self) {
    if (!self)
        return;
    zmq_socket_monitor(self->watched->socket, NULL, 0);
    link_close(&self->events, 0);
    EACH (each, &self->connections)
        close(each->copy);
    free(self->connections.items);
    free(self);
}

static void follow(link_watch *self, int number) {
    connection added = {number, fcntl(number, F_DUPFD_CLOEXEC, 0), .is_fresh = true};
    struct sockaddr_in caller = {0};
    if (added.copy < 0)
        return;
    if (getpeername(added.copy, (struct sockaddr *)&caller, &(socklen_t){sizeof caller}) == 0 &&
        inet_ntop(caller.sin_family, &caller.sin_addr, added.address.text, sizeof added.address.text))
        PUSH(&self->connections, added);
    else
        close(added.copy);
}

static bool is_established(int descriptor) {
    struct tcp_info info;
    return getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0 &&
           info.tcpi_state == TCP_ESTABLISHED;
}

static link_incident explain_end(link_watch *self, int number) {
    link_incident out = {.kind = self->handshake_failed ? LINK_KEY_REFUSED : LINK_CLOSED, .connection = number};
    self->handshake_failed = false;
    EACH (each, &self->connections) {
        if (each->number != number)
            continue;
        out.address = each->address;
        if (out.kind == LINK_CLOSED && !each->is_fresh && is_established(each->copy))
            out.kind = LINK_CUT_OFF;
        close(each->copy);
        *each = self->connections.items[--self->connections.count];
        break;
    }
    return out;
}

/* A caller that hangs up in the handshake has not been refused. One that is hung up on has. */
static bool tells_of_refusal(const link_watch *self, int event) {
    return event == ZMQ_EVENT_HANDSHAKE_FAILED_PROTOCOL || event == ZMQ_EVENT_HANDSHAKE_FAILED_AUTH ||
           (event == ZMQ_EVENT_HANDSHAKE_FAILED_NO_DETAIL && !self->watched->listens);
}

bool link_watch_next(link_watch *self, link_incident *out) {
    struct __attribute__((packed)) {
        uint16_t event;
        int32_t value;
    } news;
    while (zmq_recv(self->events.socket, &news, sizeof news, ZMQ_DONTWAIT) == sizeof news) {
        zmq_recv(self->events.socket, &(char){0}, 1, ZMQ_DONTWAIT); /* the endpoint */
        self->handshake_failed |= tells_of_refusal(self, news.event);
        if (news.event == ZMQ_EVENT_ACCEPTED || news.event == ZMQ_EVENT_CONNECTED)
            follow(self, news.value);
        else if (news.event == ZMQ_EVENT_DISCONNECTED)
            *out = explain_end(self, news.value);
        else if (news.event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED || news.event == ZMQ_EVENT_CLOSED)
            *out = (link_incident){.kind = news.event == ZMQ_EVENT_CLOSED ? LINK_UNREACHABLE : LINK_CONNECTED};
        if (news.event & (ZMQ_EVENT_DISCONNECTED | ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_CLOSED))
            return true;
    }
    EACH (each, &self->connections)
        each->is_fresh = false;
    return false;
}

bool link_watch_is_open(const link_watch *self, int number) {
    EACH (each, &self->connections)
        if (each->number == number)
            return true;
    return false;
}

int link_watch_descriptor(const link_watch *self) {
    return link_descriptor(&self->events);
}
