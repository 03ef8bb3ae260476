/* The trainers of a swarm's peer. The averager directs them: they ask `next` and carry out its order, over and over.
 * member.c has that loop, member_state.c moves the state to and from shared memory, and member_terms.c settles what can
 * join a swarm. */
#pragma once

#include "feed.h"
#include "records.h"
#include "state.h"
#include "steering.h"

typedef struct {
    const json_t *settings; /* `swarm` in the fact `averaging`; NULL outside a swarm */
    bool is_diloco;
    segment memory; /* this trainer's own: the gradient, DiLoCo's change, the state that is lent */
    bool has_lent;
    float *outer;        /* DiLoCo's weights as of the last round, in the state table's order */
    figure weights_hash; /* of those, or else of the weights */
    int64_t step;        /* that they belong to */
    json_t *news;        /* for the next question */
    int64_t peers;

    /* Since the last update. */
    int64_t first_row; /* of the next batch among this peer's, which keys dropout */
    json_t *own;       /* the figures of this peer's batches, as a summary */
    step_facts facts;
    double seconds, turn_time; /* spent in earlier orders, and when the present one was asked for */
    fed_batch epoch_end;       /* the last batch that ended one, for its figures */
    json_t *held_record;       /* DiLoCo's last, which gets the hash that its round leads to */

    int64_t recorded_step;
    step_orders due;
} swarm_member;

/* ---- member_state.c. Only rank 0 writes to its segment. ---- */

/* The question's `layout`, without the terms. */
json_t *member_describe_layout(const state_table *state);
/* Notes the weights as they are now: their hash, and for DiLoCo a copy. */
void member_note_weights(swarm_member *self, const state_table *state);
/* DiLoCo: back to that copy. */
void member_revert_weights(const swarm_member *self, state_table *state);

/* Both return where in the segment they have left it. The change is the noted weights less the present ones, flat. */
int64_t member_hand_over(swarm_member *self, stage *owner, const state_table *state);
int64_t member_lend(swarm_member *self, stage *owner, const state_table *state);
void member_end_loan(swarm_member *self, const state_table *state);
void member_adopt(state_table *state, const float *tensors);
int64_t member_state_bytes(const state_table *state);
