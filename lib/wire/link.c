#include "wire/link.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>

#include "base/file.h"

/* ZMQ_ZAP_ENFORCE_DOMAIN, which zmq.h hides. Without it, a server whose gatekeeper is gone admits everyone. */
enum { ENFORCE_DOMAIN = 93 };

struct link_hub {
    void *context;
    void *gate; /* where ZeroMQ asks whether to admit a caller; NULL until a link listens */
    pthread_t gatekeeper;
    uint8_t admitted[LINK_KEY_BYTES];
    int64_t frame_limit_bytes;
};

static void require(bool ok, const char *action) {
    if (!ok)
        die("%s a link between hosts: %s", action, zmq_strerror(errno));
}

static void set_bytes(void *socket, int name, const void *value, size_t size) {
    require(zmq_setsockopt(socket, name, value, size) == 0, "configuring");
}

static void set_number(void *socket, int name, int value) {
    set_bytes(socket, name, &value, sizeof value);
}

link_hub *link_hub_new(int threads) {
    link_hub *hub = NEW(link_hub);
    hub->context = zmq_ctx_new();
    hub->frame_limit_bytes = LINK_FRAME_LIMIT_BYTES;
    require(hub->context && zmq_ctx_set(hub->context, ZMQ_IO_THREADS, threads) == 0, "preparing");
    return hub;
}

void link_hub_free(link_hub *hub) {
    TEMP_FAILURE_RETRY(zmq_ctx_term(hub->context));
    if (hub->gate)
        pthread_join(hub->gatekeeper, NULL);
    free(hub);
}

void link_hub_limit_frames(link_hub *hub, int64_t bytes) {
    hub->frame_limit_bytes = bytes;
}

void *link_hub_context(const link_hub *hub) {
    return hub->context;
}

static bool frame_is(zmq_msg_t *frame, const void *bytes, size_t size) {
    return zmq_msg_size(frame) == size && memcmp(zmq_msg_data(frame), bytes, size) == 0;
}

/* One request of ZAP, ZeroMQ's RFC 27. False once the hub is being freed. */
static bool judge_caller(const link_hub *hub) {
    enum { REQUEST_ID = 1, MECHANISM = 5, CALLER_KEY, FRAMES };
    zmq_msg_t frames[FRAMES];
    for (int i = 0; i < FRAMES; i++)
        zmq_msg_init(&frames[i]);
    int count = 0;
    bool ok = true;
    for (bool more = true; ok && more; count++) {
        zmq_msg_t *frame = &frames[MIN(count, FRAMES - 1)];
        ok = zmq_msg_recv(frame, hub->gate, 0) >= 0;
        more = zmq_msg_more(frame);
    }
    const bool admits = count == FRAMES && frame_is(&frames[MECHANISM], "CURVE", strlen("CURVE")) &&
                        frame_is(&frames[CALLER_KEY], hub->admitted, sizeof hub->admitted);
    ok = ok && zmq_send(hub->gate, "1.0", 3, ZMQ_SNDMORE) >= 0 &&
         zmq_msg_send(&frames[REQUEST_ID], hub->gate, ZMQ_SNDMORE) >= 0 &&
         zmq_send(hub->gate, admits ? "200" : "400", 3, ZMQ_SNDMORE) >= 0;
    for (int blank = 3; ok && blank > 0; blank--) /* the reason, the user and the metadata */
        ok = zmq_send(hub->gate, "", 0, blank > 1 ? ZMQ_SNDMORE : 0) >= 0;
    for (int i = 0; i < FRAMES; i++)
        zmq_msg_close(&frames[i]);
    return ok || errno == EINTR;
}

static void *keep_gate(void *context) {
    link_hub *hub = context;
    while (judge_caller(hub))
        continue;
    zmq_close(hub->gate);
    return NULL;
}

static void open_gate(link_hub *hub, const link_key *key) {
    if (hub->gate) {
        CHECK(memcmp(hub->admitted, key->public_half, sizeof hub->admitted) == 0);
        return;
    }
    memcpy(hub->admitted, key->public_half, sizeof hub->admitted);
    hub->gate = zmq_socket(hub->context, ZMQ_REP);
    require(hub->gate && zmq_bind(hub->gate, "inproc://zeromq.zap.01") == 0, "guarding");
    set_number(hub->gate, ZMQ_LINGER, 0);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    errno = pthread_create(&hub->gatekeeper, NULL, keep_gate, hub);
    require(errno == 0, "guarding");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void *socket_new(link_hub *hub, int type, const link_key *key, int most_queued) {
    void *socket = zmq_socket(hub->context, type);
    require(socket != NULL, "creating");
    set_bytes(socket, ZMQ_MAXMSGSIZE, &hub->frame_limit_bytes, sizeof hub->frame_limit_bytes);
    set_bytes(socket, ZMQ_CURVE_SECRETKEY, key->secret_half, LINK_KEY_BYTES);
    set_number(socket, ZMQ_SNDHWM, most_queued);
    set_number(socket, ZMQ_RCVHWM, most_queued);
    set_number(socket, ZMQ_TCP_KEEPALIVE, 1); /* so that connections from hosts that vanished do not pile up */
    return socket;
}

bool link_listen(host_link *self, link_hub *hub, const link_key *key, const char *address, int *port_number,
                 int most_queued, error *err) {
    open_gate(hub, key);
    *self = (host_link){socket_new(hub, ZMQ_ROUTER, key, most_queued), .listens = true};
    set_number(self->socket, ZMQ_CURVE_SERVER, 1);
    set_bytes(self->socket, ZMQ_ZAP_DOMAIN, "gradpipe", strlen("gradpipe"));
    set_number(self->socket, ENFORCE_DOMAIN, 1);
    set_number(self->socket, ZMQ_BACKLOG, 1024);
    const file_path endpoint =
        *port_number ? path_format("tcp://%s:%d", address, *port_number) : path_format("tcp://%s:*", address);
    char bound[256];
    if (zmq_bind(self->socket, endpoint.text) != 0 ||
        zmq_getsockopt(self->socket, ZMQ_LAST_ENDPOINT, bound, &(size_t){sizeof bound}) != 0) {
        error_set(err, ERR_INPUT, "cannot listen at %s: %s", endpoint.text,
                  errno == ENODEV || errno == EADDRNOTAVAIL ? "that is no address of this host" : zmq_strerror(errno));
        link_close(self, 0);
        return false;
    }
    *port_number = (int)strtol(strrchr(bound, ':') + 1, NULL, 10);
    return true;
}

bool link_dial(host_link *self, link_hub *hub, const link_key *key, const char *endpoint, int most_queued, error *err) {
    link_close(self, 0);
    *self = (host_link){socket_new(hub, ZMQ_DEALER, key, most_queued), .listens = false};
    set_bytes(self->socket, ZMQ_CURVE_PUBLICKEY, key->public_half, LINK_KEY_BYTES);
    set_bytes(self->socket, ZMQ_CURVE_SERVERKEY, key->public_half, LINK_KEY_BYTES);
    set_number(self->socket, ZMQ_RECONNECT_IVL, 20);
    set_number(self->socket, ZMQ_RECONNECT_IVL_MAX, 250);
    if (zmq_connect(self->socket, endpoint) == 0)
        return true;
    error_set(err, ERR_INPUT, "cannot dial %s: %s", endpoint, zmq_strerror(errno));
    link_close(self, 0);
    return false;
}

void link_close(host_link *self, double linger_seconds) {
    if (!self->socket)
        return;
    set_number(self->socket, ZMQ_LINGER, (int)(linger_seconds * 1000));
    zmq_close(self->socket);
    self->socket = NULL;
}

/* False if the queue is full, which only a parcel's first frame can find. */
static bool send_copy(host_link *self, const void *bytes, size_t size, bool more) {
    const int flags = ZMQ_DONTWAIT | (more ? ZMQ_SNDMORE : 0);
    const bool sent = TEMP_FAILURE_RETRY(zmq_send(self->socket, bytes, size, flags)) >= 0;
    require(sent || errno == EAGAIN, "sending on");
    return sent;
}

/* Returns its size, or 0 if it was dropped. */
static size_t send_message(host_link *self, const link_caller *to, json_t *message, size_t payload_bytes) {
    buffer bytes = {0};
    message_encode(message, &bytes);
    json_decref(message);
    if (bytes.count >= LINK_FRAME_LIMIT_BYTES || payload_bytes >= LINK_FRAME_LIMIT_BYTES)
        die("a message for another host has %s or more", figure_bytes(LINK_FRAME_LIMIT_BYTES).text);
    const bool sent = (!self->listens || send_copy(self, to->bytes, to->size, true)) &&
                      send_copy(self, bytes.items, bytes.count, payload_bytes > 0);
    free(bytes.items);
    return sent ? bytes.count : 0;
}

void link_send(host_link *self, const link_caller *to, json_t *message, const void *payload, size_t payload_bytes) {
    if (send_message(self, to, message, payload_bytes) && payload_bytes > 0)
        require(TEMP_FAILURE_RETRY(zmq_send_const(self->socket, payload, payload_bytes, ZMQ_DONTWAIT)) >= 0,
                "sending on");
}

int64_t link_send_copy(host_link *self, const link_caller *to, json_t *message, const void *payload,
                       size_t payload_bytes) {
    const size_t bytes = send_message(self, to, message, payload_bytes);
    if (bytes && payload_bytes)
        send_copy(self, payload, payload_bytes, false);
    return bytes ? (int64_t)(bytes + payload_bytes) : 0;
}

static bool receive_frame(host_link *self, zmq_msg_t *frame) {
    const bool got = TEMP_FAILURE_RETRY(zmq_msg_recv(frame, self->socket, ZMQ_DONTWAIT)) >= 0;
    require(got || errno == EAGAIN, "receiving on");
    return got;
}

parcel *link_receive(host_link *self) {
    parcel *got = NEW(parcel);
    zmq_msg_t *frame = &got->payload; /* each frame passes through, and the last stays */
    zmq_msg_init(frame);
    if (!receive_frame(self, frame)) {
        parcel_free(got);
        return NULL;
    }
    if (self->listens) {
        got->caller.size = MIN(zmq_msg_size(frame), sizeof got->caller.bytes);
        memcpy(got->caller.bytes, zmq_msg_data(frame), got->caller.size);
        receive_frame(self, frame);
    }
    const char *address = zmq_msg_gets(frame, "Peer-Address");
    snprintf(got->address.text, sizeof got->address.text, "%s", address ? address : "");
    got->connection = zmq_msg_get(frame, ZMQ_SRCFD);
    if (!message_decode(zmq_msg_data(frame), zmq_msg_size(frame), &got->message, &(error){0}))
        got->message = NULL;
    if (!zmq_msg_more(frame)) {
        zmq_msg_close(frame);
        zmq_msg_init(frame);
    }
    for (int64_t payloads = 0; zmq_msg_more(frame) && receive_frame(self, frame); payloads++) {
        if (payloads == 1) {
            json_decref(got->message);
            got->message = NULL;
        }
    }
    return got;
}

void parcel_free(parcel *self) {
    json_decref(self->message);
    zmq_msg_close(&self->payload);
    free(self);
}

bool link_has_news(const host_link *self) {
    int events = 0;
    return self->socket && zmq_getsockopt(self->socket, ZMQ_EVENTS, &events, &(size_t){sizeof events}) == 0 &&
           (events & ZMQ_POLLIN);
}

int link_descriptor(const host_link *self) {
    int descriptor = -1;
    if (self->socket)
        zmq_getsockopt(self->socket, ZMQ_FD, &descriptor, &(size_t){sizeof descriptor});
    return descriptor;
}
