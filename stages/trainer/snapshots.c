#include "snapshots.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "wire/events.h"

enum { SLOT_BYTES = 4 << 20, SHORT_RING_SLOTS = 32 };

/* One file of a snapshot: entries [first, end) of the state table. */
typedef struct {
    size_t first, end;
} file_span;

typedef struct {
    json_t *header;
    file_span files[2];
    int64_t window; /* how many slots may be out at once */
} job;

struct snapshots {
    stage *stage;
    const state_table *state;
    int64_t slot_count;
    int start_signal, progress_signal; /* eventfds: to the thread, and from it */
    job next;                          /* handed over by raising `begun` */
    atomic_long begun, copied, saved;

    /* The thread's own. */
    port *checkpointer;
    int64_t slots_sent, slots_taken;
    int64_t slots_pinned; /* for a GPU, unless the window is short; these keep their pages */
};

static device *device_of(const snapshots *self) {
    return self->state->model->parameters.device;
}

static void take_answers(snapshots *self) {
    for (json_t *message; (message = port_receive(self->checkpointer, NULL)); json_decref(message)) {
        if (message_is(message, "taken") && self->slots_taken < self->slots_sent) {
            int64_t slot = self->slots_taken++ % self->slot_count;
            if (slot >= self->slots_pinned)
                segment_discard(&self->checkpointer->memory, slot * SLOT_BYTES, SLOT_BYTES);
        }
        if (message_is(message, "saved")) {
            self->saved++;
            eventfd_write(self->progress_signal, 1);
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

/* The offset of the next slot, with `bytes` of it reserved. Short of shared memory, it waits for slots to come back. */
static int64_t claim_slot(snapshots *self, int64_t window, int64_t bytes) {
    int64_t offset = self->slots_sent % self->slot_count * SLOT_BYTES;
    for (take_answers(self);; sleep_until_spoken_to(self)) {
        error err;
        if (self->slots_sent - self->slots_taken >= window)
            continue;
        if (segment_reserve(&self->checkpointer->memory, offset, bytes, &err))
            return offset;
        if (self->slots_sent == self->slots_taken)
            die("cannot save: %s", err.text);
    }
}

static int64_t span_floats(const state_table *state, file_span file) {
    int64_t count = 0;
    for (size_t i = file.first; i < file.end; i++)
        count += view_elements(state->tensors.items[i].view);
    return count;
}

static void stream_file(snapshots *self, file_span file, int64_t window, int64_t step) {
    const state_tensor *entry = &self->state->tensors.items[file.first];
    device *on = device_of(self);
    int64_t element = 0;
    for (int64_t left = span_floats(self->state, file), count; left > 0; left -= count) {
        count = MIN(left, SLOT_BYTES / (int64_t)sizeof(float));
        int64_t bytes = count * (int64_t)sizeof(float), offset = claim_slot(self, window, on->gpu ? SLOT_BYTES : bytes);
        float *slot = (float *)(self->checkpointer->memory.base + offset);
        if (on->gpu && window == self->slot_count && offset == self->slots_pinned * SLOT_BYTES) {
            on->gpu->pin(on, slot, SLOT_BYTES, false);
            self->slots_pinned++;
        }
        for (int64_t filled = 0, piece; filled < count; filled += piece, element += piece) {
            if (element == view_elements(entry->view))
                entry++, element = 0;
            piece = MIN(count - filled, view_elements(entry->view) - element);
            view_fetch(&self->state->model->parameters, STREAM_SNAPSHOT, entry->view, entry->which, element, piece,
                       slot + filled);
        }
        device_wait(on, STREAM_SNAPSHOT);
        self->slots_sent++;
        port_send(self->checkpointer, 0,
                  message_new("chunk", step, json_build("{sI sI}", "offset", offset, "bytes", bytes)));
    }
}

static void *copy_snapshots(void *context) {
    snapshots *self = context;
    for (;;) {
        while (self->copied == self->begun)
            sleep_until_spoken_to(self);
        job current = self->next;
        int64_t step = message_step(current.header);
        port_send(self->checkpointer, 0, current.header);
        for (size_t i = 0; i < COUNT(current.files); i++)
            stream_file(self, current.files[i], current.window, step);
        self->copied++;
        eventfd_write(self->progress_signal, 1);
    }
    return NULL;
}

bool snapshots_new(stage *owner, const state_table *state, bool periodic, snapshots **out, error *err) {
    port *checkpointer = stage_port(owner, "snapshots");
    int64_t state_bytes = span_floats(state, (file_span){0, state->tensors.count}) * (int64_t)sizeof(float);
    int64_t ring_bytes = MAX(divide_up(state_bytes, SLOT_BYTES) + 1, SHORT_RING_SLOTS) * SLOT_BYTES;
    /* A pinned ring is never given back, so its length is settled now. */
    if (state->model->parameters.device->gpu && (!periodic || ring_bytes > memory_available_bytes() / 2))
        ring_bytes = SHORT_RING_SLOTS * (int64_t)SLOT_BYTES;
    if (!segment_size(&checkpointer->memory, ring_bytes, err))
        return false;
    snapshots *self = *out = NEW(snapshots);
    *self = (snapshots){owner,
                        state,
                        ring_bytes / SLOT_BYTES,
                        eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
                        eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
                        .checkpointer = checkpointer};
    pthread_t thread;
    return (self->start_signal >= 0 && self->progress_signal >= 0 &&
            pthread_create(&thread, NULL, copy_snapshots, self) == 0) ||
           fail_errno(err, ERR_SYSTEM, "starting the thread that copies snapshots");
}

static void list_file(json_t *files, const state_table *state, file_span file, const char *name, const char *role) {
    if (file.first == file.end)
        return;
    json_t *tensors = json_array();
    for (const state_tensor *entry = state->tensors.items + file.first; entry < state->tensors.items + file.end;
         entry++)
        json_array_append_new(tensors, json_build("{ss so}", "name", entry->name, "shape", view_shape(entry->view)));
    json_array_append_new(files, json_build("{ss ss so}", "name", name, "role", role, "tensors", tensors));
}

void snapshots_begin(snapshots *self, snapshot_request request, const char *weights_hash) {
    CHECK(self->copied == self->begun);
    const state_table *state = self->state;
    size_t weights = state->weights;
    device_order(device_of(self), STREAM_MAIN, STREAM_SNAPSHOT);
    job *next = &self->next;
    *next = (job){.files = {{0, weights}, {weights, request.weights_only ? weights : state->tensors.count}}};
    bool has_room = (self->slot_count - self->slots_pinned) * SLOT_BYTES <= memory_available_bytes() / 2;
    next->window = has_room && !request.last ? self->slot_count : SHORT_RING_SLOTS;
    json_t *files = json_array();
    list_file(files, state, next->files[0],
              state->model->config->adapter.kind == ADAPTER_NONE ? "model.safetensors" : ADAPTER_WEIGHTS, "weight");
    list_file(files, state, next->files[1], "optimizer.safetensors", "optimizer");
    json_t *valid_loss = state->run.valid_step == state->run.step ? json_figure(state->run.valid_loss) : json_null();
    next->header =
        message_new("snapshot", state->run.step,
                    json_build("{ss sb ss* so so so so}", "reason", request.reason, "weights_only",
                               request.weights_only, "weights_hash", weights_hash, "valid_loss", valid_loss, "state",
                               state_scalars(state), "records", events_mark(self->stage), "files", files));
    self->begun++;
    eventfd_write(self->start_signal, 1);
}

static double await_count(snapshots *self, const atomic_long *count) {
    double start = clock_seconds(), waited = 0;
    while (*count < self->begun) {
        stage_progress(self->stage, self->state->run.step, "waiting for the checkpointer");
        stage_wait(self->stage, NULL, self->progress_signal, 1);
        eventfd_read(self->progress_signal, &(eventfd_t){0});
        waited = clock_seconds() - start;
    }
    return waited;
}

double snapshots_await_copy(snapshots *self) {
    return await_count(self, &self->copied);
}

double snapshots_await_saved(snapshots *self) {
    return await_count(self, &self->saved);
}

bool snapshots_in_flight(const snapshots *self) {
    return self->saved < self->begun;
}
