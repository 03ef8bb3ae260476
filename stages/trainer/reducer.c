#include "reducer.h"

#include "base/clock.h"
#include "collective/bridge.h"
#include "collective/verdict.h"
#include "wire/events.h"

/* It runs only while every rank is known to have started the same work. */
static const double NCCL_PATIENCE_SECONDS = 300;

static int64_t gradient_bytes(const reducer *self) {
    return self->engine->model->parameters.flat_count * (int64_t)sizeof(float);
}

static bool averager_takes_figures(stage *owner) {
    const json_t *averaging = stage_fact(owner, "averaging");
    return json_get_flag(averaging, "shares") && !json_get_flag(averaging, "changes_gradients");
}

static bool nccl_is_possible(stage *owner, const placement *where, error *err) {
    figure version;
    if (!where->device->is_gpu)
        return fail(err, ERR_INPUT, "NCCL needs GPUs, and this run is on the CPU");
    if (!averager_takes_figures(owner))
        return fail(err, ERR_INPUT, "this averager needs to see the gradients");
    return !where->device->gpu || nccl_find(&version, err);
}

static bool choose_route(reducer *self, reduce_route wanted, const placement *where, error *err) {
    stage *owner = self->stage;
    if (wanted == ROUTE_NCCL && !nccl_is_possible(owner, where, err))
        return blame(err, "reduce");
    if (wanted == ROUTE_AUTO && owner->processes * owner->hosts == 1 &&
        !json_get_flag(stage_fact(owner, "averaging"), "changes_gradients"))
        return true;
    self->averager = stage_port(owner, "gradients");
    if (self->averager->peer_count == 0)
        return fail_key(err, "reduce", "needs an averager in the wiring");
    self->route = wanted;
    if (wanted == ROUTE_AUTO) {
        bool suits = where->device->is_gpu && !self->shares_gpu && owner->processes * owner->hosts > 1;
        self->route = suits && nccl_is_possible(owner, where, err) ? ROUTE_NCCL : ROUTE_HOST;
        if (suits && self->route == ROUTE_HOST && self->layout->speaks)
            event_warn(owner, "the GPUs' gradients are summed on the host, which is slow: %s", err->text);
    }
    stage_resolve(owner, "reduce", self->route == ROUTE_NCCL ? "nccl" : "host");
    return true;
}

static bool is_on_one_machine(const stage *owner) {
    return owner->hosts == 1 || text_starts(json_get_text(json_object_get(owner->hello, "hosts"), "address"), "127.");
}

bool reducer_init(reducer *self, layout *laid_out, reduce_route wanted, const placement *where, error *err) {
    *self =
        (reducer){laid_out->stage, laid_out, ROUTE_ALONE, .shares_gpu = where->sharers > 1, .unanswered = json_array()};
    const layout_shape *shape = &laid_out->shape;
    if (!choose_route(self, wanted, where, err))
        return false;
    if (stage_command_is(self->stage, "check") || is_on_one_machine(self->stage))
        nccl_keep_to_loopback();
    if (!layout_sums_itself(shape))
        return true;
    if (self->shares_gpu && wanted == ROUTE_AUTO && (shape->tensor.size > 1 || shape->sharding.zero > 0))
        return fail_key(err, shape->tensor.size > 1 ? "tensor_parallel" : "replicas",
                        "the layout has %d processes and this host %d GPU%s, and sharding on one GPU saves nothing; "
                        "with trainer.reduce = host they share them all the same",
                        self->stage->processes, where->gpus, where->gpus == 1 ? "" : "s");
    if (self->averager && !averager_takes_figures(self->stage))
        return fail_key(err, layout_sharding_key(shape),
                        "leaves the averager only figures, and the stage `%s` needs to see the gradients",
                        self->averager->peers[0].name);
    self->teams_use_nccl = self->route == ROUTE_NCCL;
    self->route = ROUTE_TEAM;
    return true;
}

bool reducer_prepare(reducer *self, engine *of, float **shared, error *err) {
    device *on = of->device;
    self->engine = of;
    self->square_sum = self->route == ROUTE_TEAM ? NULL : device_take(on, sizeof(double));
    self->fetched_square_sum = device_host_take(on, sizeof(double));
    *shared = NULL;
    if (self->route != ROUTE_HOST)
        return true;
    segment *own = &self->averager->memory;
    if (!segment_size(own, gradient_bytes(self), err) || !segment_reserve(own, 0, gradient_bytes(self), err))
        return false;
    if (on->gpu)
        on->gpu->pin(on, own->base, own->bytes, false);
    else
        *shared = (float *)own->base;
    return true;
}

/* A lone trainer has dealings with it too, in a swarm. */
static port *averager_port(const reducer *self) {
    return stage_port(self->stage, "gradients");
}

/* Takes over the message. */
static void say(reducer *self, json_t *message) {
    json_object_set_new(message, "round", json_integer(self->round));
    json_array_append(self->unanswered, message);
    averager_port(self)->peers[0].queued = (int)json_array_size(self->unanswered);
    port_send(averager_port(self), 0, message);
}

/* Takes over the fields. */
static json_t *exchange(reducer *self, const char *question, const char *answer, int64_t step, json_t *fields) {
    const char *split = json_get_text(fields, "split");
    say(self, message_new(question, step, json_incref(fields)));
    json_t *message = NULL;
    do {
        json_decref(message);
        message = stage_receive(self->stage, averager_port(self), NULL);
        CHECK(message);
        for (size_t i = 0; message_is(message, PORT_REDIALLED) && i < json_array_size(self->unanswered); i++)
            port_send(averager_port(self), 0, json_incref(json_array_get(self->unanswered, i)));
    } while (!message_is(message, answer) || message_step(message) != step ||
             (split && !text_equal(split, json_get_text(message, "split"))));
    json_decref(fields);
    json_array_clear(self->unanswered);
    averager_port(self)->peers[0].queued = 0;
    self->round++;
    return message;
}

static json_t *exchange_sums(reducer *self, const char *question, const char *answer, int64_t step, json_t *summary) {
    double start = clock_seconds();
    json_t *message = exchange(self, question, answer, step, summary);
    message_take(message, "{s{}}", "sums");
    self->waited_seconds += clock_seconds() - start;
    return message;
}

/* Returns once every trainer has come here, with the value of rank `giver` on host 0. */
static json_t *share(reducer *self, const char *value, int giver) {
    return exchange(self, "share", "shared", self->step, json_build("{ss* si}", "value", value, "giver", giver));
}

bool reducer_bridge_hosts(reducer *self, error *err) {
    stage *owner = self->stage;
    bridge *far = self->layout->bridge;
    if (!far)
        return true;
    const char *session, *key_path, *address;
    link_key key;
    int port_number;
    message_take(owner->hello, "{s{ss ss ss}}", "hosts", "session", &session, "key", &key_path, "address", &address);
    if (!link_key_read(key_path, &key, err) ||
        !bridge_listen(far, &key, path_format("%s.%d", session, owner->rank).text, address, &port_number, err))
        return false;
    json_t *answer = exchange(self, "share", "shared", 0, json_build("{si sb}", "value", port_number, "gathers", true));
    bool ok = true;
    for (int host = 0; ok && host < owner->hosts; host++) {
        const char *averager = json_string_value(json_array_get(stage_fact(owner, "endpoints"), (size_t)host));
        const json_t *port_there =
            json_array_get(json_object_get(answer, "values"), (size_t)host * owner->processes + owner->rank);
        if (!json_is_integer(port_there))
            message_reject(answer, "it needs `values`, with every trainer's");
        const file_path endpoint = path_format("%.*s:%d", (int)(strrchr(averager, ':') - averager), averager,
                                               (int)json_integer_value(port_there));
        ok = host == owner->host_rank || bridge_dial(far, host, endpoint.text, err);
    }
    json_decref(answer);
    return ok;
}

static void attend(void *context) {
    stage_attend(context);
}

/* Another host's death reaches NCCL before it reaches the supervisor, which can then roll all back. */
static _Noreturn void fail_in_nccl(const reducer *self, const error *cause) {
    if (self->stage->hosts > 1)
        die("%s", cause->text);
    stage_fail(self->stage, cause);
}

/* All trainers call it for each group; those that are not in it pass no place. */
static void join_nccl(reducer *self, const tensor_place *place, int giver) {
    stage *owner = self->stage;
    nccl_id id = {""};
    error err;
    stage_progress(owner, 0, "joining the NCCL group");
    if (place)
        self->nccl = nccl_new(self->engine->device, (nccl_settings){place->rank, place->size, self->shares_gpu,
                                                                    NCCL_PATIENCE_SECONDS, attend, owner});
    if (place && place->rank == 0 && !nccl_make_id(self->nccl, &id, &err))
        stage_fail(owner, &err);
    json_t *answer = share(self, id.text, giver);
    /* NCCL connects at its first sum. Here, with the gradient still zero, no peer can be late for it. */
    if (place && !(nccl_join(self->nccl, json_get_text(answer, "value"), &err) &&
                   (self->route == ROUTE_TEAM ? shards_queue_sums(&self->shards, self->nccl, &err)
                                              : nccl_sum(self->nccl, self->engine->gradient,
                                                         self->engine->model->parameters.flat_count, &err)) &&
                   nccl_wait(self->nccl, &err)))
        fail_in_nccl(self, &err);
    json_decref(answer);
}

static void tell_shard(void *context, json_t *fields) {
    reducer *self = context;
    say(self, message_new("shard", self->step, fields));
}

/* NCCL cannot reach what is offloaded. */
static void join_like_ranks(reducer *self) {
    stage *owner = self->stage;
    const bool by_nccl = self->teams_use_nccl && !self->layout->shape.sharding.offload;
    error err;
    self->shards = (shards){.tell = tell_shard, .context = self};
    if (!shards_prepare(&self->shards, self->engine, self->layout, by_nccl ? NULL : self->averager, &err))
        stage_fail(owner, &err);
    layout_await(self->layout); /* the ranks join in turn, so none may leave the first weights' gather queued */
    for (int rank = 0; by_nccl && rank < owner->processes; rank++)
        join_nccl(self, rank == owner->rank ? &(tensor_place){owner->host_rank, owner->hosts} : NULL, rank);
}

void reducer_join(reducer *self) {
    const stage *owner = self->stage;
    if (self->route == ROUTE_NCCL)
        join_nccl(self,
                  &(tensor_place){owner->host_rank * owner->processes + owner->rank, owner->hosts * owner->processes},
                  0);
    if (self->route == ROUTE_TEAM && owner->hosts > 1 && !owner->shards_across)
        join_like_ranks(self);
}

void reducer_leave(reducer *self) {
    error err;
    if (self->nccl && !nccl_free(self->nccl, &err))
        event_warn(self->stage, "%s", err.text);
    self->nccl = NULL;
    layout_close(self->layout);
}

static void announce(reducer *self, const parameter_group *group) {
    say(self, message_new("bucket", self->step,
                          json_build("{sI sI sI}", "first", group->flat_offset, "count", group->count, "extent",
                                     self->engine->model->parameters.flat_count)));
}

static void announce_copied(reducer *self, bool wait) {
    device *on = self->engine->device;
    for (; self->announced < self->pending.count; self->announced++) {
        const pending_bucket *next = &self->pending.items[self->announced];
        if (!on->gpu->mark_passed(on, next->copied, wait))
            return;
        on->gpu->mark_release(on, next->copied);
        announce(self, next->group);
    }
}

static void group_done(void *context, const parameter_group *group) {
    reducer *self = context;
    device *on = self->engine->device;
    error err;
    if (self->route == ROUTE_TEAM) {
        shards_send_before(&self->shards, group);
    } else if (self->route == ROUTE_NCCL) {
        if (!nccl_sum(self->nccl, self->engine->gradient + group->flat_offset, group->count, &err))
            fail_in_nccl(self, &err);
    } else if (on->gpu) {
        device_order(on, STREAM_MAIN, STREAM_REDUCE);
        device_fetch(on, STREAM_REDUCE, (float *)self->averager->memory.base + group->flat_offset,
                     self->engine->gradient + group->flat_offset, group->count * (int64_t)sizeof(float));
        PUSH(&self->pending, (pending_bucket){group, on->gpu->mark(on, STREAM_REDUCE)});
        announce_copied(self, false);
    } else {
        announce(self, group);
    }
}

const gradient_listener *reducer_begin(reducer *self, int64_t step) {
    self->step = step;
    self->pending.count = self->announced = 0;
    self->listener = (gradient_listener){group_done, self};
    layout_meet(self->layout);
    if (self->route == ROUTE_TEAM)
        return self->shards.averager && !self->engine->device->gpu ? &self->listener : NULL;
    return self->route == ROUTE_ALONE ? NULL : &self->listener;
}

static bool takes_norm(const reducer *self) {
    return (self->route != ROUTE_HOST || self->is_lone) && self->stage->rank == 0;
}

static void queue_square_sum(reducer *self) {
    device *on = self->engine->device;
    device_zero(on, self->square_sum, sizeof(double));
    LAUNCH(on, square_sum, self->engine->model->parameters.flat_count, self->engine->gradient, self->square_sum);
    device_fetch(on, STREAM_MAIN, self->fetched_square_sum, self->square_sum, sizeof(double));
}

static void await_nccl(reducer *self) {
    device *on = self->engine->device;
    gpu_mark *backward_done = on->gpu->mark(on, STREAM_MAIN);
    device_order(on, STREAM_REDUCE, STREAM_MAIN);
    gpu_mark *summed = on->gpu->mark(on, STREAM_MAIN);
    /* A peer that waits for its loader or the disk is slow, not stuck: the deadline starts once all have queued. */
    json_decref(share(self, NULL, 0));
    error err;
    if (!nccl_wait(self->nccl, &err))
        fail_in_nccl(self, &err);
    on->gpu->mark_passed(on, summed, true);
    self->waited_seconds += on->gpu->mark_seconds(on, backward_done, summed);
    on->gpu->mark_release(on, backward_done);
    on->gpu->mark_release(on, summed);
}

static void sum_over_hosts(reducer *self) {
    error err;
    if (self->nccl) {
        if (!shards_queue_sums(&self->shards, self->nccl, &err))
            fail_in_nccl(self, &err);
        await_nccl(self);
        return;
    }
    shards_send_rest(&self->shards);
    const double start = clock_seconds();
    json_decref(share(self, NULL, 0));
    self->waited_seconds += clock_seconds() - start;
    shards_take_sums(&self->shards);
}

/* After the wait each rank's planes hold its range of this host's sum, and nothing has read them yet. */
static void end_in_team(reducer *self) {
    layout_await(self->layout);
    if (self->stage->hosts > 1 && !self->stage->shards_across)
        sum_over_hosts(self);
    *self->fetched_square_sum = layout_sum(self->layout, parameters_square_sum(&self->engine->model->parameters));
}

void reducer_end(reducer *self) {
    if (self->route == ROUTE_TEAM) {
        end_in_team(self);
        return;
    }
    announce_copied(self, true);
    if (self->route == ROUTE_NCCL)
        await_nccl(self);
    if (takes_norm(self))
        queue_square_sum(self);
}

void reducer_take_sum(reducer *self) {
    device *on = self->engine->device;
    const float *sum = segment_view(&averager_port(self)->peers[0].memory, 0, gradient_bytes(self));
    if (!sum)
        protocol_broken("the averager's segment is smaller than the gradient's %" PRId64 " bytes",
                        gradient_bytes(self));
    if (on->gpu && !self->sum)
        on->gpu->pin(on, sum, gradient_bytes(self), true);
    self->sum = sum;
    if (on->gpu) /* the sum stays until the next bucket, which is copied after this in the same order */
        device_send(on, STREAM_MAIN, self->engine->gradient, sum, gradient_bytes(self));
}

json_t *reducer_verdict(reducer *self, json_t *summary, double clip) {
    if (!self->averager) {
        json_t *verdict = verdict_decide(summary, *self->fetched_square_sum, clip);
        json_decref(summary);
        return verdict;
    }
    json_object_set_new(summary, "clip", json_real(clip));
    if (takes_norm(self))
        json_object_set_new(summary, "square_sum", json_figure(*self->fetched_square_sum));
    json_t *verdict = exchange_sums(self, "summary", "verdict", self->step, summary);
    message_take(verdict, "{sb sF}", "apply", &(int){0}, "scale", &(double){0});
    if (self->route == ROUTE_HOST && !self->contributes)
        reducer_take_sum(self);
    return verdict;
}

json_t *reducer_total(reducer *self, int64_t step, const char *split, json_t *summary) {
    json_object_set_new(summary, "split", json_string(split));
    return self->averager ? exchange_sums(self, "tally", "total", step, summary) : summary;
}

json_t *reducer_order(reducer *self, int64_t step, json_t *question) {
    return exchange_sums(self, "next", "order", step, question);
}

const float *reducer_sum(const reducer *self) {
    return self->engine->device->gpu ? self->engine->gradient : self->sum;
}

const float *reducer_gradient(const reducer *self) {
    if (self->route == ROUTE_TEAM)
        return NULL;
    return self->route == ROUTE_HOST ? reducer_sum(self) : self->engine->gradient;
}
