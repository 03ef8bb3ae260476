/* What the user is told of the swarm. */
#include <stdarg.h>

#include "state.h"

figure view_id(int64_t id) {
    figure out;
    snprintf(out.text, sizeof out.text, "%06x", (unsigned)(id >> 8 & 0xffffff));
    return out;
}

peer_name view_name(const peer *it) {
    peer_name out;
    snprintf(out.text, sizeof out.text, "peer %s at %s", view_id(it->id).text, it->address ? it->address : "?");
    return out;
}

void view_record(swarm *self, const char *event, json_t *fields, const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    json_t *record = json_build("{sI}", "step", self->chain.head.step);
    json_object_update_new(record, fields ? fields : json_object());
    json_object_set_new(record, "message", json_text(text));
    self->io.record(self->io.context, event, record);
}

/* Shares are over the last ten rounds or so. */
void view_count_commit(swarm *self, const round_plan *plan) {
    const double kept = 0.9;
    self->recent_targets *= kept;
    EACH (each, &self->peers)
        (*each)->recent_targets *= kept;
    EACH (member, &plan->members) {
        peer *it = member->id == self->settings.id ? NULL : peers_add(self, member->id);
        self->recent_targets += member->id == self->settings.id ? (double)member->targets : 0;
        if (!it)
            continue;
        it->recent_targets += (double)member->targets;
        it->speed = member->speed;
        it->heard_time = it->address ? it->heard_time : self->now;
    }
}

static const char *state_of(const swarm *self, const peer *it) {
    static const char *const phases[] = {"joining", "gathering", "training", "catching up", "downloading", "behind"};
    if (!it || it->linked)
        return phases[it ? it->status.phase : self->own.phase];
    const commit *last = chain_made_by(&self->chain, self->chain.made_by);
    if (!it->address)
        return last && plan_find(&last->plan, it->id) ? "training" : "gone";
    return it->has_left ? "left" : self->now < it->refused_until ? "refused" : it->in_touch ? "joining" : "lost";
}

static json_t *make_row(const swarm *self, const peer *it, double all_targets) {
    const char *address = it ? it->address : self->settings.endpoint;
    const bool has_step = !it || it->status_number;
    return json_build("{ss so sb ss so so so so}", "peer", view_id(it ? it->id : self->settings.id).text, "address",
                      json_text(address), "self", !it, "state", state_of(self, it), "step",
                      has_step ? json_integer(it ? it->status.head.step : self->chain.head.step) : json_null(), "share",
                      json_figure((it ? it->recent_targets : self->recent_targets) / all_targets), "rows_per_second",
                      json_real((double)(it ? it->speed : self->own.speed) / 1000), "last_contact",
                      it ? json_real(self->now - it->heard_time) : json_null());
}

json_t *swarm_table(const swarm *self) {
    double all_targets = self->recent_targets;
    EACH (each, &self->peers)
        all_targets += (*each)->recent_targets;
    json_t *rows = json_build("[o]", make_row(self, NULL, all_targets));
    for (int present = 1; present >= 0; present--)
        EACH (each, &self->peers)
            if ((*each)->linked == present)
                json_array_append_new(rows, make_row(self, *each, all_targets));
    return json_build("{s[{ss} {ss} {ss ss} {ss ss} {ss} {ss ss} {ss}] so}", "columns", "name", "peer", "name", "state",
                      "name", "step", "unit", "count", "name", "share", "unit", "share", "name", "rows_per_second",
                      "name", "last_contact", "unit", "seconds", "name", "address", "rows", rows);
}

static char *describe_current(const swarm *self) {
    const peer *awaited = self->own.leader == self->settings.id && self->own.held ? leading_awaited(self) : NULL;
    const peer *leader = peers_linked(self, self->own.leader);
    if (self->chain.head.step == self->settings.steps)
        return text_copy("waiting for the others to reach the last step");
    if (self->round.plan.id)
        return text_format("averaging with %zu others", self->round.plan.members.count - 1);
    if (leader && leader->status.leader && leader->status.leader != leader->id)
        return text_format("waiting: it has no link with peer %s, which leads", view_id(leader->status.leader).text);
    if (awaited)
        return text_format("waiting for %s", view_name(awaited).text);
    if (peers_count(self) == 1)
        return text_copy("alone");
    return text_format("%s, in touch with %" PRId64, self->own.held ? "waiting for the round" : "gathering rows",
                       peers_count(self) - 1);
}

bool swarm_is_held_up(const swarm *self) {
    const bool waits = self->own.held || self->chain.head.step == self->settings.steps;
    return self->own.phase == PEER_GATHERING ||
           (waits && !self->round.plan.id && self->now > self->share.deadline + heartbeat_seconds(self));
}

char *swarm_doing(const swarm *self) {
    if (self->own.phase == PEER_JOINING) {
        char *trouble = joining_trouble(self), *text = text_format("joining: %s", trouble);
        free(trouble);
        return text;
    }
    if (self->own.phase == PEER_GATHERING)
        return text_format("waiting for peers: %" PRId64 " of averager.min_peers = %" PRId64 " are here",
                           self->own.count, self->settings.min_peers);
    if (self->own.phase == PEER_DOWNLOADING)
        return text_format("downloading the state: %s of %s", figure_bytes(self->behind.have).text,
                           figure_bytes(self->settings.state_bytes).text);
    return self->own.phase == PEER_CURRENT ? describe_current(self)
                                           : text_format("catching up from step %" PRId64, self->chain.head.step);
}
