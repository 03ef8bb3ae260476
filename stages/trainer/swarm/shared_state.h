/* The state that all peers of a swarm share, and its way to and from this peer's averager through shared memory. Only
 * rank 0 writes to its segment. */
#pragma once

#include "stages/trainer/loop/state.h"
#include "wire/stage.h"

/* Ready when zeroed. */
typedef struct {
    bool keeps_copy;     /* for DiLoCo, whose inner steps move the weights away from the shared ones */
    float *outer;        /* that copy, in the state table's order */
    int64_t step;        /* of the shared weights */
    figure weights_hash; /* of the shared weights */
    segment memory;      /* this trainer's segment: the gradient, then DiLoCo's change, then the state that is lent */
    bool has_lent;
} shared_state;

/* The `layout` of the first question, without the terms. */
json_t *shared_state_describe_layout(const state_table *state);
int64_t shared_state_bytes(const state_table *state);

/* Notes that the weights, as they are now, are the shared ones. */
void shared_state_note_weights(shared_state *self, const state_table *state);
/* DiLoCo: puts the copy back. */
void shared_state_revert_weights(const shared_state *self, state_table *state);

/* Writes DiLoCo's change, the shared weights less the present ones, as a flat array. Returns its offset in the segment.
 */
int64_t shared_state_hand_over(shared_state *self, stage *owner, const state_table *state);
/* Writes all tensors of the state, for a peer that joins. Returns their offset in the segment. */
int64_t shared_state_lend(shared_state *self, stage *owner, const state_table *state);
void shared_state_end_loan(shared_state *self, const state_table *state);
/* Takes the tensors that another peer has lent. */
void shared_state_adopt(state_table *state, const float *tensors);
