#include "shared_state.h"

#include "base/hash.h"
#include "nn/store/quantized_state.h"

enum { PIECE_FLOATS = 1 << 16 };

static parameter_store *store_of(const state_table *state) {
    return &state->model->parameters;
}

static int64_t flat_bytes(const state_table *state) {
    return store_of(state)->flat_count * (int64_t)sizeof(float);
}

static int64_t floats_in(const state_table *state, size_t tensors) {
    int64_t count = 0;
    for (size_t i = 0; i < tensors; i++)
        count += view_elements(state->tensors.items[i].view);
    return count;
}

static int64_t stored_bytes(const state_tensor *entry) {
    return dtype_bytes(entry->type, view_elements(entry->view));
}

int64_t shared_state_bytes(const state_table *state) {
    int64_t bytes = 0;
    EACH (each, &state->tensors)
        bytes += stored_bytes(each);
    return round_up(bytes, sizeof(float));
}

/* A flat buffer's padding depends on the number of replicas, so it is left out of what peers exchange. */
json_t *shared_state_describe_layout(const state_table *state) {
    json_t *ranges = json_array();
    EACH (group, &store_of(state)->groups)
        EACH_FLAT_BUFFER (each, *group)
            if (!(*group)->frozen)
                json_array_append_new(ranges, json_build("[II]", each->flat_offset, each->used));
    return json_build("{sI so sI}", "floats", store_of(state)->flat_count, "ranges", ranges, "state_bytes",
                      shared_state_bytes(state));
}

static void fetch_tensors(const state_table *state, size_t first, size_t end, void *to) {
    for (const state_tensor *each = state->tensors.items + first; each < state->tensors.items + end; each++) {
        view_fetch(store_of(state), STREAM_MAIN, each->view, each->which, 0, view_elements(each->view), to);
        to = (char *)to + stored_bytes(each);
    }
    device_wait(store_of(state)->device, STREAM_MAIN);
}

static void write_tensors(state_table *state, size_t end, const void *from) {
    float *piece = NEW_ARRAY(float, PIECE_FLOATS);
    device_wait(store_of(state)->device, STREAM_MAIN);
    for (const state_tensor *each = state->tensors.items; each < state->tensors.items + end; each++) {
        const bool is_widened = quantized_state_is_widened(each->view->owner->flat_buffer, each->which);
        for (int64_t first = 0, count; !is_widened && first < view_elements(each->view); first += count) {
            count = MIN((int64_t)PIECE_FLOATS, view_elements(each->view) - first);
            memcpy(piece, dtype_at(each->type, from, first), (size_t)dtype_bytes(each->type, count));
            if (each->which == SLOT_WEIGHTS)
                view_write(store_of(state), each->view, each->which, first, count, piece);
            else
                view_write_stored(each->view, each->which, first, count, piece);
            pulse();
        }
        from = (const char *)from + stored_bytes(each);
    }
    free(piece);
}

void shared_state_note_weights(shared_state *self, const state_table *state) {
    self->weights_hash = hash_hex(parameters_hash(store_of(state)));
    self->step = state->run.step;
    if (!self->keeps_copy)
        return;
    self->outer = self->outer ? self->outer : NEW_ARRAY(float, floats_in(state, state->weights));
    fetch_tensors(state, 0, state->weights, self->outer);
}

void shared_state_revert_weights(const shared_state *self, state_table *state) {
    write_tensors(state, state->weights, self->outer);
    state->run.step = self->step;
}

typedef struct {
    const state_table *state;
    const char *tensors;
} adoption;

static bool read_adopted(const void *context, const tensor_view *view, state_slot which, int64_t first, int64_t count,
                         float *out, error *err) {
    (void)err;
    const adoption *self = context;
    const char *from = self->tensors;
    for (const state_tensor *each = self->state->tensors.items; each->view != view || each->which != which; each++)
        from += stored_bytes(each);
    dtype_widen_range(DTYPE_F32, from, first, count, out);
    return true;
}

void shared_state_adopt(state_table *state, const float *tensors) {
    error err;
    write_tensors(state, state->tensors.count, tensors);
    CHECK(quantized_state_fill(store_of(state), read_adopted, &(adoption){state, (const char *)tensors}, &err));
}

static float *reserve(shared_state *self, stage *owner, const state_table *state, int64_t offset, int64_t bytes) {
    error err;
    self->memory.descriptor = stage_port(owner, "gradients")->memory.descriptor;
    if (!(self->memory.base || segment_size(&self->memory, 2 * flat_bytes(state) + shared_state_bytes(state), &err)) ||
        !segment_reserve(&self->memory, offset, bytes, &err))
        stage_fail(owner, &err);
    return (float *)(self->memory.base + offset);
}

int64_t shared_state_hand_over(shared_state *self, stage *owner, const state_table *state) {
    float *flat = reserve(self, owner, state, flat_bytes(state), flat_bytes(state));
    const float *outer = self->outer;
    for (size_t i = 0; i < state->weights; i++) {
        const tensor_view *view = state->tensors.items[i].view;
        float *change = flat + view->owner->flat_buffer->flat_offset + view_offset(view);
        fetch_tensors(state, i, i + 1, change);
        for (int64_t at = 0, count = view_elements(view); at < count; at++)
            change[at] = *outer++ - change[at];
    }
    return flat_bytes(state);
}

int64_t shared_state_lend(shared_state *self, stage *owner, const state_table *state) {
    float *to = reserve(self, owner, state, 2 * flat_bytes(state), shared_state_bytes(state));
    const size_t first = self->keeps_copy ? state->weights : 0;
    if (first)
        memcpy(to, self->outer, (size_t)floats_in(state, first) * sizeof *to);
    fetch_tensors(state, first, state->tensors.count, to + floats_in(state, first));
    self->has_lent = true;
    return 2 * flat_bytes(state);
}

void shared_state_end_loan(shared_state *self, const state_table *state) {
    if (self->has_lent)
        segment_discard(&self->memory, 2 * flat_bytes(state), shared_state_bytes(state));
    self->has_lent = false;
}
