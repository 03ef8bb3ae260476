#include "wire/port.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/pulse.h"
#include "base/text.h"

const char *port_direction_name(port_direction direction) {
    static const char *const names[] = {"in", "out", "both"};
    return names[direction];
}

json_t *port_describe(const port_spec *spec) {
    return json_build("{ss ss sb sb sb sb}", "type", spec->type, "direction", port_direction_name(spec->direction),
                      "serves", spec->serves, "segment", spec->segment, "many", spec->many, "lone_skips",
                      spec->lone_skips);
}

static void require(bool ok, const char *action, const char *object) {
    if (!ok)
        die("%s %s: %s", action, object, zmq_strerror(errno));
}

static void set_number(void *socket, int name, int value) {
    require(zmq_setsockopt(socket, name, &value, sizeof value) == 0, "configuring", "a socket");
}

static void *socket_new(void *context, int type) {
    void *socket = zmq_socket(context, type);
    require(socket != NULL, "creating", "a socket");
    const int64_t limit = MESSAGE_LIMIT_BYTES;
    require(zmq_setsockopt(socket, ZMQ_MAXMSGSIZE, &limit, sizeof limit) == 0, "configuring", "a socket");
    set_number(socket, ZMQ_SNDHWM, 0);
    set_number(socket, ZMQ_RCVHWM, 0);
    set_number(socket, ZMQ_RECONNECT_IVL, 5); /* a dialler may start a moment before its server */
    set_number(socket, ZMQ_RECONNECT_IVL_MAX, 100);
    return socket;
}

static segment inherited_segment(const json_t *wiring) {
    segment inherited = {.descriptor = (int)json_get_integer(wiring, "segment", -1)};
    if (inherited.descriptor >= 0)
        fcntl(inherited.descriptor, F_SETFD, FD_CLOEXEC);
    return inherited;
}

static void dial(const port *self, port_peer *peer, const char *endpoint) {
    if (peer->socket) {
        set_number(peer->socket, ZMQ_LINGER, 0);
        zmq_close(peer->socket);
    }
    peer->socket = socket_new(self->context, ZMQ_DEALER);
    require(zmq_setsockopt(peer->socket, ZMQ_ROUTING_ID, self->own_name, strlen(self->own_name)) == 0, "naming",
            "a socket");
    require(zmq_connect(peer->socket, endpoint) == 0, "connecting to", endpoint);
}

void port_open(port *self, void *context, const json_t *wiring, const char *own_name, int64_t generation) {
    const json_t *peers = json_object_get(wiring, "peers");
    *self = (port){.memory = inherited_segment(wiring),
                   .generation = generation,
                   .peer_count = (int)json_array_size(peers),
                   .context = context,
                   .own_name = own_name,
                   .redial_signal = -1};
    self->most_peers = self->peer_count + PORT_ADDED_PEERS;
    self->peers = NEW_ARRAY(port_peer, self->most_peers);
    const char *endpoint = json_get_text(wiring, "bind");
    if (endpoint) {
        self->socket = socket_new(context, ZMQ_ROUTER);
        set_number(self->socket, ZMQ_ROUTER_HANDOVER, 1);
        require(zmq_bind(self->socket, endpoint) == 0, "binding", endpoint);
    } else {
        self->redial_signal = eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC);
        require(self->redial_signal >= 0, "creating", "an eventfd");
    }
    for (int i = 0; i < self->peer_count; i++) {
        const json_t *peer = json_array_get(peers, (size_t)i);
        self->peers[i].name = text_copy(json_get_text(peer, "name"));
        self->peers[i].memory = inherited_segment(peer);
        if (!self->socket)
            dial(self, &self->peers[i], json_get_text(peer, "connect"));
    }
}

void port_add_peer(port *self, const char *name, const char *endpoint) {
    CHECK(!self->socket && self->peer_count < self->most_peers);
    port_peer *added = &self->peers[self->peer_count];
    added->name = text_copy(name);
    added->memory = inherited_segment(NULL);
    dial(self, added, endpoint);
    self->peer_count++;
}

void port_redial(port *self, const char *name, const char *endpoint) {
    for (int i = 0; !self->socket && i < self->peer_count; i++) {
        if (!text_equal(self->peers[i].name, name))
            continue;
        char *unused = atomic_exchange(&self->peers[i].next_endpoint, text_copy(endpoint));
        if (!unused)
            eventfd_write(self->redial_signal, 1);
        free(unused);
    }
}

static json_t *follow_redial(port *self, int *peer) {
    for (int i = 0; i < self->peer_count; i++) {
        if (!self->peers[i].next_endpoint)
            continue;
        char *endpoint = atomic_exchange(&self->peers[i].next_endpoint, NULL);
        TEMP_FAILURE_RETRY(eventfd_read(self->redial_signal, &(eventfd_t){0})); /* one count for each endpoint */
        dial(self, &self->peers[i], endpoint);
        free(endpoint);
        if (peer)
            *peer = i;
        return message_new(PORT_REDIALLED, 0, NULL);
    }
    return NULL;
}

static void send_frame(void *socket, const void *bytes, size_t size, int flags, const char *peer) {
    require(TEMP_FAILURE_RETRY(zmq_send(socket, bytes, size, flags)) >= 0, "sending to", peer);
}

void port_send(port *self, int peer, json_t *message) {
    CHECK(peer >= 0 && peer < self->peer_count);
    const char *name = self->peers[peer].name;
    buffer bytes = {0};
    json_object_set_new(message, "generation", json_integer(self->generation));
    message_encode(message, &bytes);
    json_decref(message);
    if (self->socket)
        send_frame(self->socket, name, strlen(name), ZMQ_SNDMORE, name);
    send_frame(self->socket ? self->socket : self->peers[peer].socket, bytes.items, bytes.count, 0, name);
    free(bytes.items);
}

static bool receive_frame(void *socket, zmq_msg_t *frame) {
    bool got = TEMP_FAILURE_RETRY(zmq_msg_recv(frame, socket, ZMQ_DONTWAIT)) >= 0;
    require(got || errno == EAGAIN, "receiving from", "a socket");
    return got;
}

static int peer_named(const port *self, zmq_msg_t *frame) {
    int size = (int)zmq_msg_size(frame);
    const char *name = zmq_msg_data(frame);
    for (int i = 0; i < self->peer_count; i++)
        if (strlen(self->peers[i].name) == (size_t)size && memcmp(self->peers[i].name, name, (size_t)size) == 0)
            return i;
    protocol_broken("a message came from \"%.*s\", which is no peer's name; a dialler must set its routing id", size,
                    name);
}

/* The peer whose message is now in `frame`, or -1. */
static int receive_any(port *self, zmq_msg_t *frame) {
    if (self->socket) {
        int peer = receive_frame(self->socket, frame) ? peer_named(self, frame) : -1;
        return peer >= 0 && receive_frame(self->socket, frame) ? peer : -1;
    }
    for (int peer = 0; peer < self->peer_count; peer++)
        if (receive_frame(self->peers[peer].socket, frame))
            return peer;
    return -1;
}

json_t *port_receive(port *self, int *peer) {
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    json_t *message = follow_redial(self, peer);
    for (int sender; !message && (sender = receive_any(self, &frame)) >= 0;) {
        const char *name = self->peers[sender].name;
        error err;
        if (zmq_msg_more(&frame))
            protocol_broken("%s sent a message of several frames", name);
        if (!message_decode(zmq_msg_data(&frame), zmq_msg_size(&frame), &message, &err))
            protocol_broken("%s broke the protocol: %s", name, err.text);
        json_object_set_new(message, "from", json_string(name));
        int64_t generation;
        message_take(message, "{sI}", "generation", &generation);
        if (generation != self->generation) {
            json_decref(message);
            message = NULL;
        }
        if (peer)
            *peer = sender;
        pulse();
    }
    zmq_msg_close(&frame);
    return message;
}

void port_add_to_poll(const port *self, poll_list *list) {
    if (self->socket)
        PUSH(list, (zmq_pollitem_t){.socket = self->socket, .events = ZMQ_POLLIN});
    else
        PUSH(list, (zmq_pollitem_t){.fd = self->redial_signal, .events = ZMQ_POLLIN});
    for (int i = 0; i < self->peer_count && !self->socket; i++)
        PUSH(list, (zmq_pollitem_t){.socket = self->peers[i].socket, .events = ZMQ_POLLIN});
}

void poll_list_wait(poll_list *list, double seconds) {
    int ready = zmq_poll(list->items, (int)list->count, seconds < 0 ? -1 : (long)ceil(seconds * 1000));
    require(ready >= 0 || errno == EINTR, "polling", "sockets");
    free(list->items);
    *list = (poll_list){0};
}
