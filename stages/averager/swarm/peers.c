/* The peers that this one knows, and how it loses or refuses them. */
#include <math.h>
#include <stdarg.h>

#include "state.h"

/* Each commit gives every peer more: see round_commit. */
static const double MOST_CREDIT = 5000, CREDIT_A_SECOND = 500;

peer *peers_find(const swarm *self, int64_t id) {
    EACH (each, &self->peers)
        if ((*each)->id == id)
            return *each;
    return NULL;
}

peer *peers_linked(const swarm *self, int64_t id) {
    peer *found = peers_find(self, id);
    return found && found->linked ? found : NULL;
}

int64_t peers_count(const swarm *self) {
    int64_t count = 1;
    EACH (each, &self->peers)
        count += (*each)->linked;
    return count;
}

static void forget(swarm *self, peer **at) {
    json_decref((*at)->links);
    json_decref((*at)->sums);
    free((*at)->address);
    free(*at);
    self->peers.count--;
    memmove(at, at + 1, (size_t)(self->peers.items + self->peers.count - at) * sizeof(peer *));
}

static peer **longest_silent(const swarm *self) {
    peer **found = NULL;
    EACH (each, &self->peers)
        if (!(*each)->in_touch && (!found || (*each)->heard_time < (*found)->heard_time))
            found = each;
    return found;
}

peer *peers_add(swarm *self, int64_t id) {
    peer *added = peers_find(self, id);
    if (added)
        return added;
    if (self->peers.count + 1 == MOST_PEERS) {
        peer **silent = longest_silent(self);
        if (!silent)
            return NULL;
        forget(self, silent);
    }
    added = NEW(peer);
    *added = (peer){id,
                    .heard_time = self->now,
                    .sent_time = -INFINITY,
                    .refused_until = -INFINITY,
                    .window = FIRST_WINDOW_BYTES,
                    .credit = MOST_CREDIT,
                    .credit_time = self->now};
    PUSH(&self->peers, added);
    return added;
}

static void record_change(swarm *self, const peer *it, const char *change, const char *how) {
    const int64_t count = peers_count(self);
    json_t *fields = json_build("{ss so ss sI}", "peer", view_id(it->id).text, "address", json_text(it->address),
                                "change", change, "peers", count);
    if (count > 1)
        view_record(self, "peer", fields, "%s %s; in touch with %" PRId64 " now", view_name(it).text, how, count - 1);
    else
        view_record(self, "peer", fields, "%s %s; this peer is alone now", view_name(it).text, how);
}

void peers_link(swarm *self, peer *it) {
    it->linked = self->has_met = true;
    self->is_cut_off = false;
    self->own.reachable |= it->has_called; /* no sooner, or it might lead a round that leaves its caller out */
    it->waited_seconds = 0;
    self->directory += it->listens;
    record_change(self, it, "joined", it->status_number ? "is back" : "is here");
}

void peers_lose(swarm *self, peer *it, const char *how) {
    const bool was_linked = it->linked;
    if (plan_find(&self->round.plan, it->id))
        round_lose(self, it);
    it->linked = it->in_touch = false;
    it->sent_time = -INFINITY;
    it->sent_directory = -1;
    memset(it->fetches, 0, sizeof it->fetches);
    memset(it->offers, 0, sizeof it->offers);
    if (!was_linked)
        return;
    self->is_cut_off = peers_count(self) == 1 && !it->has_left && !self->trainer.end_time;
    if (peers_count(self) == 1 && !it->has_left)
        self->cut_off_time = self->now;
    record_change(self, it, it->has_left ? "left" : "lost", how);
}

void peers_refuse(swarm *self, peer *it, const char *format, ...) {
    char cause[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    const double seconds = 2 * patience_seconds(self);
    view_record(self, "warning", NULL, "refused %s for %s: %s", view_name(it).text, figure_seconds(seconds).text,
                cause);
    swarm_send(self, it, "refusal", json_build("{so}", "cause", json_text(cause)));
    it->refused_until = self->now + seconds;
    peers_lose(self, it, "is shut out");
}

bool peers_charge(swarm *self, peer *it, double cost) {
    it->credit = fmin(MOST_CREDIT, it->credit + CREDIT_A_SECOND * (self->now - it->credit_time)) - cost;
    it->credit_time = self->now;
    if (it->credit < 0)
        peers_refuse(self, it, "it floods this peer with messages");
    return it->credit >= 0;
}

void peers_attend(swarm *self) {
    const double timeout = self->settings.timeout;
    for (size_t i = self->peers.count; i-- > 0;) {
        peer *each = self->peers.items[i];
        const double silence = self->now - each->heard_time;
        if (each->in_touch && silence > timeout) {
            char *how = text_format("is lost: nothing came from it for %s", figure_seconds(timeout).text);
            peers_lose(self, each, how);
            free(how);
        }
        if (silence > 30 * timeout)
            forget(self, &self->peers.items[i]);
    }
}

void peers_free(swarm *self) {
    while (self->peers.count)
        forget(self, &self->peers.items[self->peers.count - 1]);
    EACH (each, &self->endpoints)
        free(each->text);
    free(self->peers.items);
    free(self->endpoints.items);
}
