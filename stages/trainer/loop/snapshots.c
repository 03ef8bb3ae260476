#include "snapshots.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "formats/run/checkpoint.h"
#include "nn/store/quantized_state.h"
#include "wire/events.h"

/* The ranks share a short ring's slots between them. */
enum { SLOT_BYTES = 4 << 20, SHORT_RING_SLOTS = SHORT_RING_BYTES / SLOT_BYTES, FEWEST_SLOTS = 4 };

/* One file of a snapshot: entries [first, end) of the state table. */
typedef struct {
    size_t first, end;
} file_span;

typedef struct {
    json_t *header;
    file_span files[2];
    int64_t window; /* how many slots may be out at once */
} job;

/* A snapshot that has been announced, and has no last answer yet. */
typedef struct {
    json_t *messages; /* sent so far */
    int64_t end_slot;
} open_snapshot;

struct snapshots {
    stage *stage;
    const state_table *state;
    int senders; /* on this host: 1, or every rank */
    int64_t slot_count;
    int start_signal, progress_signal; /* eventfds: to the thread, and from it */
    job next;                          /* handed over by raising `begun` */
    atomic_long begun, copied, settled;
    char *failure; /* handed back by raising `settled` */

    /* The thread's own. Slots are counted on, and wrap round the ring. */
    port *checkpointer;
    VECTOR(open_snapshot) open;
    long answered;
    bool streaming; /* the one open snapshot does not fit, so its slots are given back as they are taken */
    bool lost;      /* and its checkpointer has died */
    int64_t slots_filled, slots_released, taken_of_oldest;
    int64_t slots_kept; /* these keep their pages, and for a GPU are pinned */
};

static device *device_of(const snapshots *self) {
    return self->state->model->parameters.device;
}

static bool sends_shard(const snapshots *self) {
    return snapshots_are_sharded(&self->state->model->layout);
}

static int64_t short_ring_slots(int senders) {
    return MAX(SHORT_RING_SLOTS / senders, FEWEST_SLOTS);
}

/* What this rank sends of a tensor. */
static element_range own_range(const state_table *state, const state_tensor *entry) {
    return view_own(&state->model->parameters, entry->view);
}

static void release_slots(snapshots *self, int64_t end) {
    for (; self->slots_released < end; self->slots_released++) {
        const int64_t slot = self->slots_released % self->slot_count;
        if (slot >= self->slots_kept)
            segment_discard(&self->checkpointer->memory, slot * SLOT_BYTES, SLOT_BYTES);
    }
}

static void close_oldest(snapshots *self) {
    release_slots(self, self->open.items[0].end_slot);
    self->taken_of_oldest = 0;
    json_decref(self->open.items[0].messages);
    memmove(self->open.items, self->open.items + 1, --self->open.count * sizeof *self->open.items);
    self->checkpointer->peers[0].queued = (int)self->open.count;
}

static void settle(snapshots *self, const json_t *answer) {
    const char *cause = NULL;
    if (message_is(answer, "failed"))
        message_take(answer, "{ss}", "cause", &cause);
    if (cause && !json_get_flag(json_array_get(self->open.items[0].messages, 0), "may_fail"))
        message_reject(answer, "that snapshot may not fail: %s", cause);
    free(self->failure);
    self->failure = cause ? text_copy(cause) : NULL;
    close_oldest(self);
    self->answered++;
}

/* The checkpointer that died may have answered only some ranks. The new one passes that answer on to the others. */
static void repeat_last_answer(snapshots *self) {
    if (sends_shard(self) && self->answered > 0)
        port_send(self->checkpointer, 0,
                  message_new("settled", 0,
                              json_build("{sI ss*}", "shard_number", (int64_t)self->answered, "cause", self->failure)));
}

static void announce_again(snapshots *self) {
    self->taken_of_oldest = 0;
    self->lost = self->streaming;
    if (self->lost)
        close_oldest(self);
    EACH (each, &self->open)
        for (size_t i = 0; i < json_array_size(each->messages); i++)
            port_send(self->checkpointer, 0, json_incref(json_array_get(each->messages, i)));
}

/* A snapshot that fails early counts as settled only once the copy has stopped. */
static void report(snapshots *self) {
    self->settled = MIN(self->answered, (long)self->copied);
    eventfd_write(self->progress_signal, 1);
}

static void take_answers(snapshots *self) {
    for (json_t *message; (message = port_receive(self->checkpointer, NULL)); json_decref(message)) {
        if (message_is(message, PORT_REDIALLED))
            repeat_last_answer(self);
        if (!self->open.count)
            continue;
        self->taken_of_oldest += message_is(message, "taken");
        if (message_is(message, "taken") && self->streaming)
            release_slots(self, MIN(self->slots_released + 1, self->slots_filled));
        if (message_is(message, PORT_REDIALLED))
            announce_again(self);
        if (message_is(message, "saved") || message_is(message, "failed")) {
            settle(self, message);
            report(self);
        }
    }
}

static void sleep_until_spoken_to(snapshots *self) {
    poll_list list = {0};
    PUSH(&list, (zmq_pollitem_t){.fd = self->start_signal, .events = ZMQ_POLLIN});
    port_add_to_poll(self->checkpointer, &list);
    poll_list_wait(&list, -1);
    eventfd_read(self->start_signal, &(eventfd_t){0});
    take_answers(self);
}

/* Reserves `bytes` of the next slot, unless the snapshot fails or is lost first. It may have to wait for slots. */
static bool claim_slot(snapshots *self, int64_t offset, int64_t bytes) {
    for (take_answers(self); self->open.count; sleep_until_spoken_to(self)) {
        error err;
        if (self->slots_filled - self->slots_released >= self->next.window)
            continue;
        if (segment_reserve(&self->checkpointer->memory, offset, bytes, &err))
            return true;
        if (self->slots_filled == self->slots_released)
            die("cannot save: %s", err.text);
        if (!self->streaming && self->open.count == 1) { /* shared memory is too short to hold it after all */
            self->streaming = true;
            release_slots(self, MIN(self->slots_released + self->taken_of_oldest, self->slots_filled));
            return claim_slot(self, offset, bytes);
        }
    }
    return false;
}

/* Takes over the message. */
static void announce(snapshots *self, json_t *message) {
    open_snapshot *newest = &self->open.items[self->open.count - 1];
    newest->end_slot = self->slots_filled;
    json_array_append(newest->messages, message);
    port_send(self->checkpointer, 0, message);
}

static int64_t own_bytes(const state_table *state, const state_tensor *entry) {
    return dtype_bytes(entry->type, own_range(state, entry).count);
}

static int64_t span_bytes(const state_table *state, file_span file) {
    int64_t bytes = 0;
    for (size_t i = file.first; i < file.end; i++)
        bytes += own_bytes(state, &state->tensors.items[i]);
    return bytes;
}

static int64_t span_slots(const state_table *state, file_span file) {
    return divide_up(span_bytes(state, file), SLOT_BYTES);
}

/* `first` and `count` are bytes of what this rank sends of the tensor. */
static void fetch_bytes(const state_table *state, const state_tensor *entry, int64_t first, int64_t count, void *to) {
    const element_range own = own_range(state, entry);
    const int64_t unit = sizeof(float);
    if (quantized_state_is_widened(entry->view->owner->flat_buffer, entry->which)) {
        CHECK(first % unit == 0 && count % unit == 0);
        quantized_state_fetch(entry->view, STREAM_SNAPSHOT, entry->which, own.first + first / unit, count / unit, to);
        return;
    }
    const char *data = view_slot(entry->view, entry->which, own.first, own.count);
    device_fetch(entry->view->owner->group->owner_device, STREAM_SNAPSHOT, to, data + first, count);
}

/* Fills the ring's slot at `offset` with `count` bytes of the file's data, from byte `first` on. */
static bool fill_slot(snapshots *self, int64_t offset, file_span file, int64_t first, int64_t count) {
    device *on = device_of(self);
    if (!claim_slot(self, offset, on->traits.has_own_memory ? SLOT_BYTES : count))
        return false;
    char *slot = self->checkpointer->memory.base + offset;
    if (on->traits.has_own_memory && self->next.window == self->slot_count && offset == self->slots_kept * SLOT_BYTES) {
        device_pin(on, slot, SLOT_BYTES, false);
        self->slots_kept++;
    }
    const state_tensor *entry = &self->state->tensors.items[file.first];
    for (int64_t filled = 0, piece; filled < count; filled += piece, first += piece) {
        while (first >= own_bytes(self->state, entry))
            first -= own_bytes(self->state, entry++);
        piece = MIN(count - filled, own_bytes(self->state, entry) - first);
        fetch_bytes(self->state, entry, first, piece, slot + filled);
    }
    device_wait(on, STREAM_SNAPSHOT);
    self->slots_filled++;
    return true;
}

static bool stream_file(snapshots *self, file_span file) {
    const int64_t total = span_bytes(self->state, file);
    for (int64_t first = 0, count; first < total; first += count) {
        count = MIN(total - first, (int64_t)SLOT_BYTES);
        const int64_t offset = self->slots_filled % self->slot_count * SLOT_BYTES;
        if (!fill_slot(self, offset, file, first, count))
            return false;
        announce(self, message_new("chunk", message_step(self->next.header),
                                   json_build("{sI sI}", "offset", offset, "bytes", count)));
    }
    return true;
}

static void copy_snapshot(snapshots *self) {
    const job *current = &self->next;
    const bool fits =
        span_slots(self->state, current->files[0]) + span_slots(self->state, current->files[1]) <= current->window;
    while (!fits && self->open.count)
        sleep_until_spoken_to(self);
    do {
        if (!self->open.count) /* the ring's first slots are the ones that are kept */
            self->slots_filled = self->slots_released = 0;
        self->streaming = !fits;
        self->lost = false;
        PUSH(&self->open, (open_snapshot){.messages = json_array()});
        self->checkpointer->peers[0].queued = (int)self->open.count;
        announce(self, json_incref(current->header));
        if (stream_file(self, current->files[0]))
            stream_file(self, current->files[1]);
        while (self->streaming && self->open.count)
            sleep_until_spoken_to(self);
    } while (self->lost);
    /* Fresh pages would cost the next snapshot several times what the copy does, and would not lower the peak. */
    if (!device_of(self)->traits.has_own_memory && !self->streaming && current->window == self->slot_count)
        self->slots_kept = MAX(self->slots_kept, MIN(self->slots_filled, self->slot_count));
    json_decref(current->header);
}

static void *copy_snapshots(void *context) {
    snapshots *self = context;
    pthread_setname_np(pthread_self(), "snapshots");
    for (;;) {
        while (self->copied == self->begun)
            sleep_until_spoken_to(self);
        copy_snapshot(self);
        self->copied++;
        report(self);
    }
    return NULL;
}

/* The key that shards the state, or NULL. */
static const char *sharding_key(const model_layout *layout) {
    return layout->tensor.size > 1                                          ? "tensor_parallel"
           : layout->sharding.zero > 0 && layout->sharding.replica.size > 1 ? "zero"
                                                                            : NULL;
}

bool snapshots_are_sharded(const model_layout *layout) {
    return sharding_key(layout) != NULL;
}

bool snapshots_check(stage *owner, const model_layout *layout, error *err) {
    const port *checkpointer = stage_port(owner, "snapshots");
    if (!snapshots_are_sharded(layout) || !checkpointer->peer_count ||
        json_get_flag(stage_fact(owner, "saving"), "merges"))
        return true;
    return fail_key(err, sharding_key(layout),
                    "each trainer would save its own shard, but the stage `%s` does not say that it merges them "
                    "(`merges` in its fact `saving`)",
                    checkpointer->peers[0].name);
}

bool snapshots_new(stage *owner, const state_table *state, bool long_ring, snapshots **out, error *err) {
    const int senders = snapshots_are_sharded(&state->model->layout) ? owner->processes : 1;
    *out = NULL;
    if (owner->rank >= senders || (owner->host_rank > 0 && !owner->shards_across)) /* host 0 has the same */
        return true;
    port *checkpointer = stage_port(owner, "snapshots");
    int64_t state_bytes = span_bytes(state, (file_span){0, state->tensors.count});
    int64_t ring_bytes = MAX(divide_up(state_bytes, SLOT_BYTES) + 1, short_ring_slots(senders)) * SLOT_BYTES;
    /* A pinned ring is never given back, so its length is settled now. */
    if (!long_ring ||
        (state->model->parameters.device->traits.has_own_memory && ring_bytes * senders > memory_available_bytes() / 2))
        ring_bytes = short_ring_slots(senders) * SLOT_BYTES;
    if (!segment_size(&checkpointer->memory, ring_bytes, err))
        return false;
    snapshots *self = *out = NEW(snapshots);
    *self = (snapshots){owner,
                        state,
                        senders,
                        ring_bytes / SLOT_BYTES,
                        eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
                        eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
                        .checkpointer = checkpointer};
    pthread_t thread;
    return (self->start_signal >= 0 && self->progress_signal >= 0 &&
            (errno = pthread_create(&thread, NULL, copy_snapshots, self)) == 0) ||
           fail_errno(err, ERR_SYSTEM, "starting the thread that copies snapshots");
}

static json_t *describe_tensor(const snapshots *self, const state_tensor *entry) {
    json_t *described = json_build("{ss so ss}", "name", entry->name, "shape", view_shape(entry->view), "dtype",
                                   dtype_name(entry->type));
    const element_range own = own_range(self->state, entry);
    if (sends_shard(self))
        json_object_update_new(described, json_build("{sI sI so*}", "first", own.first, "count", own.count, "piece",
                                                     checkpoint_piece_json(&entry->view->piece)));
    return described;
}

static void list_file(json_t *files, const snapshots *self, file_span file, const char *name, const char *role) {
    if (file.first == file.end)
        return;
    json_t *tensors = json_array();
    for (size_t i = file.first; i < file.end; i++)
        json_array_append_new(tensors, describe_tensor(self, &self->state->tensors.items[i]));
    json_array_append_new(files, json_build("{ss ss so}", "name", name, "role", role, "tensors", tensors));
}

void snapshots_begin(snapshots *self, snapshot_request request, const char *weights_hash) {
    CHECK(self->copied == self->begun);
    const state_table *state = self->state;
    size_t weights = state->weights;
    device_order(device_of(self), STREAM_MAIN, STREAM_SNAPSHOT);
    job *next = &self->next;
    *next = (job){.files = {{0, weights}, {weights, request.weights_only ? weights : state->tensors.count}}};
    bool has_room = (self->slot_count - self->slots_kept) * SLOT_BYTES * self->senders <= memory_available_bytes() / 2;
    next->window = has_room && !request.last ? self->slot_count : short_ring_slots(self->senders);
    json_t *files = json_array();
    list_file(files, self, next->files[0],
              state->model->tuning.adapter.kind == ADAPTER_NONE ? "model.safetensors" : ADAPTER_WEIGHTS, "weight");
    list_file(files, self, next->files[1], "optimizer.safetensors", "optimizer");
    const bool is_held_out = !json_get_flag(stage_fact(self->stage, "data"), "valid_is_training_data");
    json_t *valid_loss =
        is_held_out && state->run.valid_step == state->run.step ? json_figure(state->run.valid_loss) : json_null();
    next->header = message_new("snapshot", state->run.step,
                               json_build("{ss sb sb ss* so so so so}", "reason", request.reason, "may_fail",
                                          !request.must_succeed, "weights_only", request.weights_only, "weights_hash",
                                          weights_hash, "valid_loss", valid_loss, "state", state_scalars(state),
                                          "records", events_mark(self->stage), "files", files));
    if (sends_shard(self))
        json_object_set_new(next->header, "shard_number", json_integer(self->begun + 1));
    self->begun++;
    eventfd_write(self->start_signal, 1);
}

static double await_count(snapshots *self, const atomic_long *count) {
    double start = clock_seconds(), waited = 0;
    while (*count < self->begun) {
        stage_waits_for(self->stage, self->checkpointer->peers[0].name);
        stage_wait(self->stage, NULL, self->progress_signal, 1);
        eventfd_read(self->progress_signal, &(eventfd_t){0});
        waited = clock_seconds() - start;
    }
    stage_waits_for(self->stage, NULL);
    return waited;
}

double snapshots_await_copy(snapshots *self) {
    return self ? await_count(self, &self->copied) : 0;
}

double snapshots_await_saved(snapshots *self) {
    return self ? await_count(self, &self->settled) : 0;
}

bool snapshots_in_flight(const snapshots *self) {
    return self->settled < self->begun;
}

const char *snapshots_failure(const snapshots *self) {
    return self->failure;
}
