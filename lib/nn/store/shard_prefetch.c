#include "nn/store/shard_prefetch.h"

static const device_stream SIDE = STREAM_REDUCE;

/* Visits are numbered from 0. The last block is visited only once, since it forms its gradients on the way forward. */
typedef int64_t visit;
enum { NO_VISIT = -1 };

struct shard_prefetch {
    device *on;
    const block_list *blocks;
    process_group *replicas;
    /* Indexed by whether the pass trains: whether anything enters the window, and whether that involves the replicas.
     */
    bool streams[2], exchanges[2];
    char *window;
    int64_t window_bytes;

    /* The pass under way. */
    bool trains, last;
    visit current;
};

static visit turning_point(const shard_prefetch *self) {
    return (visit)self->blocks->count - 1;
}

static size_t index_of(const shard_prefetch *self, visit at) {
    return (size_t)(at <= turning_point(self) ? at : 2 * turning_point(self) - at);
}

/* Backward ends at the first block in which something trains. */
static visit visit_count(const shard_prefetch *self) {
    for (size_t index = 0; self->trains && index < self->blocks->count; index++)
        EACH_GROUP (group, &self->blocks->items[index])
            if (!(*group)->frozen)
                return 2 * turning_point(self) - (visit)index + 1;
    return turning_point(self) + 1;
}

static block *block_of(const shard_prefetch *self, visit at) {
    return &self->blocks->items[index_of(self, at)];
}

static bool needs_values(const shard_prefetch *self, visit at, const parameter_group *group) {
    return group->streams_values && (at <= turning_point(self) || !block_of(self, at)->only_looks_up);
}

static bool makes_gradients(const shard_prefetch *self, visit at) {
    return self->trains && at >= turning_point(self);
}

static bool needs_gradient(const shard_prefetch *self, visit at, const parameter_group *group) {
    return group->streams_gradient && makes_gradients(self, at);
}

static int64_t visit_bytes(const shard_prefetch *self, visit at) {
    int64_t bytes = 0;
    EACH_GROUP (group, block_of(self, at))
        EACH_FLAT_BUFFER (each, *group)
            bytes += needs_values(self, at, *group) * aligned_bytes(each->type, each->count) +
                     needs_gradient(self, at, *group) * aligned_bytes(DTYPE_F32, each->count);
    return bytes;
}

static int64_t measure_window(const shard_prefetch *self) {
    int64_t most = 0, before = 0;
    for (visit at = 0, end = visit_count(self); at < end; at++) {
        const int64_t bytes = visit_bytes(self, at);
        most = MAX(most, bytes + (self->on->traits.has_streams ? before : 0));
        before = bytes;
    }
    return most;
}

shard_prefetch *shard_prefetch_new(parameter_store *store, const block_list *blocks, process_group *replicas,
                                   bool trains) {
    if (!replicas && !store->host)
        return NULL;
    shard_prefetch *self = NEW(shard_prefetch);
    *self = (shard_prefetch){store->device, blocks, replicas, .trains = trains};
    EACH (each, &store->groups) {
        const parameter_group *group = *each;
        CHECK(replicas || !group->sharded);
        for (int training = 0; training < 2; training++) {
            const bool streams = group->streams_values || (training && group->streams_gradient);
            self->streams[training] |= streams;
            self->exchanges[training] |= streams && group->sharded;
        }
    }
    self->window_bytes = measure_window(self);
    self->window = self->window_bytes ? device_take(self->on, self->window_bytes) : NULL;
    return self;
}

void shard_prefetch_free(shard_prefetch *self) {
    free(self);
}

bool shard_prefetch_begin_pass(shard_prefetch *self, bool trains, bool has_more) {
    if (!self)
        return !has_more;
    if (self->exchanges[trains]) {
        bool of_each[process_group_size(self->replicas)];
        all_gather_host(self->replicas, &has_more, of_each, sizeof has_more);
        for (int rank = 0; rank < process_group_size(self->replicas); rank++)
            has_more |= of_each[rank];
    }
    self->trains = trains;
    self->last = !has_more;
    self->current = NO_VISIT;
    return self->last;
}

bool shard_prefetch_is_busy(const shard_prefetch *self) {
    return self && (self->streams[self->trains] || (self->trains && self->last));
}

static void *held_values(const flat_buffer *flat) {
    return dtype_at(flat->type, flat->values, flat->held.first);
}

static void bring_values(shard_prefetch *self, const flat_buffer *flat) {
    const int64_t bytes = dtype_bytes(flat->type, flat->held.count);
    if (flat_buffer_is_stored_on_host(flat))
        device_send(self->on, SIDE, held_values(flat), flat->stored, bytes);
    if (flat->group->sharded)
        all_gather(self->replicas, SIDE, flat_buffer_is_stored_on_host(flat) ? held_values(flat) : flat->stored,
                   flat->values, bytes);
}

/* The gradient starts from what this rank has accumulated, so the sum over the replicas can simply replace that. */
static void bring_gradient(shard_prefetch *self, const flat_buffer *flat) {
    const int64_t unit = sizeof(float), first = flat->held.first,
                  end = flat->accumulated ? first + flat->held.count : first;
    device_zero_on(self->on, SIDE, flat->gradient, first * unit);
    device_zero_on(self->on, SIDE, flat->gradient + end, (flat->count - end) * unit);
    if (flat->accumulated)
        (flat->group->offload ? device_send : device_copy)(self->on, SIDE, flat->gradient + first,
                                                           flat->slots[SLOT_GRADIENT], flat->held.count * unit);
}

/* With streams, visits take the two ends of the window in turn. */
static void bring(shard_prefetch *self, visit at) {
    const bool at_end = self->on->traits.has_streams && at % 2;
    char *next = self->window + (at_end ? self->window_bytes - visit_bytes(self, at) : 0);
    EACH_GROUP (group, block_of(self, at)) {
        EACH_FLAT_BUFFER (each, *group) {
            if (needs_values(self, at, *group)) {
                each->values = next;
                next += aligned_bytes(each->type, each->count);
                bring_values(self, each);
            }
            if (needs_gradient(self, at, *group)) {
                each->gradient = (float *)next;
                next += aligned_bytes(DTYPE_F32, each->count);
                bring_gradient(self, each);
            }
        }
    }
}

static void send_gradient(shard_prefetch *self, flat_buffer *flat, bool complete) {
    const parameter_group *group = flat->group;
    float *held = flat->gradient + flat->held.first, *kept = flat->slots[SLOT_GRADIENT];
    if (group->sharded) {
        reduce_scatter(self->replicas, SIDE, flat->gradient, group->offload ? held : kept, flat->held.count);
    } else if (self->replicas && complete) {
        const int64_t share = flat->count / process_group_size(self->replicas);
        float *own = flat->gradient + process_group_rank(self->replicas) * share;
        reduce_scatter(self->replicas, SIDE, flat->gradient, own, share);
        all_gather(self->replicas, SIDE, own, flat->gradient, share * (int64_t)sizeof(float));
    }
    if (group->offload)
        device_fetch(self->on, SIDE, kept, held, flat->held.count * (int64_t)sizeof(float));
    flat->accumulated = !complete;
}

static void leave(shard_prefetch *self, visit at) {
    EACH_GROUP (each, block_of(self, at)) {
        parameter_group *group = *each;
        const bool complete = self->last && group->first_user == index_of(self, at);
        EACH_FLAT_BUFFER (flat, group) {
            if (makes_gradients(self, at) && !group->frozen && (group->streams_gradient || complete))
                send_gradient(self, flat, complete);
            flat->values = group->streams_values ? NULL : flat->values;
            flat->gradient = group->streams_gradient ? NULL : flat->gradient;
        }
    }
}

void shard_prefetch_visit(shard_prefetch *self, size_t index, bool backward) {
    if (!shard_prefetch_is_busy(self))
        return;
    const visit at = backward ? 2 * turning_point(self) - (visit)index : (visit)index, end = visit_count(self);
    if (at == self->current || at >= end)
        return;
    CHECK(at == self->current + 1);
    device *on = self->on;
    if (on->traits.has_streams && at == 0) {
        device_order(on, STREAM_MAIN, SIDE);
        bring(self, at);
    }
    /* In this order the block waits for its own weights, and not for what is queued below. */
    if (visit_bytes(self, at))
        device_order(on, SIDE, STREAM_MAIN);
    device_order(on, STREAM_MAIN, SIDE);
    if (at > 0)
        leave(self, self->current);
    const visit wanted = on->traits.has_streams ? at + 1 : at; /* the next weights arrive while this block computes */
    if (wanted < end)
        bring(self, wanted);
    self->current = at;
}

void shard_prefetch_end_pass(shard_prefetch *self) {
    if (!shard_prefetch_is_busy(self))
        return;
    device_order(self->on, STREAM_MAIN, SIDE);
    leave(self, self->current);
    if (self->last)
        device_order(self->on, SIDE, STREAM_MAIN);
}

void shard_prefetch_publish(shard_prefetch *self, parameter_group *group) {
    if (!self || group->frozen)
        return;
    device_order(self->on, STREAM_MAIN, SIDE);
    EACH_FLAT_BUFFER (flat, group) {
        const int64_t bytes = dtype_bytes(flat->type, flat->held.count);
        if (group->offload && !flat_buffer_is_stored_on_host(flat))
            device_send(self->on, SIDE, flat->stored, flat->rounded ? flat->rounded : flat->slots[SLOT_WEIGHTS], bytes);
        if (group->sharded && !group->streams_values)
            all_gather(self->replicas, SIDE, flat->stored, flat->values, bytes);
    }
}

void shard_prefetch_end_publish(shard_prefetch *self) {
    if (self)
        device_order(self->on, SIDE, STREAM_MAIN);
}
