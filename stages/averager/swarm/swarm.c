#include <math.h>
#include <stdarg.h>

#include "base/random.h"
#include "state.h"
#include "wire/message.h"

swarm *swarm_new(const swarm_settings *settings, swarm_io io, double now) {
    swarm *self = NEW(swarm);
    *self = (swarm){*settings, io, .now = now, .attended_time = now, .accumulator = accumulator_new(settings->ranges)};
    self->scratch = NEW_ARRAY(char, PIECE_BYTES);
    self->packed = NEW_ARRAY(char, PIECE_BYTES);
    self->unheard_time = self->warned_time = now;
    self->cut_off_time = -INFINITY;
    self->behind.from_step = -1;
    self->share.sums = json_object();
    EACH (seed, &settings->seeds) {
        endpoint *added = joining_learn(self, *seed);
        CHECK(added);
        added->is_seed = true;
    }
    EACH (text, &settings->remembered) {
        endpoint *added = joining_learn(self, *text);
        if (added)
            added->is_remembered = true;
    }
    return self;
}

void swarm_leave(swarm *self) {
    EACH (each, &self->peers)
        if ((*each)->in_touch)
            swarm_send(self, *each, "bye", NULL);
}

void swarm_free(swarm *self) {
    round_abandon(self);
    donor_drop_snapshot(self);
    peers_free(self);
    chain_restart(&self->chain, (chain_head){0});
    accumulator_free(&self->accumulator);
    plan_free(&self->behind.coming.plan);
    json_t *held[] = {self->trainer.question, self->trainer.order, self->share.sums, self->behind.about,
                      self->behind.adopted};
    for (size_t i = 0; i < COUNT(held); i++)
        json_decref(held[i]);
    free(self->behind.coming.result);
    free(self->scratch);
    free(self->packed);
    free(self);
}

int64_t swarm_draw_id(swarm *self) {
    return swarm_id(random_bits((uint64_t)self->settings.id, (uint64_t)self->drawn++));
}

json_t *swarm_message(const swarm *self, const char *type, json_t *fields) {
    json_t *message = message_new(type, 0, fields);
    json_object_set_new(message, "id", json_integer(self->settings.id));
    return message;
}

void swarm_send(swarm *self, const peer *to, const char *type, json_t *fields) {
    self->io.send(self->io.context, to->id, swarm_message(self, type, fields), NULL, 0);
}

void swarm_give_up(swarm *self, error_kind kind, const char *key, const char *format, ...) {
    if (self->has_failed)
        return;
    self->has_failed = true;
    self->failure = (error){.kind = kind};
    error_set_key(&self->failure, key);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(self->failure.text, sizeof self->failure.text, format, arguments);
    va_end(arguments);
}

static void receive_bye(swarm *self, peer *from, const peer_message *got) {
    (void)got;
    from->has_left = true;
    peers_lose(self, from, "has left");
}

static void receive_refusal(swarm *self, peer *from, const peer_message *got) {
    const char *cause = json_get_text(got->message, "cause");
    view_record(self, "warning", NULL, "%s has refused this peer: %.200s", view_name(from).text, cause ? cause : "");
    peers_lose(self, from, "has hung up");
}

static const struct {
    const char *type;
    void (*receive)(swarm *, peer *, const peer_message *);
    bool is_free; /* or else it is charged for when it is not useful */
} handlers[] = {{"beacon", statuses_receive, false},
                {"want", transfer_receive_want, true},
                {"piece", transfer_receive_piece, true},
                {"bye", receive_bye, false},
                {"refusal", receive_refusal, false}};

/* Time in which this process did not run says nothing about the others. */
void swarm_set_time(swarm *self, double now) {
    const double lost = now - self->now > 2 * heartbeat_seconds(self) ? now - self->now : 0;
    self->now = now;
    self->attended_time += lost;
    self->unheard_time += lost;
    for (size_t i = 0; lost > 0 && i < self->peers.count; i++) {
        peer *each = self->peers.items[i];
        each->heard_time += each->in_touch ? lost : 0;
        for (int kind = 0; kind < BLOB_KINDS; kind++)
            each->fetches[kind].moved_time += lost;
    }
}

bool swarm_receive(swarm *self, const peer_message *got, double now) {
    swarm_set_time(self, now);
    if (message_is(got->message, "hello") || message_is(got->message, "welcome"))
        return joining_receive(self, got);
    peer *from = peers_find(self, json_get_integer(got->message, "id", 0));
    if (!from || !from->address || from->has_left || now < from->refused_until)
        return false;
    from->heard_time = now;
    from->in_touch = true;
    for (size_t i = 0; i < COUNT(handlers); i++) {
        if (!message_is(got->message, handlers[i].type))
            continue;
        if (handlers[i].is_free || peers_charge(self, from, 1))
            handlers[i].receive(self, from, got);
        return true;
    }
    return peers_charge(self, from, 1); /* of a later release */
}

void swarm_hang_up(swarm *self, int64_t id) {
    peer *it = peers_find(self, id);
    if (it)
        peers_lose(self, it, "is lost: its connection ended");
}

double swarm_tick_seconds(const swarm *self) {
    return fmin(heartbeat_seconds(self) / 4, 0.1);
}

bool swarm_attend(swarm *self, double now, error *err) {
    swarm_set_time(self, now);
    peers_attend(self);
    joining_attend(self);
    for (bool again = true; again; self->attended_time = now) {
        const peer_status before = self->own;
        round_attend(self);
        donor_attend(self);
        catch_up_attend(self);
        leading_elect(self);
        orders_update_status(self);
        leading_call(self);
        orders_update_status(self);
        orders_decide(self);
        orders_update_status(self);
        leading_plan(self);
        again = memcmp(&before, &self->own, sizeof before) != 0;
    }
    statuses_send(self);
    transfer_attend(self);
    if (self->has_failed)
        *err = self->failure;
    return !self->has_failed;
}
