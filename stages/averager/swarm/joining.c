/* Finding the others. A peer greets every endpoint that it knows of and is not in touch with, for as long as it runs;
 * so one reachable side is enough, and a partition heals by itself. */
#include <math.h>

#include "state.h"
#include "wire/link_endpoint.h"
#include "wire/message.h"

enum { MOST_ENDPOINTS = MOST_PEERS + 32, SWARM_VERSION = 2 };

static endpoint *find_endpoint(const swarm *self, const char *text) {
    EACH (each, &self->endpoints)
        if (text_equal(each->text, text))
            return each;
    return NULL;
}

static bool is_in_touch(const swarm *self, const endpoint *it) {
    const peer *there = peers_find(self, it->peer);
    return it->is_own || (there && there->in_touch);
}

/* Makes room by forgetting the endpoint that has been silent for longest. */
static bool has_room(swarm *self) {
    endpoint *silent = NULL;
    if (self->endpoints.count < MOST_ENDPOINTS)
        return true;
    EACH (each, &self->endpoints)
        if (!each->is_seed && !is_in_touch(self, each) && (!silent || each->heard_time < silent->heard_time))
            silent = each;
    if (silent) {
        self->io.greet(self->io.context, silent->text, NULL, true);
        free(silent->text);
        *silent = self->endpoints.items[--self->endpoints.count];
    }
    return silent;
}

endpoint *joining_learn(swarm *self, const char *text) {
    endpoint *known = find_endpoint(self, text);
    link_endpoint parts;
    if (known || !text || !link_endpoint_parse(text, &parts, &(error){0}) || text_equal(parts.host, ANY_ADDRESS) ||
        !has_room(self))
        return known;
    PUSH(&self->endpoints, (endpoint){text_copy(text), .is_own = text_equal(text, self->settings.endpoint),
                                      .greeted_time = -INFINITY, .opened_time = -INFINITY, .heard_time = self->now});
    return &self->endpoints.items[self->endpoints.count - 1];
}

static json_t *introduction(const swarm *self, const char *type) {
    return swarm_message(self, type,
                         json_build("{si ss* sO}", "swarm", SWARM_VERSION, "endpoint", self->settings.endpoint, "terms",
                                    self->settings.terms));
}

/* Describes the first term in which the two peers differ; NULL if there is none. */
static char *compare_terms(const swarm *self, const json_t *message) {
    if (json_get_integer(message, "swarm", 0) != SWARM_VERSION)
        return text_copy("it speaks another version of the swarm's protocol");
    const char *name;
    json_t *own;
    json_object_foreach (self->settings.terms, name, own) {
        const char *theirs = json_get_text(json_object_get(message, "terms"), name);
        if (!text_equal(theirs, json_string_value(own)))
            return text_format("%s differs: it is %.100s there, and %s here", name, theirs ? theirs : "missing",
                               json_string_value(own));
    }
    return NULL;
}

static bool is_sought(const swarm *self, const endpoint *it) {
    return !self->joined && peers_count(self) == 1 &&
           (it->is_seed || (it->is_remembered && !self->settings.was_member));
}

const endpoint *joining_sought_at(const swarm *self, const peer *it) {
    EACH (each, &self->endpoints)
        if (each->peer == it->id && is_sought(self, each))
            return each;
    return NULL;
}

static bool accepts_terms(swarm *self, const peer_message *got, const endpoint *dialled) {
    char *difference = compare_terms(self, got->message);
    if (difference && dialled && is_sought(self, dialled))
        swarm_give_up(self, ERR_INPUT, "", "cannot join the swarm at %s: %s", dialled->text, difference);
    else if (difference)
        view_record(self, "warning", NULL, "refused a peer at %s: %s", dialled ? dialled->text : got->address,
                    difference);
    free(difference);
    return !difference;
}

static void take_address(swarm *self, peer *it, const peer_message *got) {
    link_endpoint parts;
    const char *announced = json_get_text(got->message, "endpoint");
    it->listens = announced && link_endpoint_parse(announced, &parts, &(error){0});
    free(it->address);
    if (it->listens && text_equal(parts.host, ANY_ADDRESS))
        it->address = text_format("tcp://%s:%d", got->address, parts.port);
    else
        it->address = text_copy(it->listens ? announced : got->address);
    const char *texts[] = {it->listens ? it->address : NULL, got->dialled};
    for (size_t i = 0; i < COUNT(texts); i++) {
        endpoint *place = joining_learn(self, texts[i]);
        if (place) {
            place->peer = it->id;
            place->outcome = CALL_UNANSWERED;
        }
    }
}

bool joining_receive(swarm *self, const peer_message *got) {
    const int64_t id = json_get_integer(got->message, "id", 0);
    const peer *known = peers_find(self, id);
    endpoint *dialled = find_endpoint(self, got->dialled);
    if (!is_swarm_id(id) || (known && (known->has_left || self->now < known->refused_until)))
        return false;
    if (message_is(got->message, "hello"))
        self->io.send(self->io.context, id, introduction(self, "welcome"), NULL, 0);
    if (id == self->settings.id && dialled)
        dialled->is_own = true;
    if (id == self->settings.id || !accepts_terms(self, got, dialled))
        return false;
    peer *it = peers_add(self, id);
    if (!it) {
        view_record(self, "warning", NULL, "refused a peer at %s: a swarm has at most %d", got->address, MOST_PEERS);
        return false;
    }
    it->has_called |= !got->dialled;
    it->in_touch = true;
    it->heard_time = self->now;
    it->sent_time = -INFINITY;
    it->sent_directory = -1;
    take_address(self, it, got);
    return peers_charge(self, it, 1);
}

void swarm_call_ended(swarm *self, const char *text, call_outcome outcome, double now) {
    endpoint *it = find_endpoint(self, text);
    if (it && it->outcome != outcome) {
        it->outcome = outcome;
        it->outcome_time = now;
    }
}

bool joining_may_found(const swarm *self) {
    bool is_listed = false, may_answer = false;
    EACH (each, &self->endpoints) {
        if (each->is_seed && each->outcome == CALL_KEY_REFUSED)
            return false;
        is_listed |= each->is_own && each->is_seed;
        may_answer |= !each->is_own && each->outcome != CALL_UNREACHABLE;
    }
    return (!self->settings.seeds.count || is_listed || self->settings.was_member) &&
           (!may_answer || self->now > self->unheard_time + self->settings.timeout);
}

char *joining_trouble(const swarm *self) {
    static const char *const outcomes[] = {"does not answer", "cannot be reached",
                                           "hangs up in the handshake, so it has another run.key or is no peer"};
    buffer text = {0};
    EACH (each, &self->endpoints)
        if (!each->is_own && text.count < 600)
            buffer_print(&text, "%s%s %s", text.count ? "; " : "", each->text,
                         peers_find(self, each->peer) ? "has stopped answering" : outcomes[each->outcome]);
    return text.items ? text.items : text_copy("it knows of no other peer");
}

static void watch_joining(swarm *self) {
    const double timeout = self->settings.timeout;
    if (peers_count(self) > 1)
        self->unheard_time = self->warned_time = self->now;
    if (self->joined || peers_count(self) > 1)
        return;
    bool is_refused = false;
    EACH (each, &self->endpoints) /* a member that is just ending hangs up too, but only once */
        is_refused |=
            each->is_seed && each->outcome == CALL_KEY_REFUSED && self->now > each->outcome_time + fmin(timeout / 4, 3);
    char *trouble = joining_trouble(self);
    if (is_refused)
        swarm_give_up(self, ERR_INPUT, "run.key", "cannot join the swarm: %s", trouble);
    if (self->now > self->unheard_time + self->settings.join_timeout && !joining_may_found(self))
        swarm_give_up(
            self, ERR_SYSTEM, "",
            "could not join the swarm in %s (averager.join_timeout): %s; to go on without it, set `averager.peers=`",
            figure_seconds(self->settings.join_timeout).text, trouble);
    if (self->now > self->warned_time + fmin(timeout / 2, 5)) {
        view_record(self, "warning", NULL, "this peer has not joined the swarm yet: %s", trouble);
        self->warned_time = self->now + 6 * timeout;
    }
    free(trouble);
}

/* After a network outage, TCP's backoff can keep a connection silent for as long again, so a silent one is replaced. */
void joining_attend(swarm *self) {
    EACH (each, &self->endpoints) {
        if (is_in_touch(self, each))
            each->heard_time = self->now;
        if (is_in_touch(self, each) || self->now < each->greeted_time + fmin(heartbeat_seconds(self), 1))
            continue;
        const bool afresh = self->now > each->opened_time + self->settings.timeout;
        each->opened_time = afresh ? self->now : each->opened_time;
        each->greeted_time = self->now;
        self->io.greet(self->io.context, each->text, introduction(self, "hello"), afresh);
    }
    watch_joining(self);
}

json_t *swarm_endpoints(const swarm *self) {
    json_t *texts = self->joined ? json_array() : NULL;
    EACH (each, &self->endpoints) {
        const peer *there = peers_find(self, each->peer);
        if (texts && each->peer && !each->is_own && !(there && there->is_foreign))
            json_array_append_new(texts, json_string(each->text));
    }
    return texts;
}
