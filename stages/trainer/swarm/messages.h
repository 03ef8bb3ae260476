/* The question `next` and its answer `order`, by which a swarm's averager directs its trainers (docs/protocol.md). */
#pragma once

#include "stages/trainer/reduce/averager_client.h"

/* Rows that this peer has trained on, and whose gradient or change it offers to the swarm. */
typedef struct {
    enum { CONTRIBUTES_NOTHING, CONTRIBUTES_GRADIENT, CONTRIBUTES_CHANGE } kind;
    step_summary sums;
    /* Of a gradient, which is the sum behind the last verdict. */
    double square_sum;
    bool ends_epoch;
    const char *left_out; /* why it must not count; or NULL */
    /* Of DiLoCo's change: where it lies in rank 0's segment. */
    int64_t change_at;
} swarm_contribution;

/* The state as one peer lends it to another that joins. */
typedef struct {
    int64_t at; /* where its tensors lie in the sender's segment */
    int64_t updates, skipped;
} lent_state;

/* What came of the last order. Empty when zeroed. */
typedef struct {
    json_t *layout; /* before the first order only */
    swarm_contribution contribution;
    bool has_lent;
    lent_state lent;
} swarm_results;

typedef struct {
    int64_t step;        /* of the weights that all peers share */
    figure weights_hash; /* of those */
    int64_t local_steps; /* DiLoCo's inner steps since then */
    const json_t *saved; /* run_state's `swarm`, which goes along as it is */
    double clip;
    step_votes votes;
    size_t task_count;
} swarm_question;

/* An order of a later release reads as ORDER_NONE. */
typedef enum {
    ORDER_NONE,
    ORDER_COMPUTE,
    ORDER_APPLY,
    ORDER_HAND_OVER,
    ORDER_LEND,
    ORDER_ADOPT,
    ORDER_END,
    ORDER_KINDS
} order_kind;

typedef struct {
    order_kind kind;
    step_votes votes;
    int64_t peers;   /* in the swarm now */
    bool keeps_loan; /* the state that was lent is still being read */
    bool drifted;    /* this peer's weights are known to differ from the swarm's */

    /* ORDER_COMPUTE. */
    int64_t data_rank, first_row;

    /* ORDER_APPLY and ORDER_ADOPT: the commit that the weights are at afterwards. The trainer only stores `head`. */
    json_t *head;
    int64_t step;

    /* ORDER_APPLY. */
    step_verdict verdict;
    int64_t round_peers, own_rows, sent_bytes;

    /* ORDER_ADOPT. */
    lent_state state;

    json_t *message; /* owns `head` */
} swarm_order;

/* Sends the results with the question, empties them, and waits for the order. */
swarm_order swarm_order_ask(averager_client *averager, const swarm_question *question, swarm_results *results);
void swarm_order_free(swarm_order *self);
