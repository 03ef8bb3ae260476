#include "local_peer.h"

#include <sys/random.h>
#include <unistd.h>

#include "base/clock.h"
#include "formats/run/run_folder.h"
#include "network.h"
#include "wire/events.h"

enum { MOST_WARNINGS_A_MINUTE = 30, QUIET_SHOWINGS = 3 };

static const double SHOW_SECONDS = 0.5;

struct swarm_peer {
    stage *stage;
    const averager_settings *settings;
    port *trainers;
    network *network;
    swarm *swarm; /* NULL until the first question */
    int64_t flat_bytes, state_bytes;
    bool is_asked;
    bool may_end; /* the trainers may have sent the run's last record, so the log alone gets more */
    int64_t reported_bytes;
    json_t *warned, *remembered;
    double warned_time, shown_time;
    char *doing;
    int showings; /* of `doing` */
};

/* Each warning is recorded at most once a minute, so that no peer can fill the disk with them. */
static bool is_fresh(swarm_peer *self, const char *warning) {
    if (clock_seconds() > self->warned_time + 60) {
        json_object_clear(self->warned);
        self->warned_time = clock_seconds();
    }
    return !json_object_get(self->warned, warning) && json_object_size(self->warned) < MOST_WARNINGS_A_MINUTE &&
           json_object_set_new(self->warned, warning, json_true()) == 0;
}

static void record(void *context, const char *event, json_t *fields) {
    swarm_peer *self = context;
    if (text_equal(event, "warning") && !is_fresh(self, json_get_text(fields, "message"))) {
        json_decref(fields);
        return;
    }
    if (text_equal(event, "peer") || text_equal(event, "resync"))
        self->shown_time = 0;
    text_print_line(stderr, "%s", json_get_text(fields, "message"));
    json_object_set_new(fields, "stage", json_string(self->stage->name));
    if (self->may_end)
        json_decref(fields);
    else
        event_send(self->stage, event, fields);
}

static void warn(void *context, const char *text) {
    record(context, "warning", json_build("{so}", "message", json_text(text)));
}

static void greet(void *context, const char *endpoint, json_t *message, bool afresh) {
    network_greet(((swarm_peer *)context)->network, endpoint, message, afresh);
}

static void send_to(void *context, int64_t to, json_t *message, const void *payload, size_t bytes) {
    network_send(((swarm_peer *)context)->network, to, message, payload, bytes);
}

static char *make_room(void *context, bool wanted) {
    swarm_peer *self = context;
    segment *own = &self->trainers->memory;
    error err;
    if (!wanted) {
        segment_discard(own, self->flat_bytes, self->state_bytes);
    } else if (!segment_reserve(own, self->flat_bytes, self->state_bytes, &err)) {
        error_prefix(&err, "downloading the swarm's state");
        stage_fail(self->stage, &err);
    }
    return own->base + self->flat_bytes;
}

bool peer_new(stage *owner, const averager_settings *settings, swarm_peer **out, error *err) {
    link_key key = {0};
    if (owner->hosts > 1)
        return fail_key(err, "mode",
                        "a swarm's peer is one host, so it does not go with run.hosts or several srun tasks");
    if (settings->key && !link_key_read(path_expand(settings->key).text, &key, err))
        return blame(err, "run.key");
    swarm_peer *self = *out = NEW(swarm_peer);
    *self = (swarm_peer){owner, settings, stage_port(owner, "gradients"), network_new(&key, warn, self),
                         .warned = json_object()};
    return self->trainers->peer_count > 0 || fail_key(err, "mode", "needs `trainer <-> averager` in the wiring");
}

void peer_leave(swarm_peer *self) {
    if (self->swarm)
        swarm_leave(self->swarm);
    network_free(self->network);
}

static file_path memory_path(const swarm_peer *self) {
    return path_join(self->stage->folder, RUN_PEERS);
}

static void recall_peers(swarm_peer *self, swarm_settings *into) {
    if (!self->settings->key || !json_read_file(memory_path(self).text, &self->remembered, &(error){0}))
        return;
    const json_t *endpoints = json_object_get(self->remembered, "endpoints");
    for (size_t i = 0; i < json_array_size(endpoints); i++)
        if (json_is_string(json_array_get(endpoints, i)))
            PUSH(&into->remembered, text_copy(json_string_value(json_array_get(endpoints, i))));
    into->remembered_history = json_get_integer(self->remembered, "history", 0);
    into->was_member = self->stage->restarted || self->stage->generation > 0;
}

static void remember_peers(swarm_peer *self) {
    json_t *known =
        json_build("{so* sI}", "endpoints", swarm_endpoints(self->swarm), "history", swarm_history(self->swarm));
    if (json_object_get(known, "endpoints") && !json_equal(known, self->remembered)) {
        json_decref(self->remembered);
        self->remembered = json_incref(known);
        json_write_file(memory_path(self).text, known, false, &(error){0}); /* a checkpoint has what matters more */
    }
    json_decref(known);
}

static void read_ranges(const json_t *question, const json_t *ranges, int64_t floats, range_list *out) {
    for (size_t i = 0; i < json_array_size(ranges); i++) {
        int64_t first, count;
        if (json_unpack(json_array_get(ranges, i), "[II]", &first, &count) != 0 || first < 0 || count < 1 ||
            count > floats - first || first % BLOCK_FLOATS || count % BLOCK_FLOATS)
            message_reject(question, "each range must be whole blocks of %d floats", BLOCK_FLOATS);
        PUSH(out, (block_range){first / BLOCK_FLOATS, count / BLOCK_FLOATS});
    }
}

static swarm_settings settle(swarm_peer *self, const json_t *question, const json_t *layout) {
    const averager_settings *keys = self->settings;
    uint64_t bits;
    CHECK(getrandom(&bits, sizeof bits, 0) == sizeof bits);
    swarm_settings out = {swarm_id(bits),
                          keys->announce ? keys->announce : keys->listen,
                          keys->peers,
                          .steps = keys->steps,
                          .min_peers = keys->min_peers,
                          .target_rows = keys->mode == MODE_SWARM ? keys->target_batch : MOST_ROWS,
                          .local_steps = keys->mode == MODE_DILOCO ? keys->local_steps : 0,
                          .format = (codec)keys->compress,
                          .timeout = keys->peer_timeout.length,
                          .join_timeout = keys->join_timeout.length};
    int64_t floats;
    json_t *ranges;
    if (json_unpack((json_t *)layout, "{sI so sI sI so}", "floats", &floats, "ranges", &ranges, "state_bytes",
                    &out.state_bytes, "batch", &out.batch, "terms", &out.terms) != 0 ||
        floats < 1 || floats > MOST_ROWS || out.state_bytes < 1 || out.state_bytes > MOST_ROWS || out.batch < 1)
        message_reject(question, "the first must have a whole `layout`");
    read_ranges(question, ranges, floats, &out.ranges);
    out.terms = json_copy(out.terms);
    settings_add_terms(keys, out.terms);
    self->flat_bytes = floats * (int64_t)sizeof(float);
    self->state_bytes = out.state_bytes;
    recall_peers(self, &out);
    return out;
}

/* A predecessor's sockets may take a moment to go. */
static bool start_listening(swarm_peer *self, error *err) {
    for (int tries = self->stage->restarted ? 20 : 1; !network_listen(self->network, self->settings->listen, err);) {
        if (--tries == 0)
            return blame(err, "listen");
        usleep(100000);
    }
    return true;
}

static bool join(swarm_peer *self, const json_t *question, error *err) {
    json_t *layout = json_object_get(question, "layout");
    if (layout)
        stage_keep(self->stage, "layout", json_incref(layout));
    swarm_settings settings = settle(self, question, layout ? layout : json_object_get(self->stage->kept, "layout"));
    segment *own = &self->trainers->memory;
    if (!segment_size(own, self->flat_bytes + self->state_bytes, err) ||
        !segment_reserve(own, 0, self->flat_bytes, err) || (self->settings->listen && !start_listening(self, err)))
        return false;
    settings.flat = (float *)own->base;
    self->swarm = swarm_new(&settings, (swarm_io){self, greet, send_to, record, make_room}, clock_seconds());
    return true;
}

static void show(swarm_peer *self) {
    self->shown_time = clock_seconds();
    stage_show_table(self->stage, swarm_table(self->swarm));
    remember_peers(self);
    char *doing = swarm_doing(self->swarm);
    self->showings = text_equal(doing, self->doing) ? self->showings + 1 : 0;
    if (self->showings == 0)
        stage_tell(self->stage, message_new("progress", 0, json_build("{so}", "doing", json_text(doing))));
    if (self->showings == QUIET_SHOWINGS && swarm_is_held_up(self->swarm))
        record(self, "waiting", json_build("{so}", "message", json_text(doing)));
    free(self->doing);
    self->doing = doing;
}

bool peer_attend(swarm_peer *self, error *err) {
    if (!self->swarm)
        return true;
    network_deliver(self->network, self->swarm);
    if (!swarm_attend(self->swarm, clock_seconds(), err))
        return false;
    if (clock_seconds() > self->shown_time + SHOW_SECONDS)
        show(self);
    return true;
}

static const void *view_at(swarm_peer *self, const json_t *question, const char *field, int64_t bytes) {
    const json_t *offset = json_object_get(question, field);
    const void *view =
        offset ? segment_view(&self->trainers->peers[0].memory, json_integer_value(offset), bytes) : NULL;
    if (offset && (!view || json_integer_value(offset) % 4))
        message_reject(question, "its `%s` lies outside its segment", field);
    return view;
}

static bool votes_to_rest(const json_t *sums) {
    return json_get_figure(sums, "stop") > 0 || json_get_figure(sums, "pause") > 0;
}

static void ask(swarm_peer *self, const json_t *question, const json_t *sums) {
    const bool rests = votes_to_rest(sums);
    self->may_end = false;
    const bool votes = rests || json_get_figure(sums, "save") > 0 || json_get_figure(sums, "evaluate") > 0;
    json_t *asked = json_copy((json_t *)question);
    json_object_update_new(asked, json_build("{sb sb}", "votes", votes, "rests", rests));
    swarm_ask(self->swarm, asked, view_at(self, question, "lent_at", self->state_bytes),
              view_at(self, question, "change_at", self->flat_bytes), clock_seconds());
    json_decref(asked);
}

static void end_records(swarm_peer *self) {
    self->may_end = true;
    events_flush(self->stage, 5);
}

void peer_hear_votes(swarm_peer *self, const json_t *total) {
    if (json_get_figure(json_object_get(total, "sums"), "stop") > 0)
        end_records(self);
}

bool peer_answer(swarm_peer *self, const json_t *question, const json_t *total, json_t **order, error *err) {
    if (!self->swarm && !join(self, question, err))
        return false;
    if (!self->is_asked) {
        ask(self, question, json_object_get(total, "sums"));
        if (!peer_attend(self, err))
            return false;
    }
    *order = swarm_take_order(self->swarm);
    self->is_asked = !*order;
    if (!*order)
        return true;
    json_object_update(*order, (json_t *)total);
    peer_hear_votes(self, total);
    if (text_equal(json_get_text(*order, "order"), "end"))
        end_records(self);
    if (text_equal(json_get_text(*order, "order"), "adopt"))
        json_object_set_new(*order, "state_at", json_integer(self->flat_bytes));
    if (text_equal(json_get_text(*order, "order"), "apply")) {
        json_object_set_new(*order, "sent_bytes",
                            json_integer(network_sent_bytes(self->network) - self->reported_bytes));
        self->reported_bytes = network_sent_bytes(self->network);
    }
    return true;
}

void peer_wait(swarm_peer *self) {
    const double seconds = !self->swarm ? -1 : network_has_news(self->network) ? 0 : swarm_tick_seconds(self->swarm);
    stage_wait(self->stage, self->trainers, self->swarm ? network_descriptor(self->network) : -1, seconds);
}
