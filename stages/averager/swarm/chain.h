/* The history that a swarm agrees on. A *plan* says who is in a round. With the round's result it is a *commit*, and
 * each commit extends a hash chain. A peer keeps the last commits in a log, for its own trainers and for stragglers.
 *
 * Hashes and ids have 62 bits, since messages hold no larger integers. An id is never 0. */
#pragma once

#include "accumulator.h"
#include "base/json.h"

enum { MOST_PEERS = 128 };

/* What a peer may repeat to others must be within these when it hears it, or they would refuse it for another's fault.
 */
static const int64_t MOST_ROWS = INT64_C(1) << 48; /* and any other count */
static const int64_t MOST_NUMBER = INT64_MAX / 2;  /* of an id, a hash, or a chain's targets */

static inline bool is_swarm_id(int64_t value) {
    return value > 0 && value <= MOST_NUMBER;
}

static inline int64_t swarm_id(uint64_t bits) {
    return (int64_t)(bits >> 2 | 1);
}

typedef struct {
    int64_t step, targets, hash;
} chain_head;

/* Of two chains that meet, the better one goes on: by step, then by total targets, then by hash. */
bool head_is_better(chain_head a, chain_head b);
json_t *head_write(chain_head head);
bool head_read(const json_t *written, chain_head *out);

typedef struct {
    int64_t id, rows, targets;
    int64_t speed; /* rows in 1,000 seconds */
    block_range part;
} plan_member;

typedef struct {
    json_t *written; /* as it travels */
    int64_t id, leader, parent, step;
    int64_t weights; /* the hash of those that the contributions were made with */
    codec format;
    VECTOR(plan_member) members;
    int64_t targets;
} round_plan;

/* `written` has the fields above, each member as [id, rows, targets, speed, whether it owns a part], and the `sums` of
 * their figures. The owners get equal parts of `blocks`. False if it is no plan. */
bool plan_read(json_t *written, int64_t blocks, round_plan *out);
void plan_free(round_plan *self);
const plan_member *plan_find(const round_plan *self, int64_t id);

typedef struct {
    round_plan plan;
    char *result;
    int64_t bytes;
    chain_head head; /* that it made */
} commit;

typedef struct {
    chain_head head;
    int64_t made_by; /* the id of the last commit's plan; 0 if that is not known */
    VECTOR(commit) log;
    int64_t log_bytes;
} chain;

/* Takes over the plan and the result. */
void chain_extend(chain *self, commit next);
/* Empties the log. */
void chain_restart(chain *self, chain_head at);
void chain_forget_oldest(chain *self);

/* From the log; else NULL. Valid until the chain changes. */
const commit *chain_after(const chain *self, int64_t parent);
const commit *chain_made_by(const chain *self, int64_t plan_id);
