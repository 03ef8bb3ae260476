/* The trainers of a swarm's peer. The averager directs them: they ask `next` and carry out its order, over and over. */
#pragma once

#include "messages.h"
#include "stages/trainer/loop/loop.h"
#include "stages/trainer/records/records.h"

extern const training_loop swarm_loop; /* member.c */

/* ---- member_terms.c: what can join a swarm. The first three also serve outside one. ---- */

/* Makes t->member, if the fact `averaging` has `swarm`. */
void member_read_settings(trainer *t);
bool member_check(const trainer *t, error *err);
/* How many rows go into an update, where the loader deals `batch`. */
int64_t member_step_rows(const trainer *t, int64_t batch);
/* What all peers must have in common, by the names that a refusal gives. */
json_t *member_terms(const trainer *t);

typedef struct swarm_member {
    const json_t *settings; /* `swarm` in the fact `averaging` */
    bool is_diloco;
    segment memory; /* this trainer's own: the gradient, DiLoCo's change, the state that is lent */
    bool has_lent;
    float *outer;          /* DiLoCo's weights as of the last round, in the state table's order */
    figure weights_hash;   /* of those, or else of the weights */
    int64_t step;          /* that they belong to */
    swarm_results results; /* for the next question */
    int64_t peers;

    /* Since the last update. */
    step_summary own; /* of this peer's batches */
    step_facts facts;
    double seconds, turn_time; /* spent in earlier orders, and when the present one was asked for */
    fed_batch epoch_end;       /* the last batch that ended one, for its figures */
    json_t *held_record;       /* DiLoCo's last, which gets the hash that its round leads to */

    int64_t recorded_step;
    step_votes due;
} swarm_member;

/* ---- member_records.c ---- */

/* Takes over the record of an inner step of DiLoCo, and holds it until the second is called. */
void member_hold_record(trainer *t, json_t *record);
void member_send_held_record(trainer *t);
/* Once an order `apply` has been carried out: the `step` record, or DiLoCo's `round`. */
void member_record_update(trainer *t, const swarm_order *order, step_facts *facts);

/* ---- member_state.c: the state to and from shared memory. Only rank 0 writes to its segment. ---- */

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

/* Drops DiLoCo's inner steps since the last round, since only the weights that all peers share are saved. */
void member_return_to_shared_weights(trainer *t);
