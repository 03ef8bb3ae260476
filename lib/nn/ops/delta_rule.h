/* The gated delta rule, the recurrence of a DeltaNet. compute/delta_kernels.h has its formulas. */
#pragma once

#include "nn/store/parameters.h"
#include "nn/tape/tape.h"

/* Under tensor parallelism it has this rank's heads, and the parameters are split with them. */
typedef struct {
    delta_layout layout;        /* with keys of at most DELTA_MOST_KEY_WIDTH */
    parameter *a_log, *dt_bias; /* [value_heads] */
    int64_t cached_state;       /* from cache_plan_add_state: delta_state_floats */
} delta_rule_layer;

/* `qkv` holds all queries, all keys and all values, not yet normalised. `ab` holds each value head's a, then each one's
 * b. The result is [tokens, value_heads * value_width]. Backward needs both inputs, and not the result. */
tensor *op_delta_rule(tape *t, tensor *qkv, tensor *ab, const delta_rule_layer *layer);
