#include "unit.h"

#include <math.h>

#include "base/hash.h"
#include "base/random.h"
#include "simulator.h"

enum { BATCH = 4 };

static const double TICK_SECONDS = 0.01;

typedef struct packet {
    double time;
    node *from, *to;
    json_t *message; /* NULL for the end of a connection */
    size_t size;
    char payload[];
} packet;

static int index_of(const node *it) {
    return (int)(it - it->world->nodes);
}

static figure endpoint_of(int index) {
    figure out;
    snprintf(out.text, sizeof out.text, "tcp://n%d:1", index);
    return out;
}

static double clock_of(const node *it) {
    return it->world->now + it->clock_offset;
}

double world_draw(world *self) {
    return random_uniform(self->settings.seed, self->draws++);
}

/* ---- The network: in order between any two, as TCP is ---- */

static void post(node *from, node *to, json_t *message, const void *payload, size_t size) {
    world *all = from->world;
    buffer changed = {0};
    message = all->tamper ? json_deep_copy(message) : json_incref(message);
    if (message && all->tamper) {
        buffer_append(&changed, payload ? payload : "", size);
        all->tamper(from, to, message, &changed);
        payload = changed.items;
        size = changed.count;
    }
    packet *it = allocate(1, sizeof *it + size);
    *it = (packet){all->now + all->settings.latency + all->settings.jitter * world_draw(all), from, to, message, size};
    if (size)
        memcpy(it->payload, payload, size);
    free(changed.items);
    if (to->settings.bytes_per_second > 0 && size > 1000) /* the small ones of other connections slip past */
        it->time = to->line_time = fmax(to->line_time, it->time) + (double)size / to->settings.bytes_per_second;
    it->time = from->arrival[index_of(to)] = fmax(it->time, from->arrival[index_of(to)]);
    PUSH(&all->packets, it);
}

static void transmit(node *from, node *to, json_t *message, const void *payload, size_t size) {
    world *all = from->world;
    from->messages++;
    from->bytes += text_equal(json_get_text(message, "type"), "piece") ? (int64_t)size : 0;
    const bool passes = from->side == to->side && !from->is_blocked[index_of(to)] && !to->is_blocked[index_of(from)];
    if (passes && world_draw(all) >= all->settings.loss)
        for (int copies = 1 + (world_draw(all) < all->settings.repeats); copies > 0; copies--)
            post(from, to, message, payload, size);
    json_decref(message);
}

/* A peer calls only those that listen, and sends only where there is a connection, unless it has been lied to. */
static void misdirect(const node *from, json_t *message) {
    assert_true(from->world->settings.has_liar);
    json_decref(message);
}

static void greet(void *context, const char *endpoint, json_t *message, bool afresh) {
    (void)afresh;
    node *from = context, *to = from->world->nodes, *end = to + from->world->count;
    while (to < end && !text_equal(endpoint, endpoint_of(index_of(to)).text))
        to++;
    if (!message || to == end)
        return json_decref(message);
    if (to->settings.is_outbound)
        return misdirect(from, message);
    from->dialled[index_of(to)] = true;
    transmit(from, to, message, NULL, 0);
}

static void send_to(void *context, int64_t id, json_t *message, const void *payload, size_t size) {
    node *from = context, *to = from->world->nodes, *end = to + from->world->count;
    while (to < end && to->own.id != id)
        to++;
    if (to == end || !(from->dialled[index_of(to)] || to->dialled[index_of(from)]))
        return misdirect(from, message);
    transmit(from, to, message, payload, size);
}

static void deliver(const packet *it) {
    const figure endpoint = endpoint_of(index_of(it->from));
    const bool is_call = text_equal(json_get_text(it->message, "type"), "hello");
    const peer_message got = {it->message, it->payload, (int64_t)it->size, "host",
                              !is_call && it->to->dialled[index_of(it->from)] ? endpoint.text : NULL};
    it->to->has_news = true;
    if (it->to->swarm && it->message)
        swarm_receive(it->to->swarm, &got, clock_of(it->to));
    else if (it->to->swarm)
        swarm_hang_up(it->to->swarm, it->from->own.id);
}

static void deliver_due(world *self) {
    size_t kept = 0;
    for (size_t i = 0; i < self->packets.count; i++) {
        packet *it = self->packets.items[i];
        if (it->time > self->now || it->to->is_frozen) {
            self->packets.items[kept++] = it;
            continue;
        }
        deliver(it);
        json_decref(it->message);
        free(it);
    }
    self->packets.count = kept;
}

/* ---- The trainers ---- */

static void record(void *context, const char *event, json_t *fields) {
    node *it = context;
    if (getenv("SIMULATOR_TRACE"))
        printf("%8.2f node %d %s: %s\n", it->world->now, index_of(it), event, json_get_text(fields, "message"));
    json_object_set_new(fields, "event", json_string(event));
    json_array_append_new(it->records, fields);
}

static char *make_room(void *context, bool wanted) {
    node *it = context;
    free(it->room);
    return it->room = wanted ? NEW_ARRAY(char, it->own.state_bytes) : NULL;
}

static figure hash_of(const node *it) {
    return hash_hex(hash_bytes(0, it->state, (size_t)it->world->weights * sizeof(float)));
}

/* A sum over `rows` targets in small whole numbers, so that it is exact: the first counts all targets, and each of the
 * next the targets of one node. */
static void make_gradient(node *it, float rows, float *out) {
    for (int i = 0; i < it->world->weights; i++)
        out[i] = rows * (i == 0 || i == 1 + index_of(it) ? 1
                         : i > MOST_NODES                ? floorf(9 * (float)world_draw(it->world))
                                                         : 0);
}

static json_t *contribution(int64_t rows, bool is_spoilt) {
    return json_build("{s{s{sI sI sf} ss*}}", "contribution", "sums", "rows", rows, "targets", rows, "loss",
                      (double)rows, "left_out", is_spoilt ? "not finite" : NULL);
}

static void compute(node *it) {
    it->ready_time += it->settings.batch_seconds * (0.9 + 0.2 * world_draw(it->world));
    if (it->own.local_steps) {
        it->local_steps++;
        return;
    }
    make_gradient(it, it->spoils_next ? NAN : BATCH, it->flat);
    json_object_update_new(it->question, contribution(BATCH, it->spoils_next));
    json_object_set_new(json_object_get(it->question, "contribution"), "ends_epoch",
                        json_boolean(it->settings.has_one_batch));
    it->spoils_next = false;
}

static void arrive(node *it, const json_t *order) {
    json_decref(it->head);
    it->head = json_incref(json_object_get(order, "head"));
    it->step = json_get_integer(it->head, "step", 0);
    it->local_steps = 0;
    const figure key = hash_hex((uint64_t)json_get_integer(it->head, "hash", 0));
    const char *known = json_get_text(it->world->weights_by_head, key.text);
    if (known)
        assert_string_equal(known, hash_of(it).text);
    json_object_set_new(it->world->weights_by_head, key.text, json_string(hash_of(it).text));
}

static void apply(node *it, const json_t *order) {
    const json_t *verdict = json_object_get(order, "verdict");
    const int64_t rows = json_get_integer(json_object_get(verdict, "sums"), "rows", 0);
    const bool has_liar = it->world->settings.has_liar;
    assert_true(has_liar || json_get_flag(verdict, "apply"));
    if (!has_liar && it->own.format == CODEC_NONE) {
        assert_int_equal((int64_t)it->flat[0], rows);
        assert_int_equal((int64_t)it->flat[1 + index_of(it)], json_get_integer(order, "own_rows", -1));
    }
    for (int i = 0; i < it->world->weights; i++)
        ((float *)it->state)[i] -= it->flat[i] * (float)json_get_figure(verdict, "scale");
    it->rows += json_get_integer(order, "own_rows", 0);
    it->fewest_rows = it->commits++ ? MIN(it->fewest_rows, rows) : rows;
    it->most_members = MAX(it->most_members, json_get_integer(order, "members", 0));
    arrive(it, order);
}

static void leave(node *it) {
    swarm_leave(it->swarm);
    world_kill(it->world, it, false);
}

static void obey(node *it, const json_t *order) {
    const char *name = json_get_text(order, "order");
    it->question = json_object();
    it->ready_time = it->world->now;
    it->was_told_of_drift |= json_get_flag(order, "drifted");
    if (!json_get_flag(order, "keeps_loan"))
        memset(it->lent, 0, (size_t)it->world->weights * sizeof(float));
    if (text_equal(name, "compute")) {
        compute(it);
    } else if (text_equal(name, "apply")) {
        apply(it, order);
    } else if (text_equal(name, "hand_over")) {
        make_gradient(it, 1, it->change);
        json_object_update_new(it->question, contribution(it->local_steps * BATCH, false));
    } else if (text_equal(name, "lend")) {
        memcpy(it->lent, it->state, (size_t)it->own.state_bytes);
        json_object_set_new(it->question, "lent", json_object());
    } else if (text_equal(name, "adopt")) {
        const int64_t padding = it->world->settings.padding_bytes, weights = it->own.state_bytes - padding;
        assert_int_equal(memcmp(it->state + weights, it->room + weights, (size_t)padding), 0);
        memcpy(it->state, it->room, (size_t)weights);
        arrive(it, order);
    } else if (text_equal(name, "end")) {
        it->has_ended = true;
        leave(it);
    }
}

static void ask(node *it) {
    json_t *question = it->question;
    it->question = NULL;
    json_object_update_new(question, json_build("{sI sO* ss sI sf}", "step", it->step, "head", it->head, "weights_hash",
                                                hash_of(it).text, "local_steps", it->local_steps, "clip", 0.0));
    json_object_set_new(question, "votes", json_boolean(it->votes));
    const bool hands_over = it->own.local_steps && json_object_get(question, "contribution");
    swarm_ask(it->swarm, question, json_object_get(question, "lent") ? it->lent : NULL, hands_over ? it->change : NULL,
              clock_of(it));
    json_decref(question);
    it->has_news = true;
}

static void attend(node *it) {
    if (it->question && it->world->now >= it->ready_time)
        ask(it);
    if (!it->has_news && it->world->now < it->attended_time + swarm_tick_seconds(it->swarm))
        return;
    it->has_news = false;
    it->attended_time = it->world->now;
    if (!swarm_attend(it->swarm, clock_of(it), &it->failure))
        return leave(it);
    json_t *order = swarm_take_order(it->swarm);
    if (order)
        obey(it, order);
    json_decref(order);
}

/* ---- The world ---- */

world *world_new(world_settings settings) {
    world *self = NEW(world);
    self->settings = settings;
    self->weights = BLOCK_FLOATS * (settings.blocks ? (int)settings.blocks : 6);
    self->weights_by_head = settings.has_liar ? NULL : json_object();
    return self;
}

node *world_add(world *self, node_settings settings) {
    const world_settings *all = &self->settings;
    assert_true(self->count < MOST_NODES);
    node *it = &self->nodes[self->count++];
    *it = (node){self, settings, .clock_offset = 1 + 7200 * world_draw(self), .records = json_array()};
    it->flat = NEW_ARRAY(float, self->weights);
    it->change = NEW_ARRAY(float, self->weights);
    it->own = (swarm_settings){swarm_id(random_bits(all->seed, self->draws++)),
                               settings.is_outbound ? NULL : text_copy(endpoint_of(index_of(it)).text),
                               .terms = json_build("{ss}", "run.model", settings.model ? settings.model : "one"),
                               .was_member = settings.was_member,
                               .remembered_history = settings.remembered_history,
                               .steps = all->steps,
                               .min_peers = all->min_peers,
                               .batch = BATCH,
                               .target_rows = all->local_steps ? MOST_ROWS : all->target_rows,
                               .local_steps = all->local_steps,
                               .format = all->format,
                               .timeout = 10,
                               .join_timeout = 600,
                               .flat = it->flat,
                               .state_bytes = self->weights * (int64_t)sizeof(float) + all->padding_bytes};
    PUSH(&it->own.ranges, (block_range){0, self->weights / BLOCK_FLOATS});
    if (settings.seed != index_of(it))
        PUSH(&it->own.seeds, text_copy(endpoint_of(settings.seed).text));
    if (settings.remembers_first)
        PUSH(&it->own.remembered, text_copy(endpoint_of(0).text));
    it->step = settings.step;
    it->head = json_deep_copy(settings.head);
    it->state = NEW_ARRAY(char, it->own.state_bytes);
    *(float *)it->state = settings.has_other_weights;
    it->lent = NEW_ARRAY(char, it->own.state_bytes);
    for (int64_t i = self->weights * (int64_t)sizeof(float); i < it->own.state_bytes; i++)
        it->state[i] = (char)random_bits(1, (uint64_t)i);
    it->question = json_object();
    it->swarm = swarm_new(&it->own, (swarm_io){it, greet, send_to, record, make_room}, clock_of(it));
    ask(it);
    return it;
}

void world_kill(world *self, node *it, bool is_noticed) {
    if (!it->swarm)
        return;
    swarm_free(it->swarm);
    it->swarm = NULL;
    for (node *other = self->nodes; is_noticed && other < self->nodes + self->count; other++)
        if (other->side == it->side)
            post(it, other, NULL, NULL, 0);
}

void world_free(world *self) {
    for (node *it = self->nodes; it < self->nodes + self->count; it++) {
        world_kill(self, it, false);
        void *blocks[] = {it->state,           it->room, it->lent, it->flat, it->change, (char *)it->own.endpoint,
                          it->own.ranges.items};
        for (size_t i = 0; i < COUNT(blocks); i++)
            free(blocks[i]);
        json_t *values[] = {it->head, it->question, it->records, it->own.terms};
        for (size_t i = 0; i < COUNT(values); i++)
            json_decref(values[i]);
        text_list_free(&it->own.seeds);
        text_list_free(&it->own.remembered);
    }
    EACH (each, &self->packets) {
        json_decref((*each)->message);
        free(*each);
    }
    free(self->packets.items);
    json_decref(self->weights_by_head);
    free(self);
}

static void report_stall(const world *self) {
    for (const node *it = self->nodes; it < self->nodes + self->count; it++) {
        char *doing = it->swarm ? swarm_doing(it->swarm) : text_copy(it->has_ended ? "ended" : it->failure.text);
        print_error("seed %" PRIu64 ", node %d, step %" PRId64 ": %s\n", self->settings.seed, index_of(it), it->step,
                    doing);
        free(doing);
    }
}

void world_run(world *self, double seconds) {
    for (const double end = self->now + seconds; self->now < end;) {
        self->now += TICK_SECONDS;
        deliver_due(self);
        for (node *it = self->nodes; it < self->nodes + self->count; it++)
            if (it->swarm && !it->is_frozen)
                attend(it);
    }
    if (self->now > 3600)
        report_stall(self);
    assert_true(self->now <= 3600);
}

void world_run_to_step(world *self, const node *it, int64_t step) {
    while (it->step < step)
        world_run(self, TICK_SECONDS);
}

void world_run_to_end(world *self) {
    const node *first = NULL;
    for (const node *it = self->nodes; it < self->nodes + self->count; it++) {
        while (it->swarm)
            world_run(self, 0.1);
        first = first || !it->has_ended ? first : it;
        if (!it->has_ended)
            continue;
        if (!text_equal(hash_of(it).text, hash_of(first).text))
            report_stall(self);
        assert_int_equal(it->step, self->settings.steps);
        assert_string_equal(hash_of(it).text, hash_of(first).text);
    }
    assert_non_null(first);
}

int node_count_records(const node *self, const char *event, const char *words) {
    int count = 0;
    for (size_t i = 0; i < json_array_size(self->records); i++) {
        const json_t *each = json_array_get(self->records, i);
        count += text_equal(json_get_text(each, "event"), event) && strstr(json_get_text(each, "message"), words);
    }
    return count;
}
