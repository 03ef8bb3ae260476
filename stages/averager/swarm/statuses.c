/* Telling each peer what it needs to know of this one. Progress goes to the leader alone, so a round costs each peer a
 * few messages for every other. */
#include "state.h"

enum { FIELDS = sizeof(peer_status) / sizeof(int64_t), BEATS_A_DIRECTORY = 16 };

/* Seven bits a byte, lowest first; the top bit says that more follow. Returns the size. */
static size_t write_status(const peer_status *it, unsigned char *out) {
    uint64_t fields[FIELDS];
    memcpy(fields, it, sizeof fields);
    size_t size = 0;
    for (size_t i = 0; i < FIELDS; i++) {
        for (; fields[i] > 127; fields[i] >>= 7)
            out[size++] = (unsigned char)(fields[i] | 128);
        out[size++] = (unsigned char)fields[i];
    }
    return size;
}

static bool read_status(const swarm *self, const peer_message *got, peer_status *out) {
    uint64_t fields[FIELDS] = {0};
    const unsigned char *at = (const unsigned char *)got->payload, *end = at + got->bytes;
    for (size_t i = 0; i < FIELDS; i++) {
        for (int shift = 0; shift == 0 || at[-1] > 127; shift += 7) {
            if (at == end || shift > 56)
                return false;
            fields[i] |= (uint64_t)(*at++ & 127) << shift;
        }
        if (fields[i] > (uint64_t)MOST_NUMBER)
            return false;
    }
    memcpy(out, fields, sizeof fields);
    const int64_t counts[] = {out->batch, out->all_batches, out->rows,      out->targets, out->brings,
                              out->speed, out->data_ranks,  out->data_rank, out->grant};
    for (size_t i = 0; i < COUNT(counts); i++)
        if (counts[i] > MOST_ROWS)
            return false;
    return out->phase < PEER_PHASES && out->history_phase < HISTORY_PHASES && out->head.step <= self->settings.steps;
}

static void keep(json_t **held, const json_t *message, const char *name) {
    json_decref(*held);
    *held = json_incref(json_object_get(message, name));
}

void statuses_receive(swarm *self, peer *from, const peer_message *got) {
    peer_status status;
    const int64_t number = json_get_integer(got->message, "number", 0);
    if (!read_status(self, got, &status)) {
        peers_refuse(self, from, "it sent a beacon of the wrong shape");
        return;
    }
    if (number <= from->status_number || !history_admits(self, from, &status))
        return;
    if (!from->linked && !peers_charge(self, from, 200)) /* each coming and going is a record */
        return;
    if (!from->linked)
        peers_link(self, from);
    from->status = status;
    from->status_number = number;
    from->speed = status.speed;
    keep(&from->links, got->message, "links");
    keep(&from->sums, got->message, "sums");
    self->own.data_ranks = MAX(self->own.data_ranks, status.data_ranks);
    if (from->id == self->own.leader && status.grant)
        self->own.data_rank = status.grant;
    const json_t *directory = json_object_get(got->message, "directory");
    for (size_t i = 0; i < MIN(json_array_size(directory), (size_t)MOST_PEERS); i++)
        joining_learn(self, json_string_value(json_array_get(directory, i)));
    if (json_object_get(got->message, "plan"))
        round_begin(self, from, json_object_get(got->message, "plan"));
}

static peer_status status_for(const swarm *self, const peer *to) {
    peer_status sent_status = self->own;
    sent_status.grant = to->grant;
    sent_status.all_batches = sent_status.leader == self->settings.id ? sent_status.all_batches : 0;
    if (to->id == sent_status.leader)
        return sent_status;
    sent_status.weights = sent_status.head.step == self->settings.steps ? sent_status.weights : 0;
    sent_status.attempt = self->round.plan.leader == self->settings.id ? sent_status.attempt : 0;
    sent_status.failed = sent_status.data_rank = sent_status.rows = sent_status.targets = sent_status.held =
        sent_status.fills = sent_status.brings = 0;
    return sent_status;
}

static bool is_news(const swarm *self, const peer_status *now, const peer_status *before) {
    peer_status steady = *now;
    if (!now->held) {
        steady.rows = before->rows;
        steady.targets = before->targets;
    }
    const int64_t grain = self->settings.target_rows / 32 / (int64_t)self->peers.count;
    return memcmp(&steady, before, offsetof(peer_status, brings)) != 0 || now->brings < before->brings ||
           now->brings > before->brings + grain;
}

/* The endpoints of those that it is in touch with, or else the ids of those that it is linked with. */
static json_t *list_linked(const swarm *self, bool endpoints) {
    json_t *list = json_array();
    EACH (each, &self->peers)
        if (endpoints ? (*each)->in_touch && (*each)->listens && !(*each)->is_foreign : (*each)->linked)
            json_array_append_new(list, endpoints ? json_text((*each)->address) : json_integer((*each)->id));
    return list;
}

/* A newcomer dials all peers that listen. A peer that does not listen needs the newcomer's endpoint, to dial that
 * itself. */
static bool needs_directory(const swarm *self, const peer *to) {
    return to->sent_directory < 0 || (!to->listens && to->sent_directory != self->directory);
}

static void tell(swarm *self, peer *to, const peer_status *sent_status, bool is_heartbeat) {
    json_t *fields = json_build("{sI}", "number", ++self->statuses_sent);
    to->beats += is_heartbeat;
    const bool may_lack = to->sent_directory != self->directory || to->beats < 4 || to->beats % BEATS_A_DIRECTORY == 0;
    if (needs_directory(self, to) || (is_heartbeat && may_lack)) {
        json_object_set_new(fields, "directory", list_linked(self, true));
        to->sent_directory = self->directory;
    }
    if (sent_status->held && !sent_status->attempt)
        json_object_update_new(
            fields, json_build("{so so}", "links", list_linked(self, false), "sums", json_deep_copy(self->share.sums)));
    const round_plan *plan = &self->round.plan;
    if (plan->leader == self->settings.id && plan_find(plan, to->id) && to->status.attempt != plan->id &&
        is_at_head(self, &to->status))
        json_object_set(fields, "plan", plan->written);
    to->sent_status = *sent_status;
    to->sent_time = self->now;
    unsigned char bytes[10 * FIELDS];
    self->io.send(self->io.context, to->id, swarm_message(self, "beacon", fields), bytes,
                  write_status(sent_status, bytes));
}

void statuses_send(swarm *self) {
    EACH (each, &self->peers) {
        const peer_status sent_status = status_for(self, *each);
        const bool is_due = self->now >= (*each)->sent_time + heartbeat_seconds(self);
        if ((*each)->in_touch &&
            (is_due || needs_directory(self, *each) || is_news(self, &sent_status, &(*each)->sent_status)))
            tell(self, *each, &sent_status, is_due);
    }
}
