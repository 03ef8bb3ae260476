/* Telling each peer what it needs to know of this one. Progress goes to the leader alone, so a round costs each peer a
 * few messages for every other. */
#include "state.h"

enum { FIELDS = sizeof(beacon) / sizeof(int64_t), BEATS_A_DIRECTORY = 16 };

/* Seven bits a byte, lowest first; the top bit says that more follow. Returns the size. */
static size_t write_beacon(const beacon *it, unsigned char *out) {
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

static bool read_beacon(const swarm *self, const letter *got, beacon *out) {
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
    const int64_t counts[] = {out->batch, out->all_batches, out->rows, out->targets, out->brings,
                              out->speed, out->seats,       out->seat, out->grant};
    for (size_t i = 0; i < COUNT(counts); i++)
        if (counts[i] > MOST_ROWS)
            return false;
    return out->phase < PEER_PHASES && out->history_phase < HISTORY_PHASES && out->head.step <= self->settings.steps;
}

static void keep(json_t **held, const json_t *message, const char *name) {
    json_decref(*held);
    *held = json_incref(json_object_get(message, name));
}

void beacons_hear(swarm *self, peer *from, const letter *got) {
    beacon said;
    const int64_t number = json_get_integer(got->message, "number", 0);
    if (!read_beacon(self, got, &said)) {
        members_refuse(self, from, "it sent a beacon of the wrong shape");
        return;
    }
    if (number <= from->said_number || !history_admits(self, from, &said))
        return;
    if (!from->linked && !members_charge(self, from, 200)) /* each coming and going is a record */
        return;
    if (!from->linked)
        members_link(self, from);
    from->said = said;
    from->said_number = number;
    from->speed = said.speed;
    keep(&from->links, got->message, "links");
    keep(&from->sums, got->message, "sums");
    self->own.seats = MAX(self->own.seats, said.seats);
    if (from->id == self->own.leader && said.grant)
        self->own.seat = said.grant;
    const json_t *directory = json_object_get(got->message, "directory");
    for (size_t i = 0; i < MIN(json_array_size(directory), (size_t)MOST_PEERS); i++)
        joining_learn(self, json_string_value(json_array_get(directory, i)));
    if (json_object_get(got->message, "plan"))
        round_begin(self, from, json_object_get(got->message, "plan"));
}

static beacon beacon_for(const swarm *self, const peer *to) {
    beacon told = self->own;
    told.grant = to->grant;
    told.all_batches = told.leader == self->settings.id ? told.all_batches : 0;
    if (to->id == told.leader)
        return told;
    told.weights = told.head.step == self->settings.steps ? told.weights : 0;
    told.attempt = self->round.plan.leader == self->settings.id ? told.attempt : 0;
    told.failed = told.seat = told.rows = told.targets = told.held = told.fills = told.brings = 0;
    return told;
}

static bool is_news(const swarm *self, const beacon *now, const beacon *before) {
    beacon steady = *now;
    if (!now->held) {
        steady.rows = before->rows;
        steady.targets = before->targets;
    }
    const int64_t grain = self->settings.target_rows / 32 / (int64_t)self->peers.count;
    return memcmp(&steady, before, offsetof(beacon, brings)) != 0 || now->brings < before->brings ||
           now->brings > before->brings + grain;
}

/* The endpoints of those that it is in touch with, or else the ids of those that it is linked with. */
static json_t *list_linked(const swarm *self, bool endpoints) {
    json_t *list = json_array();
    EACH (each, &self->peers)
        if (endpoints ? (*each)->in_touch && (*each)->listens && !(*each)->is_stranger : (*each)->linked)
            json_array_append_new(list, endpoints ? json_text((*each)->address) : json_integer((*each)->id));
    return list;
}

/* A newcomer calls all that listen. The others have to call it. */
static bool needs_directory(const swarm *self, const peer *to) {
    return to->told_directory < 0 || (!to->listens && to->told_directory != self->directory);
}

static void tell(swarm *self, peer *to, const beacon *told, bool is_heartbeat) {
    json_t *fields = json_build("{sI}", "number", ++self->beacons);
    to->beats += is_heartbeat;
    const bool may_lack = to->told_directory != self->directory || to->beats < 4 || to->beats % BEATS_A_DIRECTORY == 0;
    if (needs_directory(self, to) || (is_heartbeat && may_lack)) {
        json_object_set_new(fields, "directory", list_linked(self, true));
        to->told_directory = self->directory;
    }
    if (told->held && !told->attempt)
        json_object_update_new(
            fields, json_build("{so so}", "links", list_linked(self, false), "sums", json_deep_copy(self->share.sums)));
    const round_plan *plan = &self->round.plan;
    if (plan->leader == self->settings.id && plan_find(plan, to->id) && to->said.attempt != plan->id &&
        is_at_head(self, &to->said))
        json_object_set(fields, "plan", plan->written);
    to->told = *told;
    to->told_time = self->now;
    unsigned char bytes[10 * FIELDS];
    self->io.send(self->io.context, to->id, swarm_message(self, "beacon", fields), bytes, write_beacon(told, bytes));
}

void beacons_send(swarm *self) {
    EACH (each, &self->peers) {
        const beacon told = beacon_for(self, *each);
        const bool is_due = self->now >= (*each)->told_time + heartbeat_seconds(self);
        if ((*each)->in_touch && (is_due || needs_directory(self, *each) || is_news(self, &told, &(*each)->told)))
            tell(self, *each, &told, is_due);
    }
}
