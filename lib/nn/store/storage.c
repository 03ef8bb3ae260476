/* Where each flat buffer's arrays lie. */
#include "nn/store/parameters.h"

enum { ALIGNED_ELEMENTS = 128 };

static int64_t padded_elements(const parameter *self) {
    return round_up(self->columns ? parameter_padded_rows(self) * self->columns : self->rows, ALIGNED_ELEMENTS);
}

static device *host_of(parameter_store *store) {
    const device_settings *like = &store->device->settings;
    const device_settings settings = {"auto", MAX(like->threads, 1), .precision = like->precision};
    error err;
    if (!store->host && store->device->counting)
        store->host = device_open_counting(settings);
    CHECK(store->host || device_open(settings, &store->host, &err));
    return store->host;
}

/* A shard that nobody else needs, and that lies on the device anyway, is used where it is. */
static void settle_group(parameter_store *store, parameter_group *group) {
    const int zero = store->sharding.zero;
    if (group->frozen && group->offload == OFFLOAD_OPTIMIZER)
        group->offload = OFFLOAD_NONE;
    const bool leaves = group->offload == OFFLOAD_ALL;
    group->sharded = !group->tracked && store->sharding.replica.size > 1 && zero >= (group->frozen && !leaves ? 3 : 1);
    group->streams_values = !group->stays && (leaves || (group->sharded && zero == 3));
    group->streams_gradient =
        !group->stays && !group->frozen && (leaves || (zero >= 2 && (group->sharded || group->offload)));
    group->owner_device = group->offload ? host_of(store) : store->device;
}

static flat_buffer *flat_buffer_for(const parameter_store *store, const parameter *p) {
    parameter_group *group = p->group;
    const bool of_matrices = p->columns > 0, split = p->split.axis != SPLIT_NONE;
    EACH_FLAT_BUFFER (each, group)
        if (each->of_matrices == of_matrices && each->split == split)
            return each;
    const dtype precision = store->device->settings.precision.matrices;
    const dtype matrix_type = group->frozen && precision == DTYPE_F32 ? store->frozen.type : precision;
    group->flat_buffers[group->flat_buffer_count] =
        (flat_buffer){group, of_matrices, split, .type = of_matrices ? matrix_type : DTYPE_F32};
    return &group->flat_buffers[group->flat_buffer_count++];
}

static void form_flat_buffers(parameter_store *store, parameter_group *group) {
    const parallel_rank replica = store->sharding.replica;
    EACH (member, &group->members) {
        parameter *p = *member;
        p->flat_buffer = flat_buffer_for(store, p);
        p->type = p->flat_buffer->type;
        p->offset = p->flat_buffer->count;
        p->flat_buffer->count += group->absent ? 0 : padded_elements(p);
    }
    group->flat_offset = store->flat_count;
    EACH_FLAT_BUFFER (each, group) {
        each->used = each->count;
        if (!group->frozen || group->sharded)
            each->count = round_up(each->count, ALIGNED_ELEMENTS * (int64_t)MAX(replica.size, 1));
        each->held = group->sharded ? (element_range){rank_first(replica, each->count), each->count / replica.size}
                                    : (element_range){0, each->count};
        each->flat_offset = store->flat_count;
        store->flat_count += group->frozen || group->streams_gradient ? 0 : each->count;
    }
    group->count = store->flat_count - group->flat_offset;
}

/* Arrays are cut from one block of each kind: a first pass measures the blocks, and a second places the arrays. */
typedef enum { ON_DEVICE, ON_HOST, ON_HOST_PINNED, BLOCK_KINDS } block_kind;

typedef struct {
    char *start;
    int64_t bytes;
} block_cursor;

typedef struct {
    parameter_store *store;
    bool frozen; /* which groups */
    state_slot which;
    block_cursor blocks[BLOCK_KINDS];
} cutting;

static void *cut(cutting *from, block_kind kind, dtype type, int64_t count) {
    block_cursor *block = &from->blocks[kind];
    char *start = block->start ? block->start + block->bytes : NULL;
    block->bytes += dtype_bytes(type, count);
    return start;
}

/* The range that this rank holds, on the owner device. What `travels` is copied to or from the device. */
static void *cut_held(cutting *from, const flat_buffer *b, dtype type, bool travels) {
    return cut(from, !b->group->offload ? ON_DEVICE : travels ? ON_HOST_PINNED : ON_HOST, type, b->held.count);
}

static void *held_part(const flat_buffer *b, void *whole, dtype type) {
    return whole ? dtype_at(type, whole, b->held.first) : NULL;
}

static void cut_weights(cutting *from, flat_buffer *b) {
    const parameter_group *group = b->group;
    b->values = group->streams_values ? NULL : cut(from, ON_DEVICE, b->type, b->count);
    b->stored = group->streams_values
                    ? cut(from, flat_buffer_is_stored_on_host(b) ? ON_HOST_PINNED : ON_DEVICE, b->type, b->held.count)
                    : held_part(b, b->values, b->type);
    void *updated = group->offload && !flat_buffer_is_stored_on_host(b) ? cut_held(from, b, b->type, true) : b->stored;
    const bool is_master = !group->frozen && b->type == DTYPE_F32;
    b->rounded = is_master ? NULL : updated;
    if (!group->frozen || group->tracked)
        b->state_slots[SLOT_WEIGHTS] = b->type == DTYPE_F32 ? updated : cut_held(from, b, DTYPE_F32, false);
}

static void cut_state_slot(cutting *from, flat_buffer *b) {
    const bool whole = from->which == SLOT_GRADIENT && !b->group->streams_gradient;
    if (whole)
        b->gradient = cut(from, ON_DEVICE, DTYPE_F32, b->count);
    b->state_slots[from->which] = whole && !b->group->offload
                                      ? held_part(b, b->gradient, DTYPE_F32)
                                      : cut_held(from, b, DTYPE_F32, from->which == SLOT_GRADIENT);
}

static void cut_all(cutting *from) {
    EACH (group, &from->store->groups)
        EACH_FLAT_BUFFER (each, *group)
            if (((*group)->frozen && !((*group)->tracked && from->which == SLOT_WEIGHTS)) == from->frozen)
                (from->which == SLOT_WEIGHTS ? cut_weights : cut_state_slot)(from, each);
}

static char *take_zeros(parameter_store *store, block_kind kind, int64_t bytes) {
    device *on = kind == ON_DEVICE ? store->device : store->host;
    const bool pins = kind == ON_HOST_PINNED && device_is_asynchronous(store->device);
    char *block = pins ? device_adopt(on, device_host_take(store->device, bytes), bytes) : device_take(on, bytes);
    if (pins)
        PUSH(&store->pinned, block);
    device_zero(on, block, bytes);
    return block;
}

/* Returns the block on the device, which is `shared` if that is given. */
static block_cursor place_arrays(parameter_store *store, bool frozen, state_slot which, void *shared) {
    cutting measured = {store, frozen, .which = which}, placed = measured;
    cut_all(&measured);
    for (block_kind kind = 0; kind < BLOCK_KINDS; kind++) {
        const int64_t bytes = measured.blocks[kind].bytes;
        if (bytes)
            placed.blocks[kind].start = kind == ON_DEVICE && shared ? device_adopt(store->device, shared, bytes)
                                                                    : take_zeros(store, kind, bytes);
    }
    cut_all(&placed);
    return placed.blocks[ON_DEVICE];
}

void parameters_place(parameter_store *store, frozen_home frozen) {
    store->frozen = frozen;
    EACH (group, &store->groups) {
        settle_group(store, *group);
        form_flat_buffers(store, *group);
    }
    place_arrays(store, false, SLOT_WEIGHTS, NULL);
    store->frozen_bytes = place_arrays(store, true, SLOT_WEIGHTS, frozen.shared).bytes;
}

float *parameters_allocate(parameter_store *store, state_slot which, float *flat) {
    const block_cursor block = place_arrays(store, false, which, flat);
    if (flat) /* it may hold an earlier process's */
        device_zero(store->device, flat, block.bytes);
    return (float *)block.start;
}

void parameters_clear_gradient(parameter_store *store) {
    EACH (group, &store->groups) {
        EACH_FLAT_BUFFER (each, *group)
            each->accumulated = false;
        if ((*group)->count)
            device_zero(store->device, (*group)->flat_buffers[0].gradient, (*group)->count * (int64_t)sizeof(float));
    }
}
