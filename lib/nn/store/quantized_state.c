#include "nn/store/quantized_state.h"

#include <string.h>

#include "base/pulse.h"

enum { PIECE_FLOATS = 1 << 18 };

/* Unequal shares might be whole blocks on some ranks only. */
static bool is_shared_equally(const parameter_store *store, const tensor_view *view) {
    return !view->piece.period || view_elements(view) * store->place.size == view_whole_elements(view);
}

void quantized_state_settle(parameter_store *store) {
    EACH (group, &store->groups)
        EACH_FLAT_BUFFER (flat, *group)
            for (state_slot which = SLOT_RULE; which < SLOT_COUNT; which++)
                flat->saved_types[which] = flat->formats[which].type;
    EACH (view, &store->views) {
        const int64_t figures = view_offset(view) | view_elements(view) | piece_alignment(&view->piece);
        for (state_slot which = SLOT_RULE; which < SLOT_COUNT; which++) {
            dtype *type = &view->owner->flat_buffer->saved_types[which];
            if (!dtype_is_float(*type) && !(dtype_is_whole_blocks(*type, figures) && is_shared_equally(store, view)))
                *type = DTYPE_F32;
        }
    }
}

void quantized_state_fetch(const tensor_view *view, device_stream stream, state_slot which, int64_t first,
                           int64_t count, float *host) {
    const flat_buffer *flat = view->owner->flat_buffer;
    const dtype type = flat->formats[which].type;
    const int64_t index = view_offset(view) + first - flat->held.first, skipped = index % dtype_block_elements(type);
    CHECK(index >= 0 && index + count <= flat->held.count);
    const int64_t bytes = dtype_bytes(type, round_up(skipped + count, dtype_block_elements(type)));
    char *blocks = NEW_ARRAY(char, bytes);
    device_fetch(flat->group->owner_device, stream, blocks, flat_buffer_slot_at(flat, which, index - skipped), bytes);
    device_wait(flat->group->owner_device, stream);
    dtype_widen_range(type, blocks, skipped, count, host);
    free(blocks);
}

typedef struct {
    const parameter_store *store;
    state_reader *reader;
    const void *context;
    float *values; /* PIECE_FLOATS */
} filling;

/* `part` is a range of the whole flat buffer. Its padding is zeros. */
static bool fill_part(const filling *self, const flat_buffer *flat, state_slot which, element_range part, error *err) {
    const dtype type = flat->formats[which].type;
    const int64_t padded = round_up(part.count, dtype_block_elements(type));
    memset(self->values, 0, (size_t)padded * sizeof(float));
    EACH (view, &self->store->views) {
        if (view->owner->flat_buffer != flat)
            continue;
        const int64_t offset = view_offset(view), first = MAX(offset, part.first);
        const int64_t count = MIN(offset + view_elements(view), part.first + part.count) - first;
        if (count > 0 &&
            !self->reader(self->context, view, which, first - offset, count, self->values + (first - part.first), err))
            return false;
    }
    dtype_narrow(type, self->values, self->values, padded);
    device_write(flat->group->owner_device, flat_buffer_slot_at(flat, which, part.first - flat->held.first),
                 self->values, dtype_bytes(type, padded));
    pulse();
    return true;
}

static bool fill_slot(const filling *self, const flat_buffer *flat, state_slot which, error *err) {
    const int64_t end = flat->held.first + flat->held.count;
    for (int64_t first = flat->held.first; first < end; first += PIECE_FLOATS)
        if (!fill_part(self, flat, which, (element_range){first, MIN((int64_t)PIECE_FLOATS, end - first)}, err))
            return false;
    return true;
}

bool quantized_state_fill(const parameter_store *store, state_reader *reader, const void *context, error *err) {
    const filling self = {store, reader, context, NEW_ARRAY(float, PIECE_FLOATS)};
    bool ok = true;
    EACH (group, &store->groups)
        EACH_FLAT_BUFFER (flat, *group)
            for (state_slot which = SLOT_RULE; which < SLOT_COUNT; which++)
                if (quantized_state_is_widened(flat, which) && !store->device->counting)
                    ok = ok && fill_slot(&self, flat, which, err);
    free(self.values);
    return ok;
}
