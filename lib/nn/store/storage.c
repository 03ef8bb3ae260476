/* Where each flat buffer's arrays lie. */
#include "nn/store/parameters.h"
#include "nn/store/quantized_state.h"

/* Parameters start at whole blocks of their type, and shards also at whole blocks of an optimizer's state. */
enum { ALIGNED_ELEMENTS = 128, SHARD_ELEMENTS = 256 };

static int64_t aligned_elements(dtype type, bool of_shard) {
    return MAX(of_shard ? SHARD_ELEMENTS : ALIGNED_ELEMENTS, dtype_block_elements(type));
}

static int64_t padded_elements(const parameter *self) {
    return round_up(self->columns ? parameter_padded_rows(self) * self->columns : self->rows,
                    aligned_elements(self->type, false));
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

/* Each process has all of its piece, and nothing of it streams. */
static void settle_host_table(parameter_store *store, parameter_group *group) {
    group->absent |= group->table_home == TABLE_IN_FILES;
    group->offload = group->absent ? OFFLOAD_NONE : OFFLOAD_ALL;
    group->owner_device = group->offload ? host_of(store) : store->device;
}

/* Decides whether a group is sharded, what of it streams, and which device owns it. */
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

static dtype type_of_values(const parameter_store *store, const parameter *p) {
    const dtype usual = store->device->settings.precision.matrices, stored = store->frozen.type;
    if (p->role == ROLE_VECTOR || p->role == ROLE_BUFFER)
        return DTYPE_F32;
    if (!p->group->frozen)
        return usual;
    if (p->is_quantized)
        return dtype_is_float(p->type) ? usual : p->type;
    if (dtype_is_float(stored))
        return usual == DTYPE_F32 ? stored : usual;
    return p->role == ROLE_MATRIX && dtype_is_whole_blocks(stored, p->columns) ? stored : usual;
}

static flat_buffer *flat_buffer_for(const parameter *p) {
    parameter_group *group = p->group;
    const bool split = p->split.axis != SPLIT_NONE;
    EACH_FLAT_BUFFER (each, group)
        if (each->role == p->role && each->split == split && each->type == p->type)
            return each;
    CHECK(group->flat_buffer_count < (int)COUNT(group->flat_buffers));
    group->flat_buffers[group->flat_buffer_count] =
        (flat_buffer){.group = group, .role = p->role, .split = split, .type = p->type};
    return &group->flat_buffers[group->flat_buffer_count++];
}

static void form_flat_buffers(parameter_store *store, parameter_group *group) {
    const parallel_rank replica = store->sharding.replica;
    EACH (member, &group->members) {
        parameter *p = *member;
        p->type = type_of_values(store, p);
        p->flat_buffer = flat_buffer_for(p);
        p->offset = p->flat_buffer->count;
        p->flat_buffer->count += group->absent ? 0 : padded_elements(p);
    }
    group->flat_offset = store->flat_count;
    EACH_FLAT_BUFFER (each, group) {
        each->used = each->count;
        if (!group->frozen || group->sharded)
            each->count = round_up(each->count, aligned_elements(each->type, group->sharded) * MAX(replica.size, 1));
        each->held = group->sharded ? (element_range){rank_first(replica, each->count), each->count / replica.size}
                                    : (element_range){0, each->count};
        each->flat_offset = store->flat_count;
        store->flat_count += group->frozen || group->streams_gradient ? 0 : each->count;
    }
    group->count = store->flat_count - group->flat_offset;
}

/* Arrays are cut from one allocation in each kind of memory. A first pass measures the allocations, and a second pass
 * places the arrays. */
typedef enum { ON_DEVICE, ON_HOST, ON_HOST_PINNED, MEMORY_KINDS } memory_kind;

typedef struct {
    char *start;
    int64_t bytes;
} allocation;

typedef struct {
    parameter_store *store;
    bool frozen; /* places the frozen groups, or else the others */
    state_slot which;
    allocation allocations[MEMORY_KINDS];
} cutting;

static void *cut(cutting *from, memory_kind kind, dtype type, int64_t count) {
    allocation *taken = &from->allocations[kind];
    char *start = taken->start ? taken->start + taken->bytes : NULL;
    taken->bytes += aligned_bytes(type, round_up(count, dtype_block_elements(type)));
    return start;
}

/* An array for the range that this rank holds, on the owner device. One that `travels` between the host and a GPU is
 * pinned. */
static void *cut_held(cutting *from, const flat_buffer *flat, dtype type, bool travels) {
    return cut(from, !flat->group->offload ? ON_DEVICE : travels ? ON_HOST_PINNED : ON_HOST, type, flat->held.count);
}

static void *held_part(const flat_buffer *flat, void *whole, dtype type) {
    return whole ? dtype_at(type, whole, flat->held.first) : NULL;
}

static void cut_weights(cutting *from, flat_buffer *flat) {
    const parameter_group *group = flat->group;
    if (group->table_home == TABLE_ON_HOST) {
        flat->values = flat->stored = flat->rounded = cut_held(from, flat, flat->type, false);
        return;
    }
    flat->values = group->streams_values ? NULL : cut(from, ON_DEVICE, flat->type, flat->count);
    flat->stored = group->streams_values ? cut(from, flat_buffer_is_stored_on_host(flat) ? ON_HOST_PINNED : ON_DEVICE,
                                               flat->type, flat->held.count)
                                         : held_part(flat, flat->values, flat->type);
    void *updated =
        group->offload && !flat_buffer_is_stored_on_host(flat) ? cut_held(from, flat, flat->type, true) : flat->stored;
    const bool is_master = !group->frozen && flat->type == DTYPE_F32;
    flat->rounded = is_master ? NULL : updated;
    if (!group->frozen || group->tracked)
        flat->slots[SLOT_WEIGHTS] = flat->type == DTYPE_F32 ? updated : cut_held(from, flat, DTYPE_F32, false);
}

static void cut_gradient(cutting *from, flat_buffer *flat) {
    const bool whole = !flat->group->streams_gradient;
    if (whole)
        flat->gradient = cut(from, ON_DEVICE, DTYPE_F32, flat->count);
    flat->slots[SLOT_GRADIENT] = whole && !flat->group->offload ? held_part(flat, flat->gradient, DTYPE_F32)
                                                                : cut_held(from, flat, DTYPE_F32, true);
}

static void cut_slot(cutting *from, flat_buffer *flat) {
    if (from->which == SLOT_WEIGHTS)
        cut_weights(from, flat);
    else if (from->which == SLOT_GRADIENT)
        cut_gradient(from, flat);
    else if (flat->formats[from->which].name)
        flat->slots[from->which] = cut_held(from, flat, flat->formats[from->which].type, false);
}

static void cut_all(cutting *from) {
    EACH (group, &from->store->groups)
        EACH_FLAT_BUFFER (each, *group)
            if (((*group)->frozen && !((*group)->tracked && from->which == SLOT_WEIGHTS)) == from->frozen)
                cut_slot(from, each);
}

static char *take_zeros(parameter_store *store, memory_kind kind, int64_t bytes) {
    device *on = kind == ON_DEVICE ? store->device : store->host;
    const bool pins = kind == ON_HOST_PINNED && device_is_asynchronous(store->device);
    char *start = pins ? device_adopt(on, device_host_take(store->device, bytes), bytes) : device_take(on, bytes);
    if (pins)
        PUSH(&store->pinned, start);
    device_zero(on, start, bytes);
    return start;
}

/* Returns the allocation on the device, for which `shared` is used if it is given. */
static allocation place_arrays(parameter_store *store, bool frozen, state_slot which, void *shared) {
    cutting measured = {store, frozen, .which = which}, placed = measured;
    cut_all(&measured);
    for (memory_kind kind = 0; kind < MEMORY_KINDS; kind++) {
        const int64_t bytes = measured.allocations[kind].bytes;
        if (bytes)
            placed.allocations[kind].start = kind == ON_DEVICE && shared ? device_adopt(store->device, shared, bytes)
                                                                         : take_zeros(store, kind, bytes);
    }
    cut_all(&placed);
    return placed.allocations[ON_DEVICE];
}

void parameters_place(parameter_store *store, frozen_home frozen) {
    store->frozen = frozen;
    EACH (group, &store->groups) {
        ((*group)->table_home ? settle_host_table : settle_group)(store, *group);
        form_flat_buffers(store, *group);
    }
    place_arrays(store, false, SLOT_WEIGHTS, NULL);
    store->frozen_bytes = place_arrays(store, true, SLOT_WEIGHTS, frozen.shared).bytes;
}

float *parameters_allocate_gradient(parameter_store *store, float *shared) {
    const allocation placed = place_arrays(store, false, SLOT_GRADIENT, shared);
    if (shared) /* it may still hold an earlier process's gradient */
        device_zero(store->device, shared, placed.bytes);
    return (float *)placed.start;
}

void parameters_allocate_state(parameter_store *store) {
    quantized_state_settle(store);
    for (state_slot which = SLOT_RULE; which < SLOT_COUNT; which++)
        place_arrays(store, false, which, NULL);
}

void parameters_clear_gradient(parameter_store *store) {
    EACH (group, &store->groups) {
        EACH_FLAT_BUFFER (each, *group)
            each->accumulated = false;
        if ((*group)->count)
            device_zero(store->device, (*group)->flat_buffers[0].gradient, (*group)->count * (int64_t)sizeof(float));
    }
}
