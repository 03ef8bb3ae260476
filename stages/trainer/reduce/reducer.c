/* One step's all-reduce, by each route. */
#include "reducer.h"

#include "base/clock.h"

static void announce(reducer *self, const parameter_group *group) {
    averager_client_send(self->averager_client, "bucket", self->step,
                         json_build("{sI sI sI}", "first", group->flat_offset, "count", group->count, "extent",
                                    self->engine->model->parameters.flat_count));
}

static void announce_copied(reducer *self, bool wait) {
    device *on = self->engine->device;
    for (; self->announced < self->pending.count; self->announced++) {
        const pending_bucket *next = &self->pending.items[self->announced];
        if (!device_mark_passed(on, next->copied, wait))
            return;
        device_mark_release(on, next->copied);
        announce(self, next->group);
    }
}

static void group_done(void *context, const parameter_group *group) {
    reducer *self = context;
    device *on = self->engine->device;
    error err;
    if (self->route == ROUTE_PROCESS_GROUP) {
        shards_send_before(&self->shards, self->step, group);
    } else if (self->route == ROUTE_NCCL) {
        if (!nccl_all_reduce(self->nccl, self->engine->gradient + group->flat_offset, group->count, &err))
            reducer_fail_in_nccl(self, &err);
    } else if (on->traits.has_own_memory) {
        device_order(on, STREAM_MAIN, STREAM_REDUCE);
        device_fetch(on, STREAM_REDUCE, (float *)self->averager->memory.base + group->flat_offset,
                     self->engine->gradient + group->flat_offset, group->count * (int64_t)sizeof(float));
        PUSH(&self->pending, (pending_bucket){group, device_mark(on, STREAM_REDUCE)});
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
    if (self->route == ROUTE_PROCESS_GROUP)
        return self->shards.averager_client && !self->engine->device->traits.has_streams ? &self->listener : NULL;
    return self->route == ROUTE_ALONE ? NULL : &self->listener;
}

static bool takes_norm(const reducer *self) {
    return (self->route != ROUTE_HOST || self->norms_its_own) && self->stage->rank == 0;
}

static void queue_square_sum(reducer *self) {
    device *on = self->engine->device;
    device_zero(on, self->square_sum, sizeof(double));
    LAUNCH(on, square_sum, .count = self->engine->model->parameters.flat_count, .x = self->engine->gradient,
           .out = self->square_sum);
    device_fetch(on, STREAM_MAIN, self->fetched_square_sum, self->square_sum, sizeof(double));
}

static void await_nccl(reducer *self) {
    device *on = self->engine->device;
    stream_mark *backward_done = device_mark(on, STREAM_MAIN);
    device_order(on, STREAM_REDUCE, STREAM_MAIN);
    stream_mark *summed = device_mark(on, STREAM_MAIN);
    /* A rank that waits for its loader or the disk is slow, not stuck: the deadline starts once all are here. */
    json_decref(averager_client_share(self->averager_client, self->step, NULL, 0));
    error err;
    if (!nccl_wait(self->nccl, &err))
        reducer_fail_in_nccl(self, &err);
    device_mark_passed(on, summed, true);
    self->averager_client->waited_seconds += device_mark_seconds(on, backward_done, summed);
    device_mark_release(on, backward_done);
    device_mark_release(on, summed);
}

static void sum_over_hosts(reducer *self) {
    error err;
    if (self->nccl) {
        if (!shards_queue_sums(&self->shards, self->nccl, &err))
            reducer_fail_in_nccl(self, &err);
        await_nccl(self);
        return;
    }
    shards_send_rest(&self->shards, self->step);
    const double start = clock_seconds();
    json_decref(averager_client_share(self->averager_client, self->step, NULL, 0));
    self->averager_client->waited_seconds += clock_seconds() - start;
    shards_take_sums(&self->shards);
}

/* After layout_await, each rank's state slots hold its shard of this host's sum. */
static void end_in_process_group(reducer *self) {
    layout_await(self->layout);
    if (layout_has_other_copies(self->layout))
        sum_over_hosts(self);
    *self->fetched_square_sum = layout_sum(self->layout, parameters_square_sum(&self->engine->model->parameters));
}

void reducer_end(reducer *self) {
    if (self->route == ROUTE_PROCESS_GROUP) {
        end_in_process_group(self);
        return;
    }
    announce_copied(self, true);
    if (self->route == ROUTE_NCCL)
        await_nccl(self);
    if (takes_norm(self))
        queue_square_sum(self);
}

static const float *sum_on_device(const reducer *self) {
    return self->engine->device->traits.has_own_memory ? self->engine->gradient : self->sum;
}

const float *reducer_take_sum(reducer *self) {
    device *on = self->engine->device;
    const float *sum = segment_view(&averager_client_port(self->averager_client)->peers[0].memory, 0,
                                    engine_gradient_bytes(self->engine));
    if (!sum)
        protocol_broken("the averager's segment is smaller than the gradient's %" PRId64 " bytes",
                        engine_gradient_bytes(self->engine));
    if (!self->sum)
        device_pin(on, sum, engine_gradient_bytes(self->engine), true);
    self->sum = sum;
    /* The sum stays until the next bucket, which is copied after this in the same order. */
    if (on->traits.has_own_memory)
        device_send(on, STREAM_MAIN, self->engine->gradient, sum, engine_gradient_bytes(self->engine));
    return sum_on_device(self);
}

step_verdict reducer_verdict(reducer *self, step_summary own, step_votes votes, double clip) {
    if (!self->averager)
        return verdict_decide(own, votes, *self->fetched_square_sum, clip);
    const step_verdict verdict = averager_client_verdict(self->averager_client, self->step, own, votes,
                                                         takes_norm(self) ? self->fetched_square_sum : NULL, clip);
    if (self->route == ROUTE_HOST && !self->leaves_sum)
        reducer_take_sum(self);
    return verdict;
}

const float *reducer_gradient(const reducer *self) {
    if (self->route == ROUTE_PROCESS_GROUP)
        return NULL;
    return self->route == ROUTE_HOST ? sum_on_device(self) : self->engine->gradient;
}
