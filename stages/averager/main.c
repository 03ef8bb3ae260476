/* gradpipe-averager: sums the replicas' gradients, bucket by bucket while backward still runs, and gives each step its
 * verdict. It knows nothing of layers: a gradient is one flat array in each trainer's segment. With several hosts,
 * the averagers then sum among themselves, and each reaches the same verdict. In a swarm it is also a peer. */
#include "stages/averager/swarm/local_peer.h"
#include "stages/averager/sync/across.h"
#include "stages/averager/sync/answers.h"
#include "stages/averager/sync/gradient_sum.h"
#include "wire/events.h"

static averager_settings settings;

typedef struct {
    stage *stage;
    port *trainers;
    json_t **queues; /* by rank: messages that wait for their like from the other ranks */
    gradient_sum sum;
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

/* The front of each queue, in rank order. */
static json_t *gather_round(const averager *self) {
    json_t *round = json_array();
    for (int rank = 0; rank < self->trainers->peer_count; rank++)
        json_array_append(round, json_array_get(self->queues[rank], 0));
    return round;
}

/* Takes over the fields. */
static void answer_all(averager *self, const char *type, json_t *fields) {
    json_t *message = message_new(type, message_step(front(self, 0)), fields);
    json_object_set(message, "round", json_object_get(front(self, 0), "round"));
    stage_keep(self->stage, "answer", json_incref(message));
    for (int rank = 0; rank < self->trainers->peer_count; rank++)
        port_send(self->trainers, rank, json_incref(message));
    json_decref(message);
}

/* What all hosts ask in this round, or NULL until that is known. */
static json_t *meet(averager *self, json_t *round) {
    if (!self->others.mesh)
        return json_build("[O]", round);
    if (!self->meets) {
        mesh_meet(self->others.mesh, json_incref(round));
        across_attend(&self->others);
    }
    json_t *of_hosts = mesh_take_meeting(self->others.mesh, &self->sum.square_sum);
    self->meets = !of_hosts;
    return of_hosts;
}

/* A `summary`, a `tally` or a `share`. Returns false until the other hosts have asked too. */
static bool answer_with_all_hosts(averager *self, json_t *round) {
    json_t *of_hosts = meet(self, round);
    if (!of_hosts)
        return false;
    json_t *total = answers_merge(of_hosts, front(self, 0));
    if (message_is(front(self, 0), "summary")) {
        answer_all(self, "verdict", answers_verdict(of_hosts, total, self->sum.square_sum));
    } else if (message_is(front(self, 0), "tally")) {
        if (self->peer)
            peer_hear_votes(self->peer, total);
        answer_all(self, "total", answers_total(of_hosts, total));
    } else {
        answer_all(self, "shared", answers_shared(of_hosts));
    }
    self->sum.square_sum = 0;
    json_decref(total);
    json_decref(of_hosts);
    return true;
}

/* *answered is false until the swarm has something for the trainers to do. */
static bool answer_next(averager *self, json_t *round, bool *answered, error *err) {
    if (!self->peer)
        message_reject(front(self, 0), "this run is no swarm");
    json_t *of_hosts = json_build("[O]", round), *total = answers_merge(of_hosts, front(self, 0)), *order = NULL;
    const bool ok = peer_answer(self->peer, front(self, 0), total, &order, err);
    *answered = order;
    if (order)
        answer_all(self, "order", order);
    json_decref(total);
    json_decref(of_hosts);
    return ok;
}

/* Unless *is_settled, the same round comes again. */
static bool settle_round(averager *self, json_t *round, bool *is_settled, error *err) {
    const json_t *lead = front(self, 0);
    *is_settled = true;
    if (message_is(lead, "bucket"))
        return gradient_sum_add_bucket(&self->sum, round, err);
    if (message_is(lead, "shard"))
        return gradient_sum_add_shards(&self->sum, round, err);
    if (message_is(lead, "next"))
        return answer_next(self, round, is_settled, err);
    *is_settled = answer_with_all_hosts(self, round);
    return true;
}

static bool settle_rounds(averager *self, error *err) {
    for (;;) {
        if (self->others.mesh)
            across_attend(&self->others);
        if (!round_is_complete(self))
            return true;
        json_t *round = gather_round(self);
        bool is_settled;
        const bool ok = settle_round(self, round, &is_settled, err);
        json_decref(round);
        if (!ok || !is_settled)
            return ok;
        for (int rank = 0; rank < self->trainers->peer_count; rank++)
            json_array_remove(self->queues[rank], 0);
    }
}

/* The rest are of a later release, and ignored. */
static bool is_known(const json_t *message) {
    static const char *const types[] = {"bucket", "shard", "summary", "tally", "share", "next"};
    for (size_t i = 0; i < COUNT(types); i++)
        if (message_is(message, types[i]))
            return true;
    return false;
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
            if (is_known(message) && !answer_again(self, sender, message))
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
    for (int rank = 0; rank < self.trainers->peer_count; rank++)
        self.queues[rank] = json_array();
    device *host; /* with one thread: the trainers need the cores */
    if (!device_open((device_settings){"auto", .threads = 1}, &host, err))
        return false;
    const bool in_swarm = settings.mode != MODE_SYNC && !stage_command_is(owner, "eval");
    if (in_swarm && settings.mode == MODE_DILOCO)
        settings_settle_outer_step(&settings, owner);
    if (in_swarm && !peer_new(owner, &settings, &self.peer, err))
        return false;
    stage_publish(owner, "averaging", settings_fact(&settings, in_swarm));
    if (!across_open(&self.others, owner, host, err))
        return false;
    self.sum = (gradient_sum){.trainers = self.trainers, .host = host, .mesh = self.others.mesh};
    stage_ready(owner, NULL);
    const bool ok = serve(&self, err);
    if (self.peer)
        peer_leave(self.peer);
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
