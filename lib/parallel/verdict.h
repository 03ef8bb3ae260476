/* A step is a transaction, and its verdict is a pure function of what the replicas report. */
#pragma once

#include "parallel/summary.h"

/* What one replica wants to happen after a step, or what the vote came to. One replica's vote is enough. */
typedef struct {
    bool save, evaluate, stop, pause;
    bool save_was_asked;     /* by the user, and not just due */
    bool evaluation_was_due; /* by the schedule, and not just asked for */
    bool finish;             /* with `stop`: the run ends as finished */
} step_votes;

typedef struct {
    step_summary total; /* for the holder to free */
    step_votes votes;
    bool apply;        /* there are targets, and the loss and the gradient are finite */
    double scale;      /* multiplies the summed gradient: it takes the mean over the targets, and clips */
    double grad_norm;  /* of that mean, before clipping */
    double square_sum; /* of the summed gradient */
} step_verdict;

/* Takes over the total. A `clip` of 0 is none. */
step_verdict verdict_decide(step_summary total, step_votes votes, double square_sum, double clip);
