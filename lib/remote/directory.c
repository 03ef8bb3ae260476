#include "remote/directory.h"

#include "base/clock.h"
#include "wire/link_endpoint.h"

static const double ASK_SECONDS = 2, EAGER_ASK_SECONDS = 0.2, FIRST_REDIAL_SECONDS = 0.1, LONGEST_REDIAL_SECONDS = 2;
static const double FORGET_SECONDS = 600;
enum { PARCELS_AT_A_TIME = 64 };

bool directory_check_endpoints(const text_list *endpoints, error *err) {
    EACH (endpoint, endpoints)
        if (!link_endpoint_parse(*endpoint, &(link_endpoint){0}, err))
            return false;
    return endpoints->count <= DIRECTORY_MOST_SERVERS ||
           fail(err, ERR_INPUT, "has more than %d endpoints; one that is up is enough", DIRECTORY_MOST_SERVERS);
}

void directory_add(directory *self, const char *endpoint, bool given) {
    const double now = clock_seconds();
    EACH (at, &self->servers) {
        known_server *each = *at;
        if (!text_equal(each->endpoint, endpoint))
            continue;
        if (each->status == SERVER_ABSENT && each->awaited_time == 0) {
            each->awaited_time = each->next_time = now;
            each->has_called = false;
        }
        return;
    }
    if (!endpoint || text_equal(endpoint, self->own_endpoint) ||
        !link_endpoint_parse(endpoint, &(link_endpoint){0}, &(error){0}))
        return;
    if (self->servers.count == DIRECTORY_MOST_SERVERS) {
        if (self->overflow.count < DIRECTORY_MOST_SERVERS)
            PUSH(&self->overflow, text_copy(endpoint));
        return;
    }
    known_server *added = NEW(known_server);
    *added = (known_server){text_copy(endpoint), given, .known_time = now, .awaited_time = now};
    PUSH(&self->servers, added);
}

void directory_add_caller(directory *self, const char *endpoint) {
    directory_add(self, endpoint, false);
    EACH (each, &self->servers)
        (*each)->has_called |= text_equal((*each)->endpoint, endpoint);
}

/* Returns whether the status has changed. */
static bool set_status(directory *self, known_server *server, server_status now, const char *cause) {
    if (server->status == now && (!cause || text_equal(cause, server->cause)))
        return false;
    free(server->cause);
    server->cause = cause ? text_copy(cause) : NULL;
    server->status = now;
    io_thread_wake_main(self->thread);
    return true;
}

static void close_link(directory *self, known_server *server) {
    link_watch_free(server->watch);
    server->watch = NULL;
    link_close(&server->link, 0);
    server->redial_seconds = MIN(MAX(2 * server->redial_seconds, FIRST_REDIAL_SECONDS), LONGEST_REDIAL_SECONDS);
    server->next_time = clock_seconds() + server->redial_seconds;
    server->card_is_pending = false;
    server->awaited_time = 0;
    if (self->on_loss)
        self->on_loss(self->thread->context, server);
}

/* One loss is reported once, whatever the attempts to dial it again run into. */
static void mark_absent(directory *self, known_server *server, const char *cause, bool is_serious) {
    const server_status before = server->status;
    const bool has_changed = set_status(self, server, SERVER_ABSENT, cause);
    if (before == SERVER_PRESENT)
        io_thread_warn(self->thread, "lost the server %s (layers %s): %s", server->endpoint,
                       layers_text(server->card.layers).text, cause);
    else if (before == SERVER_UNKNOWN || (has_changed && is_serious))
        io_thread_warn(self->thread, "cannot reach the server %s: %s", server->endpoint, cause);
    close_link(self, server);
}

void directory_lose(directory *self, known_server *server, const char *cause) {
    mark_absent(self, server, cause, false);
}

static void refuse(directory *self, known_server *server, const char *cause) {
    if (set_status(self, server, SERVER_REFUSED, cause))
        io_thread_warn(self->thread, "refused the server %s, which %s", server->endpoint, cause);
}

void directory_ban(directory *self, known_server *server, const char *cause) {
    server->is_banned = true;
    refuse(self, server, cause);
    close_link(self, server);
}

static bool is_alias(const directory *self, const known_server *server) {
    EACH (each, &self->servers)
        if (*each != server && (*each)->status == SERVER_PRESENT && (*each)->card.id == server->card.id)
            return true;
    return self->own && self->own->id == server->card.id;
}

static bool check_card(const directory *self, const server_card *card, const json_t *message, error *err) {
    return fingerprint_check(self->model, json_object_get(message, "model"), err) &&
           (card->layers.end <= self->layers ||
            fail(err, ERR_INPUT, "claims layers %s of %" PRId64, layers_text(card->layers).text, self->layers)) &&
           (!self->suits || card->state != SERVER_SERVING || self->suits(self->thread->context, card, err));
}

static void note_answer(directory *self, known_server *server, bool is_settled) {
    const double now = clock_seconds(), seconds = now - server->asked_time;
    /* A request may wait behind calls, so the shortest recent round trip is the best estimate. */
    server->round_trip = server->round_trip > 0 ? MIN(seconds, 1.1 * server->round_trip) : seconds;
    is_settled &= !self->own || self->own->state != SERVER_CHOOSING;
    server->next_time = now + (is_settled ? ASK_SECONDS : EAGER_ASK_SECONDS);
    server->card_is_pending = false;
    server->redial_seconds = server->awaited_time = 0;
}

static void store_card(directory *self, known_server *server, const json_t *message) {
    server_card card;
    error err;
    const bool is_readable = card_read(message, &card, &err);
    note_answer(self, server, !is_readable || card.state == SERVER_SERVING);
    if (!is_readable) {
        refuse(self, server, path_format("cannot be understood: %s", err.text).text);
        return;
    }
    const bool is_same = server->card.id == card.id, has_moved_on = !is_same || server->card.state != card.state;
    server->is_banned &= is_same;
    server->card = card;
    if (server->is_banned)
        set_status(self, server, SERVER_REFUSED, server->status == SERVER_REFUSED ? NULL : "failed a call");
    else if (is_alias(self, server))
        set_status(self, server, SERVER_ALIAS, NULL);
    else if (!check_card(self, &card, message, &err))
        refuse(self, server, err.text);
    else if ((set_status(self, server, SERVER_PRESENT, NULL) || has_moved_on) && card.state == SERVER_SERVING)
        io_thread_record(self->thread, "server",
                         json_build("{ss ss sf}", "endpoint", server->endpoint, "layers", layers_text(card.layers).text,
                                    "round_trip_seconds", server->round_trip));
    if (has_moved_on)
        io_thread_wake_main(self->thread);
    size_t index;
    const json_t *endpoint;
    json_array_foreach (json_object_get(message, "servers"), index, endpoint)
        directory_add(self, json_string_value(endpoint), false);
}

void directory_receive(directory *self, known_server *from, parcel *got) {
    from->heard_time = clock_seconds();
    if (!got->message) {
        mark_absent(self, from, "it speaks another version of the protocol", true);
        return;
    }
    if (message_is(got->message, "card")) {
        if (!from->card_is_pending)
            return;
        store_card(self, from, got->message);
    }
    if (self->on_parcel)
        self->on_parcel(self->thread->context, from, got);
}

/* Returns whether it has read them all. */
static bool read_parcels(directory *self, known_server *server) {
    for (int count = 0; count < PARCELS_AT_A_TIME; count++) {
        parcel *got = server->link.socket ? link_receive(&server->link) : NULL;
        if (!got)
            return true;
        directory_receive(self, server, got);
        parcel_free(got);
    }
    return false;
}

static void read_incidents(directory *self, known_server *server) {
    for (link_incident incident; server->watch && link_watch_next(server->watch, &incident);)
        if (incident.kind == LINK_KEY_REFUSED)
            mark_absent(self, server, "the handshake failed, so it has another run.key or is no server", true);
        else if (incident.kind != LINK_CONNECTED)
            directory_lose(self, server,
                           incident.kind == LINK_UNREACHABLE ? "nothing listens there" : "the connection closed");
}

static void ask(directory *self, known_server *server) {
    error err;
    if (!server->link.socket && !link_dial(&server->link, self->hub, self->key, server->endpoint, 0, &err)) {
        directory_lose(self, server, err.text);
        return;
    }
    if (!server->watch)
        server->watch = link_watch_new(self->hub, &server->link);
    link_send(&server->link, NULL, message_new("describe", 0, json_build("{ss*}", "endpoint", self->own_endpoint)),
              NULL, 0);
    server->asked_time = clock_seconds();
    server->card_is_pending = true;
}

static void poll_server(directory *self, known_server *server, poll_list *polled) {
    const bool has_read_all = read_parcels(self, server);
    read_incidents(self, server);
    const double now = clock_seconds();
    if (has_read_all && server->card_is_pending &&
        now - MAX(server->heard_time, server->asked_time) > self->silence_seconds)
        directory_lose(self, server,
                       path_format("it was silent for %s", figure_seconds(self->silence_seconds).text).text);
    if (!server->card_is_pending && now >= server->next_time)
        ask(self, server);
    read_incidents(self, server); /* a new watch wakes its reader only once it has been found empty */
    if (!server->link.socket)
        return;
    PUSH(polled, (zmq_pollitem_t){server->link.socket, .events = ZMQ_POLLIN});
    PUSH(polled, (zmq_pollitem_t){.fd = link_watch_descriptor(server->watch), .events = ZMQ_POLLIN});
}

static bool is_awaited(const known_server *server) {
    return server->awaited_time > 0 && clock_seconds() - server->awaited_time < DIRECTORY_GREETING_SECONDS;
}

static void forget(known_server *server) {
    link_watch_free(server->watch);
    link_close(&server->link, 0);
    free(server->endpoint);
    free(server->cause);
    free(server);
}

void directory_clear(directory *self) {
    EACH (each, &self->servers)
        forget(*each);
    free(self->servers.items);
    memset(&self->servers, 0, sizeof self->servers);
    text_list_free(&self->overflow);
}

/* Forgets the oldest that was not given, has had its chance to answer, and never has. */
static bool make_room(directory *self) {
    EACH (at, &self->servers) {
        if ((*at)->given || (*at)->heard_time > 0 || ((*at)->status == SERVER_UNKNOWN && is_awaited(*at)))
            continue;
        forget(*at);
        self->servers.count--;
        memmove(at, at + 1, (self->servers.count - (size_t)(at - self->servers.items)) * sizeof(known_server *));
        return true;
    }
    return false;
}

/* Not in directory_add, which may run when the link that would close is already in the poll list. */
static void admit_overflow(directory *self) {
    EACH (each, &self->overflow) {
        if (self->servers.count < DIRECTORY_MOST_SERVERS || make_room(self)) {
            directory_add(self, *each, false);
        } else if (!self->warned_of_overflow) {
            io_thread_warn(self->thread, "left out the server %s, since %d are known", *each, DIRECTORY_MOST_SERVERS);
            self->warned_of_overflow = true;
        }
        free(*each);
    }
    self->overflow.count = 0;
}

void directory_poll(directory *self, poll_list *polled) {
    size_t kept = 0;
    EACH (at, &self->servers) {
        known_server *each = *at;
        if (each->given || each->link.socket ||
            clock_seconds() - MAX(each->heard_time, each->known_time) < FORGET_SECONDS) {
            self->servers.items[kept++] = each;
            continue;
        }
        forget(each);
    }
    self->servers.count = kept;
    admit_overflow(self);
    for (size_t i = 0; i < self->servers.count; i++) /* a card may add more */
        poll_server(self, self->servers.items[i], polled);
}

bool directory_is_settled(const directory *self) {
    EACH (each, &self->servers)
        if (is_awaited(*each))
            return false;
    return true;
}

holder_list directory_holders(const directory *self, server_state least) {
    holder_list found = {0};
    if (self->own && self->own->state >= least)
        PUSH(&found, (holder){self->own->layers, .speed = self->own->speed});
    EACH (each, &self->servers)
        if ((*each)->status == SERVER_PRESENT && (*each)->card.state >= least)
            PUSH(&found, (holder){(*each)->card.layers, .speed = (*each)->card.speed});
    return found;
}

json_t *directory_endpoints(const directory *self) {
    json_t *endpoints = json_array();
    EACH (each, &self->servers)
        if ((*each)->status == SERVER_PRESENT || ((*each)->has_called && is_awaited(*each)))
            json_array_append_new(endpoints, json_string((*each)->endpoint));
    return endpoints;
}
