#include "transport.h"

#include <sys/random.h>

#include "base/clock.h"
#include "base/hash.h"
#include "wire/link_endpoint.h"

static const double PEER_SILENCE_SECONDS = 30;
enum { PARCELS_AT_A_TIME = 64 };

/* ---- The I/O thread ---- */

static void send_to(void *context, const link_caller *to, json_t *message, call_body body) {
    transport *self = context;
    const int64_t number = message_step(message);
    link_send(&self->link, to, message, NULL, 0);
    call_send_pieces(&self->link, to, number, body.bytes, body.size);
}

static void warn(void *context, const char *text) {
    io_thread_warn(&((transport *)context)->thread, "%s", text);
}

static bool is_open(void *context, int connection) {
    return link_watch_is_open(((transport *)context)->watch, connection);
}

static json_t *describe_server(void *context, const char *endpoint) {
    directory *others = &((transport *)context)->others;
    directory_add_caller(others, endpoint);
    return json_build("{so so}", "model", fingerprint_describe(others->model), "servers", directory_endpoints(others));
}

static void poll_sockets(void *context, poll_list *polled) {
    transport *self = context;
    for (link_incident incident; link_watch_next(self->watch, &incident);)
        admission_take_incident(&self->admission, &incident, clock_seconds());
    for (int count = 0; count < PARCELS_AT_A_TIME; count++) {
        parcel *got = link_receive(&self->link);
        if (!got)
            break;
        if (admission_take_parcel(&self->admission, got, clock_seconds()))
            io_thread_wake_main(&self->thread);
        parcel_free(got);
    }
    admission_tick(&self->admission, clock_seconds());
    directory_poll(&self->others, polled);
    PUSH(polled, (zmq_pollitem_t){self->link.socket, .events = ZMQ_POLLIN});
    PUSH(polled, (zmq_pollitem_t){.fd = link_watch_descriptor(self->watch), .events = ZMQ_POLLIN});
}

/* ---- The main thread ---- */

static json_t *table(void *context) {
    return directory_table(&((transport *)context)->others);
}

/* The most messages that may be queued for one caller. It is doubled, since ZeroMQ counts sent messages late. */
static int most_queued(const call_shape *largest, int64_t slots) {
    const int64_t parcels = 2 + call_answer_bytes(largest) / CALL_PIECE_BYTES;
    return (int)MIN(2 * (slots * parcels + RATE_LIMIT_PER_SECOND), INT32_MAX);
}

bool transport_open(transport *self, stage *owner, const transport_settings *settings, server_card card, error *err) {
    if (getrandom(&card.id, sizeof card.id, 0) != sizeof card.id)
        return fail_errno(err, ERR_SYSTEM, "drawing the server's id");
    card.id = (card.id & ((INT64_C(1) << 52) - 1)) + 1;
    *self = (transport){.thread = {owner, poll_sockets, table, .context = self}};
    admission_init(&self->admission, (admission_io){self, send_to, warn, is_open, describe_server}, card,
                   &settings->largest, settings->queue_slots);
    self->others = (directory){.thread = &self->thread,
                               .hub = call_hub_new(),
                               .key = settings->key,
                               .model = settings->model,
                               .layers = settings->layers,
                               .silence_seconds = PEER_SILENCE_SECONDS,
                               .own = &self->admission.card,
                               .own_endpoint = settings->announce};
    link_endpoint at;
    figure address;
    if (!link_endpoint_parse(settings->listen, &at, err) || !link_listen_address(at.host, &address, err) ||
        !link_listen(&self->link, self->others.hub, settings->key, address.text, &at.port,
                     most_queued(&settings->largest, settings->queue_slots), err))
        return blame(err, "listen");
    self->watch = link_watch_new(self->others.hub, &self->link);
    EACH (peer, settings->peers)
        directory_add(&self->others, *peer, true);
    io_thread_start(&self->thread);
    return true;
}

/* Two servers that chose at once would take the same layers, so the one with the lower id chooses first. Each has the
 * other's card by then: it has learnt of the other from a third server, or from the other's own request for a card. */
static bool may_choose(const transport *self, bool alone) {
    EACH (at, &self->others.servers) {
        const known_server *each = *at;
        alone |= each->status == SERVER_PRESENT || each->status == SERVER_REFUSED;
        if (each->status == SERVER_PRESENT && each->card.state == SERVER_CHOOSING &&
            each->card.id < self->admission.card.id)
            return false;
    }
    return alone && directory_is_settled(&self->others);
}

layer_range transport_try_to_choose(transport *self, int64_t count, bool alone) {
    io_thread_lock(&self->thread);
    if (may_choose(self, alone)) {
        holder_list holders = directory_holders(&self->others, SERVER_LOADING);
        self->admission.card.layers = route_weakest(&holders, self->others.layers, count);
        self->admission.card.state = SERVER_LOADING;
        free(holders.items);
    }
    io_thread_unlock(&self->thread, false);
    return self->admission.card.layers;
}

void transport_begin_serving(transport *self, double speed, uint64_t weights) {
    io_thread_lock(&self->thread);
    self->admission.card.speed = speed;
    self->admission.card.weights = hash_hex(weights);
    self->admission.card.state = SERVER_SERVING;
    io_thread_unlock(&self->thread, false);
}

call_slot *transport_take_call(transport *self) {
    io_thread_lock(&self->thread);
    call_slot *slot = queue_start_next(&self->admission.queue);
    io_thread_unlock(&self->thread, false);
    return slot;
}

void transport_answer(transport *self, call_slot *slot, call_body answer, double flops) {
    io_thread_lock(&self->thread);
    queue_answer(slot, answer, flops);
    io_thread_unlock(&self->thread, true);
}

int transport_count_sharers(transport *self) {
    int sharers = 1;
    io_thread_lock(&self->thread);
    EACH (each, &self->others.servers)
        sharers += (*each)->status == SERVER_PRESENT && self->admission.card.cores &&
                   (*each)->card.cores == self->admission.card.cores;
    io_thread_unlock(&self->thread, false);
    return sharers;
}

int64_t transport_take_refusals(transport *self) {
    io_thread_lock(&self->thread);
    const int64_t refusals = self->admission.refusals;
    self->admission.refusals = 0;
    io_thread_unlock(&self->thread, false);
    return refusals;
}
