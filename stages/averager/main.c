/* gradpipe-averager: sums the replicas' gradients, bucket by bucket while backward still runs, and gives each step its
 * verdict. It knows nothing of layers: a gradient is one flat array in each trainer's segment. */
#include "collective/reduce.h"
#include "collective/verdict.h"
#include "wire/events.h"

typedef struct {
    stage *stage;
    port *trainers;
    device *host;
    json_t **queues; /* by rank: messages that wait for their like from the other ranks */
    const float **parts;
    double square_sum;
} averager;

static const json_t *front(const averager *self, int rank) {
    return json_array_get(self->queues[rank], 0);
}

/* Every trainer says the same things in the same order, so a round is the front of each queue. */
static bool round_is_complete(const averager *self) {
    static const char *const alike[] = {"type", "step", "first", "count", "split"};
    for (int rank = 0; rank < self->trainers->peer_count; rank++) {
        if (!front(self, rank))
            return false;
        for (size_t i = 0; i < COUNT(alike); i++) {
            const json_t *own = json_object_get(front(self, rank), alike[i]),
                         *first = json_object_get(front(self, 0), alike[i]);
            if (own != first && !json_equal(own, first))
                message_reject(front(self, rank), "its %s is not that of %s", alike[i], self->trainers->peers[0].name);
        }
    }
    return true;
}

/* The last sum is free to be overwritten: a trainer announces a step's bucket only after the update before it. */
static bool reduce_bucket(averager *self, error *err) {
    int64_t first, count;
    message_take(front(self, 0), "{sI sI}", "first", &first, "count", &count);
    for (int rank = 0; rank < self->trainers->peer_count; rank++) {
        bool sane = first >= 0 && count >= 0 && first < INT64_C(1) << 56 && count < INT64_C(1) << 56;
        self->parts[rank] = sane ? segment_view(&self->trainers->peers[rank].memory, first * 4, count * 4) : NULL;
        if (!self->parts[rank])
            message_reject(front(self, rank), "the bucket lies outside its segment");
    }
    segment *own = &self->trainers->memory;
    int64_t bytes = self->trainers->peers[0].memory.bytes;
    if (!own->base && !(segment_size(own, bytes, err) && segment_reserve(own, 0, bytes, err)))
        return false;
    reduce_in_order(self->host, self->parts, self->trainers->peer_count, count, (float *)own->base + first,
                    &self->square_sum);
    return true;
}

static json_t *merged_summaries(const averager *self) {
    json_t *total = json_object();
    for (int rank = 0; rank < self->trainers->peer_count; rank++)
        summary_merge(total, front(self, rank));
    return total;
}

static void answer_all(averager *self, const char *type, json_t *fields) {
    json_t *message = message_new(type, message_step(front(self, 0)), fields);
    json_object_set(message, "round", json_object_get(front(self, 0), "round"));
    stage_keep(self->stage, "answer", json_incref(message));
    for (int rank = 0; rank < self->trainers->peer_count; rank++)
        port_send(self->trainers, rank, json_incref(message));
    json_decref(message);
}

static bool settle_round(averager *self, error *err) {
    const json_t *lead = front(self, 0);
    if (message_is(lead, "bucket"))
        return reduce_bucket(self, err);
    json_t *total = merged_summaries(self);
    if (message_is(lead, "summary")) {
        if (json_object_get(lead, "square_sum")) /* the trainers have summed among themselves */
            self->square_sum = json_get_figure(lead, "square_sum");
        answer_all(self, "verdict", verdict_decide(total, self->square_sum, json_get_figure(lead, "clip")));
        self->square_sum = 0;
    } else if (message_is(lead, "tally")) {
        json_object_set(total, "split", json_object_get(lead, "split"));
        answer_all(self, "total", json_incref(total));
    } else if (message_is(lead, "share")) {
        answer_all(self, "shared", json_build("{sO*}", "value", json_object_get(lead, "value")));
    }
    json_decref(total);
    return true;
}

/* A trainer that missed the last answer of this process's predecessor gets that, since the others have moved on. */
static bool answer_again(averager *self, int rank, const json_t *message) {
    const json_t *answer = self->stage->restarted ? json_object_get(self->stage->kept, "answer") : NULL;
    if (!json_equal(json_object_get(answer, "round"), json_object_get(message, "round")))
        return false;
    if (!message_is(message, "bucket"))
        port_send(self->trainers, rank, json_deep_copy(answer));
    return true;
}

static const char *straggler(const averager *self) {
    const char *name = NULL;
    bool any_waits = false;
    for (int rank = self->trainers->peer_count; rank-- > 0;) {
        any_waits |= front(self, rank) != NULL;
        name = front(self, rank) ? name : self->trainers->peers[rank].name;
    }
    return any_waits ? name : NULL;
}

static bool serve(averager *self, error *err) {
    int sender;
    for (json_t *message; (message = stage_receive(self->stage, self->trainers, &sender)); json_decref(message)) {
        if (!answer_again(self, sender, message))
            json_array_append(self->queues[sender], message);
        if (round_is_complete(self)) {
            if (!settle_round(self, err))
                return false;
            for (int rank = 0; rank < self->trainers->peer_count; rank++)
                json_array_remove(self->queues[rank], 0);
        }
        stage_waits_for(self->stage, straggler(self));
    }
    return true;
}

static bool run(stage *owner, error *err) {
    static averager self;
    self.stage = owner;
    self.trainers = stage_port(owner, "gradients");
    self.queues = NEW_ARRAY(json_t *, self.trainers->peer_count);
    self.parts = NEW_ARRAY(const float *, self.trainers->peer_count);
    for (int rank = 0; rank < self.trainers->peer_count; rank++)
        self.queues[rank] = json_array();
    if (!device_open((device_settings){"auto", .threads = 1}, &self.host,
                     err)) /* one thread: the trainers need the cores */
        return false;
    stage_publish(owner, "averaging", json_build("{sb sb}", "changes_gradients", false, "shares", true));
    stage_ready(owner, NULL);
    return serve(&self, err);
}

int main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "averager",
        .summary = "Sums the replicas' gradients and decides each step's verdict. A lone trainer does not wait for it.",
        .options = (const option_group[]){{0}},
        .ports = (const port_spec[]){{"gradients", PORT_BOTH, .serves = true, .segment = true}, EVENTS_PORT, {0}},
        .commands = "run|check|eval",
        .facts = "averaging",
        .restarts_in_place = true,
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
