/* State slots of a quantised type.
 *
 * The blocks run through a flat buffer without regard to its views, and shards are cut between blocks. So ZeRO and
 * offload change no block, and every shape gets the saving. A view is saved as its blocks if, on each rank, those are
 * also the blocks of the whole tensor. Otherwise it is saved as floats. Such a slot comes back bit for bit only if
 * narrowing what was widened gives the same bytes, which a type for an optimizer's state must ensure. */
#pragma once

#include "nn/store/parameters.h"

/* Sets the `saved_types` of all flat buffers from their `formats`. Every rank gets the same. */
void quantized_state_settle(parameter_store *store);

/* Whether the slot is quantised but saved as floats. The two functions below are for such a slot. */
static inline bool quantized_state_is_widened(const flat_buffer *flat, state_slot which) {
    return flat->saved_types[which] != flat->formats[which].type;
}

/* Widens elements [first, first + count) of this rank's piece of the view. It waits for the stream. */
void quantized_state_fetch(const tensor_view *view, device_stream stream, state_slot which, int64_t first,
                           int64_t count, float *host);

/* Gives elements [first, first + count) of this rank's piece of the view. */
typedef bool state_reader(const void *context, const tensor_view *view, state_slot which, int64_t first, int64_t count,
                          float *out, error *err);

/* Fills all such slots of the store. A block may lie in several views, so this cannot be done view by view. */
bool quantized_state_fill(const parameter_store *store, state_reader *reader, const void *context, error *err);
