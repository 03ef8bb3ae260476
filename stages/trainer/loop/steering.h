/* What the user asks of a live run, with `gradpipe ctl`. Rank 0 takes the supervisor's orders and puts them to the
 * vote, so that all replicas act at the same step. It answers an order's ticket once the order is carried out. It also
 * votes to repeat a save that failed. */
#pragma once

#include "parallel/verdict.h"
#include "snapshots.h"

typedef struct {
    stage *stage;
    const run_state *run;
    snapshots *snapshots;
    bool pausing;
    json_t *to_save, *saving, *to_evaluate, *to_pause; /* orders that have no answer yet */
    json_t *to_finish;                                 /* the last such order, or NULL */
    bool save_begun;
    int64_t saved_step; /* of the last save that was begun, or else the step that this process started from */
    double retry_time, retry_seconds; /* 0 unless the last save failed */
} steering;

steering steering_new(stage *owner, const run_state *run, snapshots *saves);

/* This replica's votes: for what is `due` by the schedules, and for what the user has asked. They will be acted on
 * after `step`. */
step_votes steering_vote(steering *self, int64_t step, step_votes due);

bool steering_save_is_asked(steering *self);

/* Answers the orders to evaluate. It is not `possible` in a run without validation rows. */
void steering_evaluated(steering *self, bool possible);
/* Answers the order to finish, once the vote has carried it. */
void steering_finishes(steering *self);
/* Who asked for that, in words. */
const char *steering_finish_cause(const steering *self);
/* If the last save has ended: answers the orders that asked for it, and plans a retry if it failed. Call it before a
 * snapshot begins. */
void steering_follow_save(steering *self);
/* Call it once a snapshot has begun. */
void steering_begin_save(steering *self);

/* In a pause: returns when there is something to vote on. */
void steering_await_order(steering *self);
