/* What code outside lib/compute may know about a kind of device. Ask for the property that you need, not for the kind.
 * A counting device has the traits of the kind that it plans for. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    const char *name;  /* as run.device spells it */
    const char *label; /* for people: "GPU" */

    /* Work is queued on streams while the host goes on, so copies can overlap with kernels. */
    bool has_streams;
    /* Its memory is apart from the host's: kernels cannot read a shared segment, and nothing else uses what is free. */
    bool has_own_memory;
    /* Of that memory, what the libraries take beside the plan. */
    int64_t margin_bytes;
    /* Launches can be recorded and replayed, which pays only if passes come in a few shapes. */
    bool has_graphs;
    /* A kernel may run in a vendor's library or in our own code, and the records say which. */
    bool has_libraries;
    /* Activations are stored in the precision's type. Otherwise they are floats, rounded to it. */
    bool stores_narrow_activations;
    /* A pass needs thousands of rows to keep it busy. */
    bool wants_long_passes;
    /* Matmuls are fastest on a multiple of this many rows, even if some of those are padding. */
    int64_t row_alignment;
    /* The widest attention head that it takes; 0 for any. */
    int64_t widest_head;
    /* These are known only once it is open. It cannot work in bf16; it has no gated delta rule in its precision. */
    bool lacks_bf16, lacks_delta_rule;
} device_traits;

/* By the name of a kernel table, as in device_settings. */
const device_traits *device_traits_of(const char *table);
