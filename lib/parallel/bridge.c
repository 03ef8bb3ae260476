#include "parallel/bridge.h"

#include <poll.h>

#include "base/clock.h"
#include "parallel/numbered_links.h"

/* A payload is sent without a copy. As in slots.c, every rank has read the payload of four rounds ago. */
enum { OWN_SLOTS = 4 };
/* A rank that waits keeps sending, so that the loss of its last parcel shows as a gap. */
static const double BEAT_SECONDS = 0.5, NAP_SECONDS = 0.1;

typedef struct {
    VECTOR(parcel *) waiting; /* for their rounds: a rank can be three rounds ahead */
    char *slot;
} far_rank;

struct bridge {
    process_group_settings settings;
    numbered_links links;
    far_rank *ranks;
    char *own_slots;
    uint32_t round;
};

bridge *bridge_new(process_group_settings settings) {
    bridge *self = NEW(bridge);
    *self = (bridge){settings, .ranks = NEW_ARRAY(far_rank, settings.size),
                     .own_slots = NEW_ARRAY(char, (int64_t)OWN_SLOTS *SLOT_BYTES)};
    for (int host = 0; host < settings.size; host++)
        self->ranks[host].slot = NEW_ARRAY(char, SLOT_BYTES);
    return self;
}

bool bridge_listen(bridge *self, const link_key *key, const char *session, const char *address, int *port_number,
                   error *err) {
    const numbered_settings settings = {self->settings.rank, self->settings.size, session, key,
                                        .threads = 2}; /* one can encrypt while the other decrypts */
    return numbered_listen(&self->links, settings, address, port_number, err);
}

bool bridge_dial(bridge *self, int host, const char *endpoint, error *err) {
    return numbered_dial(&self->links, host, endpoint, err);
}

void bridge_free(bridge *self) {
    if (!self)
        return;
    for (far_rank *each = self->ranks; each < self->ranks + self->settings.size; each++) {
        EACH (got, &each->waiting)
            parcel_free(*got);
        free(each->waiting.items);
        free(each->slot);
    }
    numbered_close(&self->links);
    free(self->ranks);
    free(self->own_slots);
    free(self);
}

/* A parcel without a payload is a heartbeat. Host h gets `bytes` bytes from offset h x `stride`. */
static void send_to_all(bridge *self, const char *payload, int64_t stride, int64_t bytes) {
    for (int host = 0; host < self->settings.size; host++)
        if (host != self->settings.rank)
            numbered_send(&self->links, host, bytes ? "slot" : "beat", NULL, payload + host * stride, (size_t)bytes);
}

static void take_parcels(bridge *self) {
    parcel *got;
    error err;
    for (int host; numbered_receive(&self->links, &got, &host, &err);) {
        if (!got)
            return;
        if (message_is(got->message, "slot"))
            PUSH(&self->ranks[host].waiting, got);
        else
            parcel_free(got);
    }
    die("%s", err.text);
}

/* Returns the seconds waited. */
static double await(bridge *self, int host) {
    const process_group_settings *settings = &self->settings;
    const double start = clock_seconds();
    double beat_time = start;
    bool attended = false;
    for (take_parcels(self); !self->ranks[host].waiting.count; take_parcels(self)) {
        if (!link_has_news(&self->links.inbox))
            poll(&(struct pollfd){link_descriptor(&self->links.inbox), POLLIN, 0}, 1, (int)(NAP_SECONDS * 1000));
        const double now = clock_seconds();
        if (now > beat_time + BEAT_SECONDS) {
            send_to_all(self, self->own_slots, 0, 0);
            beat_time = now;
        }
        if (settings->attend && now >= start + NAP_SECONDS) {
            settings->attend(settings->context, host);
            attended = true;
        }
    }
    if (attended)
        settings->attend(settings->context, -1);
    return clock_seconds() - start;
}

static char *own_slot(const bridge *self, uint32_t round) {
    return self->own_slots + (size_t)(round % OWN_SLOTS) * SLOT_BYTES;
}

static void write_piece(bridge *self, const slot_exchange *job, bool by_rows, int64_t first, uint32_t round) {
    const int64_t bytes = MIN(job->piece, job->count - first);
    job->write(job->context, first, bytes, own_slot(self, round));
    send_to_all(self, own_slot(self, round), by_rows ? bytes : 0, bytes);
}

/* Puts a rank's next payload where it lay in that rank's slot, which also aligns it. */
static const char *unpack(bridge *self, int host, int64_t offset, int64_t bytes) {
    far_rank *from = &self->ranks[host];
    parcel *got = from->waiting.items[0];
    if (zmq_msg_size(&got->payload) != (size_t)bytes)
        protocol_broken("the shards of host %d are not laid out as those of host %d", host, self->settings.rank);
    memcpy(from->slot + offset, zmq_msg_data(&got->payload), (size_t)bytes);
    parcel_free(got);
    memmove(from->waiting.items, from->waiting.items + 1, --from->waiting.count * sizeof(parcel *));
    return from->slot;
}

double bridge_exchange(bridge *self, const slot_exchange *job, bool by_rows) {
    CHECK(self->links.hub);
    const int own = self->settings.rank;
    const char *slot_of_rank[self->settings.size];
    double waited_seconds = 0;
    if (job->count > 0)
        write_piece(self, job, by_rows, 0, self->round);
    for (int64_t first = 0; first < job->count; first += job->piece, self->round++) {
        const int64_t bytes = MIN(job->piece, job->count - first);
        if (first + bytes < job->count)
            write_piece(self, job, by_rows, first + bytes, self->round + 1);
        for (int host = 0; host < self->settings.size; host++) {
            waited_seconds += host == own ? 0 : await(self, host);
            slot_of_rank[host] =
                host == own ? own_slot(self, self->round) : unpack(self, host, by_rows ? own * bytes : 0, bytes);
        }
        job->read(job->context, first, bytes, slot_of_rank);
    }
    return waited_seconds;
}
