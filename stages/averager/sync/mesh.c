#include "mesh.h"

#include "base/clock.h"
#include "base/pulse.h"
#include "parallel/numbered_links.h"
#include "reduce.h"

/* A piece stays in cache while it is encrypted, and must be large enough to be worth a message. */
enum { PIECE_FLOATS = 1 << 16, LEAST_PIECE_FLOATS = 1 << 12 };
/* Parts on their way, to all hosts together and at least to each. */
enum { WINDOW_PIECES = 64, LEAST_WINDOW_PIECES = 4 };
static const double BEAT_SECONDS = 0.5;

typedef struct {
    const float *own;
    float *sum;
    int64_t count;
} piece;

typedef struct {
    VECTOR(piece) pieces; /* of this round, that it owns */
    size_t sent, summed;  /* how many of them */
    VECTOR(parcel *) parts;
    json_t *meetings; /* its messages: it can be a round ahead */
} mesh_host;

struct mesh {
    mesh_settings settings;
    numbered_links links;
    mesh_host *hosts, *own;
    size_t window;
    int next_owner;
    double square_sum; /* of the pieces that this host owns */
    json_t *value;     /* for the meeting, until it is said */
    const float **terms;
    float *scratch;
};

#define EACH_OTHER(other, self)                                                                    \
    for (mesh_host *other = (self)->hosts; other < (self)->hosts + (self)->settings.size; other++) \
        if (other != (self)->own)

static int rank_of(const mesh *self, const mesh_host *host) {
    return (int)(host - self->hosts);
}

bool mesh_open(mesh_settings settings, const char *address, int *port_number, mesh **out, error *err) {
    CHECK(settings.size > 1);
    mesh *self = *out = NEW(mesh);
    *self = (mesh){settings, .hosts = NEW_ARRAY(mesh_host, settings.size),
                   .window = (size_t)MAX(WINDOW_PIECES / (settings.size - 1), LEAST_WINDOW_PIECES),
                   .terms = NEW_ARRAY(const float *, settings.size),
                   .scratch = NEW_ARRAY(float, (int64_t)settings.size *PIECE_FLOATS)};
    self->own = &self->hosts[settings.rank];
    for (int host = 0; host < settings.size; host++)
        self->hosts[host].meetings = json_array();
    const numbered_settings links = {settings.rank, settings.size, settings.session, settings.key,
                                     .threads = MIN(2 * (settings.size - 1), 4)};
    return numbered_listen(&self->links, links, address, port_number, err);
}

bool mesh_dial(mesh *self, int host, const char *endpoint, error *err) {
    return numbered_dial(&self->links, host, endpoint, err);
}

void mesh_all_reduce(mesh *self, const float *own, float *sum, int64_t count) {
    const int64_t even = round_up(divide_up(count, PIECE_FLOATS), self->settings.size);
    const int64_t each = count ? MAX(round_up(divide_up(count, even), 16), LEAST_PIECE_FLOATS) : 0;
    for (int64_t at = 0; at < count; at += each) {
        PUSH(&self->hosts[self->next_owner].pieces, (piece){own + at, sum + at, MIN(each, count - at)});
        self->next_owner = (self->next_owner + 1) % self->settings.size;
    }
}

void mesh_meet(mesh *self, json_t *value) {
    CHECK(!self->value && !json_array_size(self->own->meetings));
    self->value = value;
}

/* Takes over the fields. */
static void send_to(mesh *self, mesh_host *to, const char *type, json_t *fields, const float *floats, int64_t count) {
    numbered_send(&self->links, rank_of(self, to), type, fields, floats, (size_t)count * sizeof *floats);
}

static bool check_size(const mesh *self, const mesh_host *from, parcel *got, const piece *expected, error *err) {
    return (expected && zmq_msg_size(&got->payload) == (size_t)expected->count * sizeof(float)) ||
           fail(err, ERR_INPUT, "the gradient of host %d is not laid out as that of host %d", rank_of(self, from),
                self->settings.rank);
}

static bool take_sum(mesh *self, mesh_host *from, parcel *got, error *err) {
    const piece *next = from->summed < from->sent ? &from->pieces.items[from->summed++] : NULL;
    if (!check_size(self, from, got, next, err))
        return false;
    memcpy(next->sum, zmq_msg_data(&got->payload), zmq_msg_size(&got->payload));
    pulse();
    return true;
}

/* Takes over the parcel. */
static bool take_parcel(mesh *self, mesh_host *from, parcel *got, error *err) {
    if (message_is(got->message, "part")) {
        PUSH(&from->parts, got);
        return from->parts.count <= self->window ||
               fail(err, ERR_INPUT, "host %d sent more than it had credit for", rank_of(self, from));
    }
    if (message_is(got->message, "meet"))
        json_array_append(from->meetings, got->message);
    const bool ok = !message_is(got->message, "sum") || take_sum(self, from, got, err);
    parcel_free(got);
    return ok;
}

static const mesh_host *first_without_part(const mesh *self) {
    EACH_OTHER (other, self)
        if (!other->parts.count)
            return other;
    return NULL;
}

/* A term is read where it lies, unless it is misaligned or the sum would overwrite it first. */
static const float *term_of(mesh *self, int host, const void *bytes, const piece *of) {
    if ((uintptr_t)bytes % sizeof(float) == 0 && (bytes != of->sum || host < 2))
        return bytes;
    return memcpy(self->scratch + (int64_t)host * PIECE_FLOATS, bytes, (size_t)of->count * sizeof(float));
}

static bool sum_piece(mesh *self, const piece *next, error *err) {
    self->terms[self->settings.rank] = term_of(self, self->settings.rank, next->own, next);
    EACH_OTHER (other, self) {
        parcel *part = other->parts.items[0];
        if (!check_size(self, other, part, next, err))
            return false;
        self->terms[rank_of(self, other)] = term_of(self, rank_of(self, other), zmq_msg_data(&part->payload), next);
    }
    reduce_in_order(self->settings.host, self->terms, self->settings.size, next->count, next->sum, &self->square_sum);
    EACH_OTHER (other, self) {
        send_to(self, other, "sum", NULL, next->sum, next->count);
        parcel_free(other->parts.items[0]);
        memmove(other->parts.items, other->parts.items + 1, --other->parts.count * sizeof(parcel *));
    }
    return true;
}

static bool advance(mesh *self, error *err) {
    mesh_host *own = self->own;
    EACH_OTHER (other, self)
        for (; other->sent < MIN(other->pieces.count, other->summed + self->window); other->sent++)
            send_to(self, other, "part", NULL, other->pieces.items[other->sent].own,
                    other->pieces.items[other->sent].count);
    for (; own->summed < own->pieces.count && !first_without_part(self); own->summed++)
        if (!sum_piece(self, &own->pieces.items[own->summed], err))
            return false;
    return true;
}

static const mesh_host *first_with_pieces(const mesh *self) {
    for (const mesh_host *each = self->hosts; each < self->hosts + self->settings.size; each++)
        if (each->summed < each->pieces.count)
            return each;
    return NULL;
}

/* A host says its value only once it has all sums. So when the meeting is complete, no payload is left to send. */
static void say_value(mesh *self) {
    json_t *fields = json_build("{so so}", "value", self->value, "square_sum", json_figure(self->square_sum));
    self->value = NULL;
    EACH_OTHER (other, self)
        send_to(self, other, "meet", json_copy(fields), NULL, 0);
    json_array_append_new(self->own->meetings, fields);
}

bool mesh_attend(mesh *self, error *err) {
    for (;;) {
        parcel *got;
        int host;
        if (!advance(self, err) || !numbered_receive(&self->links, &got, &host, err))
            return false;
        if (!got)
            break;
        if (!take_parcel(self, &self->hosts[host], got, err))
            return false;
    }
    if (self->value && !first_with_pieces(self))
        say_value(self);
    EACH_OTHER (other, self)
        if (clock_seconds() - self->links.hosts[rank_of(self, other)].sent_time >= BEAT_SECONDS)
            send_to(self, other, "beat", NULL, NULL, 0);
    return true;
}

static const mesh_host *first_without_value(const mesh *self) {
    EACH_OTHER (other, self)
        if (!json_array_size(other->meetings))
            return other;
    return NULL;
}

json_t *mesh_take_meeting(mesh *self, double *square_sum) {
    if (!json_array_size(self->own->meetings) || first_without_value(self))
        return NULL;
    json_t *values = json_array();
    *square_sum = self->square_sum = 0;
    for (mesh_host *each = self->hosts; each < self->hosts + self->settings.size; each++) {
        const json_t *said = json_array_get(each->meetings, 0);
        json_t *value = json_object_get(said, "value");
        json_array_append(values, value ? value : json_null());
        *square_sum += json_get_figure(said, "square_sum");
        json_array_remove(each->meetings, 0);
        each->pieces.count = each->sent = each->summed = 0;
    }
    self->next_owner = 0; /* the order in which squares are added must not depend on earlier rounds */
    return values;
}

int mesh_descriptor(const mesh *self) {
    return link_descriptor(&self->links.inbox);
}

int mesh_awaited(const mesh *self) {
    const mesh_host *late =
        self->own->summed < self->own->pieces.count ? first_without_part(self) : first_with_pieces(self);
    if (!late && json_array_size(self->own->meetings))
        late = first_without_value(self);
    return late ? rank_of(self, late) : -1;
}

double mesh_heard_time(const mesh *self, int host) {
    return self->links.hosts[host].heard_time;
}
