/* gradpipe-averager: sums the replicas' gradients, bucket by bucket while backward still runs, and gives each step its
 * verdict. It knows nothing of layers: a gradient is one flat array in each trainer's segment. With several hosts,
 * the averagers then sum among themselves, and each reaches the same verdict. In a swarm it is also a peer. */
#include "across.h"
#include "collective/reduce.h"
#include "collective/verdict.h"
#include "peer.h"
#include "wire/events.h"

static averager_settings settings = SETTINGS_UNSET;

typedef struct {
    stage *stage;
    port *trainers;
    device *host;
    json_t **queues; /* by rank: messages that wait for their like from the other ranks */
    const float **parts;
    double square_sum;
    across others;
    swarm_peer *peer; /* NULL outside a swarm */
    bool meets;       /* the front of the queues has been put to the other hosts */
} averager;

static const json_t *front(const averager *self, int rank) {
    return json_array_get(self->queues[rank], 0);
}

/* Every trainer says the same things in the same order, so a round is the front of each queue. */
static bool round_is_complete(const averager *self) {
    static const char *const alike[] = {"type", "step", "split", "first", "count"};
    const size_t compared = message_is(front(self, 0), "shard") ? 2 : COUNT(alike);
    for (int rank = 0; rank < self->trainers->peer_count; rank++) {
        if (!front(self, rank))
            return false;
        for (size_t i = 0; i < compared; i++) {
            const json_t *own = json_object_get(front(self, rank), alike[i]),
                         *first = json_object_get(front(self, 0), alike[i]);
            if (own != first && !json_equal(own, first))
                message_reject(front(self, rank), "its %s is not that of %s", alike[i], self->trainers->peers[0].name);
        }
    }
    return true;
}

static bool is_sane(int64_t floats) {
    return floats >= 0 && floats < INT64_C(1) << 56;
}

static const float *announced_range(averager *self, int rank, int64_t *first, int64_t *count) {
    message_take(front(self, rank), "{sI sI}", "first", first, "count", count);
    const float *range = is_sane(*first) && is_sane(*count)
                             ? segment_view(&self->trainers->peers[rank].memory, *first * 4, *count * 4)
                             : NULL;
    if (!range)
        message_reject(front(self, rank), "the bucket lies outside its segment");
    return range;
}

static bool prepare_sum(averager *self, int64_t bytes, error *err) {
    segment *own = &self->trainers->memory;
    return own->base || (segment_size(own, bytes, err) && segment_reserve(own, 0, bytes, err));
}

/* The last sum is free to be overwritten: a trainer announces a step's bucket only after the update before it. */
static bool reduce_bucket(averager *self, error *err) {
    const int ranks = self->trainers->peer_count;
    int64_t first = 0, count = 0;
    for (int rank = 0; rank < ranks; rank++)
        self->parts[rank] = announced_range(self, rank, &first, &count);
    const int64_t extent = json_get_integer(front(self, 0), "extent", self->trainers->peers[0].memory.bytes / 4);
    if (!is_sane(extent) || first + count > extent)
        message_reject(front(self, 0), "the bucket lies outside its extent");
    if (!prepare_sum(self, extent * 4, err))
        return false;
    float *sum = (float *)self->trainers->memory.base + first;
    mesh *hosts = self->others.mesh;
    if (!hosts || ranks > 1)
        reduce_in_order(self->host, self->parts, ranks, count, sum, hosts ? NULL : &self->square_sum);
    if (hosts)
        mesh_add(hosts, ranks > 1 ? sum : self->parts[0], sum, count);
    return true;
}

/* Each rank's is already this host's sum, and meets only its like. */
static bool reduce_shards(averager *self, error *err) {
    for (int rank = 0; rank < self->trainers->peer_count; rank++) {
        int64_t first, count, place, extent;
        message_take(front(self, rank), "{sI sI}", "place", &place, "extent", &extent);
        if (json_get_integer(front(self, rank), "count", -1) == 0)
            continue;
        const float *shard = announced_range(self, rank, &first, &count);
        if (is_sane(extent) && !prepare_sum(self, extent * 4, err))
            return false;
        if (!self->others.mesh || !is_sane(place) || (place + count) * 4 > self->trainers->memory.bytes)
            message_reject(front(self, rank), "a shard needs several hosts, and a place within the first one's extent");
        mesh_add(self->others.mesh, shard, (float *)self->trainers->memory.base + place, count);
    }
    return true;
}

/* This host's questions, in rank order. */
static json_t *gather_questions(const averager *self) {
    json_t *questions = json_array();
    for (int rank = 0; rank < self->trainers->peer_count; rank++)
        json_array_append(questions, json_array_get(self->queues[rank], 0));
    return questions;
}

/* `of_hosts` has each host's questions. */
static json_t *merge_figures(const averager *self, const json_t *of_hosts) {
    json_t *total = json_object();
    for (size_t host = 0; host < json_array_size(of_hosts); host++) {
        const json_t *questions = json_array_get(of_hosts, host), *lead = json_array_get(questions, 0);
        if (!message_is(lead, json_get_text(front(self, 0), "type")) ||
            json_get_integer(lead, "step", -1) != message_step(front(self, 0)))
            protocol_broken("the trainers of host %zu are out of step with those of this one", host);
        for (size_t rank = 0; rank < json_array_size(questions); rank++)
            summary_merge(total, json_array_get(questions, rank));
    }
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

/* By host, and then by rank. */
static json_t *gather_values(const json_t *of_hosts) {
    json_t *values = json_array();
    size_t host, rank;
    const json_t *questions, *question;
    json_array_foreach (of_hosts, host, questions)
        json_array_foreach (questions, rank, question)
            json_array_append(values, json_object_get(question, "value"));
    return values;
}

static void answer_questions(averager *self, const json_t *of_hosts) {
    const json_t *of_leader = json_array_get(of_hosts, 0), *lead = json_array_get(of_leader, 0);
    json_t *total = merge_figures(self, of_hosts);
    if (message_is(lead, "summary")) {
        if (json_object_get(lead, "square_sum")) /* the trainers have summed among themselves */
            self->square_sum = json_get_figure(lead, "square_sum");
        answer_all(self, "verdict", verdict_decide(total, self->square_sum, json_get_figure(lead, "clip")));
    } else if (message_is(lead, "tally")) {
        json_object_set(total, "split", json_object_get(lead, "split"));
        if (self->peer)
            peer_hear_votes(self->peer, total);
        answer_all(self, "total", json_incref(total));
    } else if (json_get_flag(lead, "gathers")) {
        answer_all(self, "shared", json_build("{so}", "values", gather_values(of_hosts)));
    } else {
        const json_t *giver = json_array_get(of_leader, (size_t)json_get_integer(lead, "giver", 0));
        answer_all(self, "shared", json_build("{sO*}", "value", json_object_get(giver, "value")));
    }
    self->square_sum = 0;
    json_decref(total);
}

/* What all hosts ask in this round, or NULL until that is known. */
static json_t *meet(averager *self) {
    if (!self->others.mesh)
        return json_build("[o]", gather_questions(self));
    if (!self->meets) {
        mesh_meet(self->others.mesh, gather_questions(self));
        across_attend(&self->others);
    }
    double square_sum;
    json_t *of_hosts = mesh_take_meeting(self->others.mesh, &square_sum);
    self->meets = !of_hosts;
    if (of_hosts)
        self->square_sum = square_sum;
    return of_hosts;
}

/* *answered stays false until the swarm has something for the trainers to do. */
static bool answer_next(averager *self, bool *answered, error *err) {
    if (!self->peer)
        message_reject(front(self, 0), "this run is no swarm");
    json_t *of_hosts = json_build("[o]", gather_questions(self)), *total = merge_figures(self, of_hosts), *order = NULL;
    const bool ok = peer_answer(self->peer, front(self, 0), total, &order, err);
    *answered = order;
    if (order)
        answer_all(self, "order", order);
    json_decref(total);
    json_decref(of_hosts);
    return ok;
}

static bool settle_rounds(averager *self, error *err) {
    for (;;) {
        if (self->others.mesh)
            across_attend(&self->others);
        if (!round_is_complete(self))
            return true;
        const json_t *lead = front(self, 0);
        bool answered = true;
        if ((message_is(lead, "bucket") && !reduce_bucket(self, err)) ||
            (message_is(lead, "shard") && !reduce_shards(self, err)))
            return false;
        if (message_is(lead, "next") && !answer_next(self, &answered, err))
            return false;
        if (!answered)
            return true;
        if (message_is(lead, "summary") || message_is(lead, "tally") || message_is(lead, "share")) {
            json_t *of_hosts = meet(self);
            if (!of_hosts)
                return true;
            answer_questions(self, of_hosts);
            json_decref(of_hosts);
        }
        for (int rank = 0; rank < self->trainers->peer_count; rank++)
            json_array_remove(self->queues[rank], 0);
    }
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
    while (!self->stage->finishing) {
        int sender;
        for (json_t *message; (message = port_receive(self->trainers, &sender)); json_decref(message))
            if (!answer_again(self, sender, message))
                json_array_append(self->queues[sender], message);
        if ((self->peer && !peer_attend(self->peer, err)) || !settle_rounds(self, err))
            return false;
        stage_waits_for(self->stage, self->meets ? across_awaited(&self->others) : straggler(self));
        if (self->peer)
            peer_wait(self->peer);
        else
            across_wait(&self->others, self->trainers);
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
    const bool in_swarm = settings.mode != MODE_SYNC && !stage_command_is(owner, "eval");
    if (in_swarm && !peer_new(owner, &settings, &self.peer, err))
        return false;
    stage_publish(owner, "averaging", settings_fact(&settings, in_swarm));
    if (!across_open(&self.others, owner, self.host, err))
        return false;
    stage_ready(owner, NULL);
    const bool ok = serve(&self, err);
    if (self.peer)
        peer_free(self.peer);
    return ok;
}

static bool check(int64_t *processes, error *err) {
    *processes = 1;
    return settings_check(&settings, err);
}

int main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "averager",
        .summary = "Sums the replicas' gradients and decides each step's verdict. A lone trainer does not wait for it. "
                   "In a swarm it deals with the other peers.",
        .options = (const option_group[]){{averager_options, &settings}, {0}},
        .ports = (const port_spec[]){{"gradients", PORT_BOTH, .serves = true, .segment = true}, EVENTS_PORT, {0}},
        .commands = "run|check|eval",
        .facts = "averaging",
        .restarts_in_place = true,
        .spans_hosts = true,
        .check = check,
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
