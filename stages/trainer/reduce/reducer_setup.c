/* Before the first step and after the last: choosing the route, and joining and leaving NCCL's groups. */
#include "reducer.h"
#include "wire/events.h"

/* This deadline applies only while every rank is known to have started the same work. */
static const double NCCL_PATIENCE_SECONDS = 300;

static bool averager_takes_figures(stage *owner) {
    const json_t *averaging = stage_fact(owner, "averaging");
    return json_get_flag(averaging, "shares") && !json_get_flag(averaging, "changes_gradients");
}

static bool nccl_is_possible(stage *owner, const placement *where, error *err) {
    figure version;
    if (!nccl_suits(where->device))
        return fail(err, ERR_INPUT, "NCCL needs GPUs, and this run is on the CPU");
    if (!averager_takes_figures(owner))
        return fail(err, ERR_INPUT, "this averager needs to see the gradients");
    return where->device->counting || nccl_find(&version, err);
}

static bool choose_route(reducer *self, reduce_route wanted, const placement *where, error *err) {
    stage *owner = self->stage;
    if (wanted == ROUTE_NCCL && !nccl_is_possible(owner, where, err)) {
        if (!stage_inherited(owner, "reduce"))
            return blame(err, "reduce");
        wanted = ROUTE_AUTO;
    }
    if (wanted == ROUTE_AUTO && owner->processes * owner->hosts == 1 &&
        !json_get_flag(stage_fact(owner, "averaging"), "changes_gradients"))
        return true;
    self->averager = stage_port(owner, "gradients");
    if (self->averager->peer_count == 0)
        return fail_key(err, "reduce", "needs an averager in the wiring");
    self->route = wanted;
    if (wanted == ROUTE_AUTO) {
        bool suits = nccl_suits(where->device) && !self->shares_gpu && owner->processes * owner->hosts > 1;
        self->route = suits && nccl_is_possible(owner, where, err) ? ROUTE_NCCL : ROUTE_HOST;
        if (suits && self->route == ROUTE_HOST && self->layout->is_lead)
            event_warn(owner, "the GPUs' gradients are summed on the host, which is slow: %s", err->text);
    }
    stage_resolve(owner, "reduce", self->route == ROUTE_NCCL ? "nccl" : "host");
    return true;
}

static bool is_on_one_machine(const stage *owner) {
    return owner->hosts == 1 || text_starts(json_get_text(json_object_get(owner->hello, "hosts"), "address"), "127.");
}

bool reducer_init(reducer *self, layout *laid_out, averager_client *averager, reduce_route wanted,
                  const placement *where, error *err) {
    *self = (reducer){laid_out->stage, laid_out, averager, ROUTE_ALONE, .shares_gpu = where->sharers > 1};
    const layout_shape *shape = &laid_out->shape;
    if (!choose_route(self, wanted, where, err))
        return false;
    averager->is_alone = self->route == ROUTE_ALONE;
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
    self->process_groups_use_nccl = self->route == ROUTE_NCCL;
    self->route = ROUTE_PROCESS_GROUP;
    return true;
}

bool reducer_prepare(reducer *self, engine *of, float **shared, error *err) {
    device *on = of->device;
    self->engine = of;
    self->square_sum = self->route == ROUTE_PROCESS_GROUP ? NULL : device_take(on, sizeof(double));
    self->fetched_square_sum = device_host_take(on, sizeof(double));
    *shared = NULL;
    if (self->route != ROUTE_HOST)
        return true;
    segment *own = &self->averager->memory;
    if (!segment_size(own, engine_gradient_bytes(self->engine), err) ||
        !segment_reserve(own, 0, engine_gradient_bytes(self->engine), err))
        return false;
    if (on->traits.has_own_memory)
        device_pin(on, own->base, own->bytes, false);
    else
        *shared = (float *)own->base;
    return true;
}

static void attend(void *context) {
    stage_attend(context);
}

/* NCCL notices another host's death before the supervisor does. Dying lets the supervisor roll all hosts back. */
void reducer_fail_in_nccl(const reducer *self, const error *cause) {
    if (self->stage->hosts > 1)
        die("%s", cause->text);
    stage_fail(self->stage, cause);
}

/* Every trainer calls it for each NCCL group. One that is not in the group passes NULL for `place`. */
static void join_nccl(reducer *self, const parallel_rank *place, int giver) {
    stage *owner = self->stage;
    nccl_id id = {""};
    error err;
    stage_progress(owner, 0, "joining the NCCL group");
    if (place)
        self->nccl = nccl_new(self->engine->device, (nccl_settings){place->rank, place->size, self->shares_gpu,
                                                                    NCCL_PATIENCE_SECONDS, attend, owner});
    if (place && place->rank == 0 && !nccl_make_id(self->nccl, &id, &err))
        stage_fail(owner, &err);
    json_t *answer = averager_client_share(self->averager_client, self->step, id.text, giver);
    /* NCCL connects at its first sum. Here, with the gradient still zero, no rank can be late for it. */
    if (place &&
        !(nccl_join(self->nccl, json_get_text(answer, "value"), &err) &&
          (self->route == ROUTE_PROCESS_GROUP ? shards_queue_sums(&self->shards, self->nccl, &err)
                                              : nccl_all_reduce(self->nccl, self->engine->gradient,
                                                                self->engine->model->parameters.flat_count, &err)) &&
          nccl_wait(self->nccl, &err)))
        reducer_fail_in_nccl(self, &err);
    json_decref(answer);
}

/* Connects each rank to the same rank on the other hosts: by NCCL, unless that cannot reach an offloaded shard. */
static void join_across_hosts(reducer *self) {
    stage *owner = self->stage;
    const bool by_nccl = self->process_groups_use_nccl && !self->layout->shape.sharding.offload;
    error err;
    if (!shards_prepare(&self->shards, self->engine, self->layout, by_nccl ? NULL : self->averager_client, &err))
        stage_fail(owner, &err);
    layout_await(self->layout); /* the ranks join in turn, so none may leave the first weights' gather queued */
    for (int rank = 0; by_nccl && rank < owner->processes; rank++)
        join_nccl(self, rank == owner->rank ? &(parallel_rank){owner->host_rank, owner->hosts} : NULL, rank);
}

void reducer_join(reducer *self) {
    const parallel_rank in_run = layout_replica_in_run(self->layout);
    if (self->route == ROUTE_NCCL)
        join_nccl(self, &in_run, 0);
    if (self->route == ROUTE_PROCESS_GROUP && layout_has_other_copies(self->layout))
        join_across_hosts(self);
}

void reducer_leave(reducer *self) {
    error err;
    if (self->nccl && !nccl_free(self->nccl, &err))
        event_warn(self->stage, "%s", err.text);
    self->nccl = NULL;
    layout_close(self->layout);
}
