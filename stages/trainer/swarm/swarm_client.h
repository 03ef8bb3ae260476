/* A trainer in a swarm. A *peer* is one run of the swarm, with all its trainers. The peer's averager deals with the
 * other peers and directs the trainers: they ask `next`, and carry out the order that answers it (messages.h). */
#pragma once

#include "messages.h"
#include "shared_state.h"
#include "stages/trainer/loop/loop.h"
#include "stages/trainer/records/records.h"

typedef struct swarm_client {
    const json_t *settings; /* `swarm` in the fact `averaging` */
    bool is_diloco;
    shared_state shared;
    swarm_results results; /* for the next question */
    int64_t peer_count;
    step_votes due; /* by the schedules, and not yet voted through */

    /* Since the last update. */
    step_summary own; /* of this peer's batches */
    step_facts facts;
    double seconds;      /* spent on earlier orders */
    double order_time;   /* when the present order was asked for */
    fed_batch epoch_end; /* the last batch that ended an epoch; only its figures are valid */

    /* For swarm_records.c. */
    json_t *held_record; /* of DiLoCo's last inner step, which waits for the hash that its round leads to */
    int64_t recorded_step;
} swarm_client;

/* ---- swarm_loop.c ---- */

extern const training_loop swarm_loop;

/* Drops DiLoCo's inner steps since the last round, since only the weights that all peers share are saved. */
void swarm_client_return_to_shared_weights(trainer *t);

/* ---- terms.c: which runs can join a swarm. The first three may also be called outside one. ---- */

/* Makes t->swarm, if the fact `averaging` has `swarm`. */
void swarm_client_read_settings(trainer *t);
bool swarm_client_check(const trainer *t, error *err);
/* How many rows go into an update, if the loader's batches have `batch` rows. */
int64_t swarm_client_step_rows(const trainer *t, int64_t batch);
/* What all peers must have in common, under the names that a refusal gives. */
json_t *swarm_client_terms(const trainer *t);

/* ---- swarm_records.c ---- */

/* Takes over the record of an inner step of DiLoCo, and holds it until swarm_client_send_held_record. */
void swarm_client_hold_record(trainer *t, json_t *record);
void swarm_client_send_held_record(trainer *t);
/* After an order `apply`: sends the `step` record, or DiLoCo's `round`. */
void swarm_client_record_update(trainer *t, const swarm_order *order, step_facts *facts);
