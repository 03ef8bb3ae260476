#include "layout.h"

#include <math.h>
#include <unistd.h>

#include "base/file.h"
#include "parallel/bridge.h"

#define AT(field) OPTION_AT(layout_settings, field)
const option layout_options[] = {
    {"zero", AT(zero), .fallback = "0", .max = 3, .resume = RESUME_FREE,
     .help = "What the replicas share out: 1 the optimizer's state and master weights, 2 also the gradients, 3 also "
             "the weights."},
    {"tensor_parallel", AT(tensor_parallel), .fallback = "1", .min = 1, .max = 128, .resume = RESUME_FREE,
     .help = "Processes of each replica, which split its attention heads, MLP and vocabulary."},
    {"recompute", AT(recompute), .fallback = "auto", .choices = "false|true|auto", .clears = "recompute_layers",
     .resume = RESUME_FREE, .training_only = true,
     .help = "Keep only each layer's input, and run the layer again for backward. auto does so for as few layers as "
             "make the run fit."},
    {"recompute_layers", AT(recompute_layers), .fallback = "all", .min = 1, .word = "all", .resume = RESUME_FREE,
     .training_only = true, .help = "How many layers, from the first on, take recompute = true."},
    {"chunk_tokens", AT(chunk_tokens), .fallback = "auto", .word = "auto", .resume = RESUME_FREE,
     .help = "The most tokens that an MLP or the head takes at a time; 0 is no limit. auto is as many as fit, and 0 "
             "with recompute = false."},
    {"offload", AT(offload), .fallback = "auto", .choices = "none|optimizer|all|auto", .clears = "offload_blocks",
     .resume = RESUME_FREE,
     .help = "What lies in the host's memory: master weights and the optimizer's state, which are then updated there; "
             "all state, brought in block by block; or the least that makes the run fit."},
    {"offload_blocks", AT(offload_blocks), .fallback = "all", .min = 1, .word = "all", .resume = RESUME_FREE,
     .help = "How many blocks, from the embedding on, take offload = optimizer or all. The others take the level "
             "below."},
    {"offload_inputs", AT(offload_inputs), .fallback = "auto", .word = "auto", .resume = RESUME_FREE,
     .training_only = true,
     .help = "How many recomputed layers keep their input in the host's memory until backward. auto is as few as make "
             "the run fit, and 0 with offload = none."},
    {"offload_embedding", AT(offload_embedding), .fallback = "auto", .choices = "none|host|files|auto",
     .resume = RESUME_FREE,
     .help = "Leaves a frozen embedding in the host's memory, or in the model's files, and brings only a pass's rows. "
             "auto does so if that helps the run fit, but not with offload = none."},
    {"device_memory", AT(device_memory), .resume = RESUME_FREE, .per_host = true, .local = true,
     .help = "The most memory that each process may take on its device, such as 12G. `check` plans for a device of "
             "this size."},
    {0},
};

const char *layout_offload_name(offload_level level) {
    static const char *const names[] = {"none", "optimizer", "all"};
    return names[level];
}

bool layout_check(layout_settings *settings, error *err) {
    if (settings->device_memory && !size_parse(settings->device_memory, &settings->limit_bytes))
        return fail_key(err, "device_memory", "must be a size above 0, such as 12G, 512M or a number of bytes");
    if (settings->offload_blocks != OPTION_UNSET &&
        (settings->offload == OFFLOAD_NONE || settings->offload == OFFLOAD_AUTO))
        return fail_key(err, "offload_blocks", "belongs to offload = optimizer or all");
    if (settings->recompute_layers != OPTION_UNSET && settings->recompute != RECOMPUTE_TRUE)
        return fail_key(err, "recompute_layers", "belongs to recompute = true");
    return true;
}

bool layout_sums_itself(const layout_shape *shape) {
    const sharding *s = &shape->sharding;
    return s->offload != OFFLOAD_NONE || shape->tensor.size > 1 || (s->zero > 0 && s->replica.size > 1);
}

layout_shape layout_across(layout_shape shape) {
    shape.across = true;
    shape.sharding.replica.rank *= shape.hosts; /* as process_group_nest has them */
    shape.sharding.replica.size *= shape.hosts;
    return shape;
}

json_t *layout_describe(const layout_shape *shape) {
    return json_build("{si si ss sb so*}", "tensor_parallel", shape->tensor.size, "zero", shape->sharding.zero,
                      "offload", layout_offload_name(shape->sharding.offload), "recompute",
                      shape->savings.recomputed_layers > 0, "shard_across_hosts", shape->across ? json_true() : NULL);
}

static void attend(void *context, int awaited) {
    const rank_names *ranks = context;
    stage *owner = ranks->layout->stage;
    stage_waits_for(owner, awaited < 0 ? NULL : ranks->layout->names.items[ranks->first + awaited * ranks->stride]);
    stage_attend(owner);
    if (owner->finishing) /* the run is over, and the others may be gone */
        _exit(0);
    if (owner->on_wait && awaited >= 0)
        owner->on_wait(owner->wait_context);
}

/* Otherwise one process group serves as two. */
static bool is_grid(const layout *self) {
    return self->replica.size > 1 && self->shape.tensor.size > 1;
}

/* The `index`th of the process groups of this size that lie from `shared` on. */
static process_group *join(layout *self, device *on, rank_names *ranks, parallel_rank place, char *shared, int index) {
    ranks->layout = self;
    PUSH(&self->process_groups,
         process_group_new(
             on, (process_group_settings){place.rank, place.size,
                                          shared ? shared + index * process_group_shared_bytes(place.size) : NULL,
                                          attend, .context = ranks}));
    return self->process_groups.items[self->process_groups.count - 1];
}

static bool open_process_groups(layout *self, device *on, error *err) {
    stage *owner = self->stage;
    const parallel_rank replica = self->replica, part = self->shape.tensor;
    const int64_t each_bytes = round_up(process_group_shared_bytes(owner->processes), 4096);
    self->process_group_bytes = is_grid(self) ? 3 * each_bytes : each_bytes;
    if (!on->counting && !(segment_size(&owner->common, self->process_group_bytes, err) &&
                           segment_reserve(&owner->common, 0, self->process_group_bytes, err)))
        return false;
    for (int rank = 0; rank < owner->processes; rank++)
        PUSH(&self->names, text_format("%.*s.%d", (int)strcspn(owner->name, "."), owner->name, rank));
    char *shared = on->counting ? NULL : owner->common.base;
    self->rank_names[0] = (rank_names){.stride = 1};
    self->everyone = join(self, on, &self->rank_names[0], (parallel_rank){owner->rank, owner->processes}, shared, 0);
    self->all_trainers = self->here = self->everyone;
    if (!is_grid(self)) {
        *(part.size > 1 ? &self->tensor_group : &self->replicas) = self->everyone;
        return true;
    }
    self->rank_names[1] = (rank_names){.first = part.rank, part.size};
    self->rank_names[2] = (rank_names){.first = replica.rank * part.size, 1};
    self->replicas = join(self, on, &self->rank_names[1], replica, shared ? shared + each_bytes : NULL, part.rank);
    self->tensor_group =
        join(self, on, &self->rank_names[2], part, shared ? shared + 2 * each_bytes : NULL, replica.rank);
    return true;
}

static process_group *nest(layout *self, process_group *near, process_group *far) {
    PUSH(&self->nests, process_group_nest(near, far));
    return self->nests.items[self->nests.count - 1];
}

static void extend_process_groups(layout *self, device *on) {
    const stage *owner = self->stage;
    self->rank_names[3] = (rank_names){self, (int)self->names.count, 1};
    for (int host = 0; host < owner->hosts; host++)
        PUSH(&self->names, text_format("host %d", host));
    process_group_settings settings = {owner->host_rank, owner->hosts, NULL, attend, &self->rank_names[3], NULL};
    settings.bridge = self->bridge = bridge_new(settings);
    process_group *far = process_group_new(on, settings);
    PUSH(&self->process_groups, far);
    self->all_trainers = nest(self, self->here, far);
    if (self->shape.across) {
        self->everyone = self->all_trainers;
        self->replicas = nest(self, self->replicas, far);
    }
}

bool layout_open(layout *self, stage *owner, const layout_settings *settings, device *on, bool tracks, error *err) {
    const int width = (int)settings->tensor_parallel;
    const sharding state = {{owner->rank / width, owner->processes / width},
                            (int)settings->zero,
                            settings->offload == OFFLOAD_AUTO ? OFFLOAD_NONE : (offload_level)settings->offload,
                            MAX(settings->offload_blocks, 0)};
    *self = (layout){owner,
                     {state, {owner->rank % width, width}, .hosts = owner->hosts},
                     .replica = state.replica,
                     .is_lead = owner->rank == 0 && owner->host_rank == 0,
                     .tracks = tracks};
    if (owner->shards_across && settings->zero == 0)
        return fail_key(err, "run.shard_across_hosts", "needs trainer.zero, which says what is shared out");
    if (owner->shards_across) {
        self->shape = layout_across(self->shape);
        self->shape.sharding.replica.rank += owner->host_rank;
    }
    /* GPUs differ in their free memory, so their trainers must agree on a plan. */
    if (owner->processes > 1 && (on->gpu || tracks || layout_sums_itself(&self->shape)) &&
        !open_process_groups(self, on, err))
        return false;
    if (owner->hosts > 1 && (tracks || self->shape.across) && stage_command_is(owner, "run"))
        extend_process_groups(self, on);
    return true;
}

bool layout_settle(layout *self, const layout_shape *chosen, device *on, error *err) {
    self->shape = *chosen;
    if (layout_sums_itself(&self->shape))
        return self->here || self->stage->processes == 1 || open_process_groups(self, on, err);
    if (self->tracks)
        self->everyone = self->replicas = NULL;
    else
        layout_close(self);
    return true;
}

bool layout_bridge_hosts(layout *self, averager_client *averagers, error *err) {
    stage *owner = self->stage;
    bridge *far = self->bridge;
    if (!far)
        return true;
    const char *session, *key_path, *address;
    link_key key;
    int port_number;
    message_take(owner->hello, "{s{ss ss ss}}", "hosts", "session", &session, "key", &key_path, "address", &address);
    if (!link_key_read(key_path, &key, err) ||
        !bridge_listen(far, &key, path_format("%s.%d", session, owner->rank).text, address, &port_number, err))
        return false;
    json_t *answer = averager_client_ask(averagers, "share", "shared", 0,
                                         json_build("{si sb}", "value", port_number, "gathers", true));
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

bool layout_use_nccl(layout *self, bool shares_gpu, error *err) {
    return process_group_use_nccl(self->replicas, shares_gpu, err) &&
           process_group_use_nccl(self->tensor_group, shares_gpu, err);
}

void layout_close(layout *self) {
    EACH (each, &self->nests)
        process_group_free(*each);
    EACH (each, &self->process_groups)
        process_group_free(*each);
    bridge_free(self->bridge);
    self->nests.count = self->process_groups.count = 0;
    self->bridge = NULL;
    self->here = self->everyone = self->all_trainers = self->replicas = self->tensor_group = NULL;
}

void layout_meet(layout *self) {
    layout_sum_bits(self, 0);
}

double layout_sum(layout *self, double term) {
    double terms[process_group_size(self->everyone)], sum = 0;
    all_gather_host(self->everyone, &term, terms, sizeof term);
    for (int rank = 0; rank < process_group_size(self->everyone); rank++)
        sum += terms[rank];
    return sum;
}

uint64_t layout_sum_bits(layout *self, uint64_t term) {
    uint64_t terms[process_group_size(self->everyone)], sum = 0;
    all_gather_host(self->everyone, &term, terms, sizeof term);
    for (int rank = 0; rank < process_group_size(self->everyone); rank++)
        sum += terms[rank];
    return sum;
}

int64_t layout_greatest(layout *self, int64_t value) {
    int64_t values[process_group_size(self->here)];
    all_gather_host(self->here, &value, values, sizeof value);
    for (int rank = 0; rank < process_group_size(self->here); rank++)
        value = MAX(value, values[rank]);
    return value;
}

void layout_await(layout *self) {
    layout_meet(self); /* a rank that is late is slow, not stuck: the deadline starts once all have queued */
    process_group_wait(self->replicas);
    process_group_wait(self->tensor_group);
}

double layout_take_waited_seconds(layout *self) {
    const double before = self->waited_seconds;
    self->waited_seconds = 0;
    EACH (each, &self->process_groups)
        self->waited_seconds += process_group_waited_seconds(*each);
    return self->waited_seconds - before;
}
