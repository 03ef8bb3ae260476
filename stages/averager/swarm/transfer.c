/* Moving a blob from its holder to a receiver. A `want` allows the holder to send up to some offset, at once or when it
 * has the bytes; each `piece` carries the next ones. The receiver asks anew from where it is if one is missed.
 *
 * Silence may only mean a slow link, on which sending again would do harm. So to a want that is `overdue` the holder
 * answers with an empty piece, behind the others: by the time that comes, any that has not come is lost. */
#include <lz4.h>
#include <math.h>

#include "state.h"

enum { MOST_WINDOW_BYTES = 4 << 20, ALL_WINDOWS_BYTES = 32 << 20 };

void transfer_begin(const swarm *self, fetch *it, int64_t key, int64_t first, int64_t end) {
    *it = (fetch){key, first, first, end, .is_new = true, .moved_time = self->now};
    it->retry_seconds = 2 * heartbeat_seconds(self);
}

static bool read_kind(const json_t *message, blob_kind *kind) {
    const int64_t read = json_get_integer(message, "kind", -1);
    *kind = read >= 0 && read < BLOB_KINDS ? (blob_kind)read : BLOB_KINDS;
    return *kind < BLOB_KINDS && json_get_integer(message, "key", 0) > 0;
}

static void send_piece(swarm *self, const peer *to, blob_kind kind, int64_t key, int64_t offset, blob_piece next) {
    json_t *fields = json_build("{si sI sI sO* so*}", "kind", (int)kind, "key", key, "offset", offset, "about",
                                next.about, "gone", next.is_gone ? json_true() : NULL);
    const int packed = kind == BLOB_STATE && next.size
                           ? LZ4_compress_default(next.bytes, self->packed, (int)next.size, (int)(next.size / 16 * 15))
                           : 0;
    if (packed)
        json_object_set_new(fields, "lz4", json_integer(next.size));
    self->io.send(self->io.context, to->id, swarm_message(self, "piece", fields), packed ? self->packed : next.bytes,
                  (size_t)(packed ? packed : next.size));
}

void transfer_receive_want(swarm *self, peer *from, const peer_message *got) {
    blob_kind kind;
    const offer asked = {json_get_integer(got->message, "key", 0), json_get_integer(got->message, "have", -1),
                         json_get_integer(got->message, "to", -1), json_get_integer(got->message, "end", -1)};
    if (!read_kind(got->message, &kind) || asked.next < 0 || asked.allowed < asked.next || asked.end < asked.allowed ||
        asked.allowed - asked.next > MOST_WINDOW_BYTES) {
        peers_refuse(self, from, "it asked for bytes of the wrong shape");
        return;
    }
    offer *open = &from->offers[kind];
    const bool goes_on = open->key == asked.key && !json_get_flag(got->message, "anew");
    const bool is_useful = goes_on && asked.allowed > open->allowed && asked.next <= open->next;
    if (!is_useful && !peers_charge(self, from, goes_on ? 1 : 8))
        return;
    if (!goes_on)
        *open = asked;
    open->allowed = is_useful ? asked.allowed : open->allowed;
    if (json_get_flag(got->message, "overdue") && open->next > asked.next)
        send_piece(self, from, kind, open->key, open->next, (blob_piece){0});
}

static void serve(swarm *self, peer *to, blob_kind kind) {
    for (offer *open = &to->offers[kind]; open->key && open->next < open->allowed;) {
        const blob_piece next =
            kind <= BLOB_RESULT ? round_next_piece(self, kind, open) : donor_next_piece(self, to, kind, open);
        if (next.is_misshapen)
            peers_refuse(self, to, "it asked for bytes of the wrong shape");
        if (!next.size && !next.is_gone)
            return;
        send_piece(self, to, kind, open->key, open->next, next);
        open->next += next.size;
        open->key = next.is_gone ? 0 : open->key;
        self->served_time = self->now;
    }
}

static bool take_bytes(swarm *self, peer *from, blob_kind kind, const peer_message *got) {
    fetch *it = &from->fetches[kind];
    const int64_t size = json_get_integer(got->message, "lz4", got->bytes);
    const bool is_packed = json_object_get(got->message, "lz4");
    if (size < 1 || size > PIECE_BYTES || size > it->end - it->have || got->bytes > PIECE_BYTES ||
        (is_packed && LZ4_decompress_safe(got->payload, self->scratch, (int)got->bytes, (int)size) != size)) {
        peers_refuse(self, from, "it sent a piece of the wrong shape");
        return false;
    }
    const char *bytes = is_packed ? self->scratch : got->payload;
    if (kind <= BLOB_RESULT ? !round_take(self, from, kind, it->have, bytes, size)
                            : !catch_up_take(self, from, kind, json_object_get(got->message, "about"), bytes, size))
        return false;
    it->have += size;
    return true;
}

/* Statuses queue behind pieces, so the window is limited to what the link carries in one heartbeat. */
static void fit_window(const swarm *self, peer *from, fetch *it) {
    if (!it->timed_end || it->have < it->timed_end)
        return;
    const double beats = (self->now - it->timed_time) / fmin(heartbeat_seconds(self), 1);
    const int64_t most = MIN((int64_t)MOST_WINDOW_BYTES, ALL_WINDOWS_BYTES / (int64_t)self->peers.count);
    from->window = MAX((int64_t)PIECE_BYTES, MIN(most, (int64_t)((double)from->window / fmax(beats, 0.5))));
    it->timed_end = 0;
}

void transfer_receive_piece(swarm *self, peer *from, const peer_message *got) {
    blob_kind kind;
    const int64_t offset = json_get_integer(got->message, "offset", -1);
    if (!read_kind(got->message, &kind) || offset < 0) {
        peers_refuse(self, from, "it sent a piece of the wrong shape");
        return;
    }
    fetch *it = &from->fetches[kind];
    const bool is_asked = it->key == json_get_integer(got->message, "key", 0);
    if (is_asked && kind >= BLOB_COMMIT && json_get_flag(got->message, "gone")) {
        it->key = 0;
        catch_up_receive_gone(self, from, kind);
    } else if (!is_asked || offset != it->have) {
        it->is_new |= is_asked && offset > it->have && !it->asked_again;
        it->asked_again |= it->is_new;
        peers_charge(self, from, 1);
    } else if (!got->bytes) {
        peers_charge(self, from, 1);
    } else if (take_bytes(self, from, kind, got)) {
        fit_window(self, from, it);
        it->key = it->have < it->end ? it->key : 0;
        it->moved_time = self->now;
        it->asked_again = false;
    }
}

static void ask(swarm *self, peer *from, blob_kind kind) {
    fetch *it = &from->fetches[kind];
    /* An owner may itself be waiting for a slow peer. It gets twice the time, so that it can refuse that peer first. */
    if (self->now > it->moved_time + (kind == BLOB_RESULT ? 2 : 1) * patience_seconds(self)) {
        peers_refuse(self, from, "it has not sent %s for %s", kind == BLOB_STATE ? "its state" : "what it owes",
                     figure_seconds(self->now - it->moved_time).text);
        return;
    }
    const bool is_overdue = !it->is_new && self->now > fmax(it->moved_time, it->asked_time) + it->retry_seconds;
    const int64_t window = from->window;
    if (!it->is_new && !is_overdue && (it->asked >= it->end || it->asked - it->have > window / 4 * 3))
        return;
    it->retry_seconds = fmin(it->retry_seconds * (is_overdue ? 1.5 : 1), self->settings.timeout / 2);
    it->asked_again &= !is_overdue;
    it->asked = MIN(it->end, it->have + window);
    if (!it->timed_end && it->asked == it->have + window) {
        it->timed_end = it->asked;
        it->timed_time = self->now;
    }
    it->asked_time = self->now;
    swarm_send(self, from, "want",
               json_build("{si sI sI sI sI sb so*}", "kind", (int)kind, "key", it->key, "have", it->have, "to",
                          it->asked, "end", it->end, "anew", it->is_new, "overdue", is_overdue ? json_true() : NULL));
    it->is_new = false;
}

void transfer_attend(swarm *self) {
    for (blob_kind kind = 0; kind < BLOB_KINDS; kind++) /* wants go first, so that they do not queue behind pieces */
        EACH_LINKED (each, self)
            if (each->fetches[kind].key)
                ask(self, each, kind);
    for (blob_kind kind = 0; kind < BLOB_KINDS; kind++)
        EACH_LINKED (each, self)
            serve(self, each, kind);
}
