/* The trainer's end of the port `gradients`, where summaries, votes and verdicts become messages and back.
 *
 * Messages go in *rounds*: a trainer may send some that need no answer, and then asks a question and waits. All
 * trainers ask the same questions in the same order. An averager that restarts is sent the round's messages again. */
#pragma once

#include "parallel/verdict.h"
#include "wire/stage.h"

typedef struct {
    stage *stage;
    bool is_alone;      /* there are no other trainers, so its own figures are the totals */
    int64_t round;      /* the averager's answers so far */
    json_t *unanswered; /* this round's messages */
    double waited_seconds;
} averager_client;

averager_client averager_client_new(stage *owner);
port *averager_client_port(const averager_client *self);

/* Takes over this trainer's summary, and returns once the averager has summed the gradient. `square_sum` is NULL unless
 * this trainer has the whole sum, and has taken its norm. */
step_verdict averager_client_verdict(averager_client *self, int64_t step, step_summary own, step_votes votes,
                                     const double *square_sum, double clip);

/* ---- All-reduces of figures. `topic` tells apart those of one step. A lone trainer sends nothing. ---- */

/* Takes over this trainer's summary, and returns the total. */
step_summary averager_client_total(averager_client *self, int64_t step, const char *topic, step_summary own);
/* A vote without a step: before the first step, and in a pause. */
step_votes averager_client_vote(averager_client *self, int64_t step, step_votes own);
int64_t averager_client_sum(averager_client *self, int64_t step, const char *topic, const char *name, int64_t own);
/* Takes over an object of figures, and returns one with their sums, under each name that any trainer has. */
json_t *averager_client_sums(averager_client *self, int64_t step, const char *topic, json_t *own);
/* Takes over an object of figures, and returns one with the greatest under each name that any trainer has. */
json_t *averager_client_peaks(averager_client *self, int64_t step, const char *topic, json_t *own);
void averager_client_barrier(averager_client *self, int64_t step, const char *topic);

/* ---- Plain messages. Each function takes over the fields, and returns a new reference. ---- */

void averager_client_send(averager_client *self, const char *type, int64_t step, json_t *fields);
/* Waits for the message of the type `answer` about that step. */
json_t *averager_client_ask(averager_client *self, const char *question, const char *answer, int64_t step,
                            json_t *fields);
/* The same for an answer with `sums`. This wait counts in waited_seconds. */
json_t *averager_client_ask_sums(averager_client *self, const char *question, const char *answer, int64_t step,
                                 json_t *fields);
/* Returns once every trainer has come here, with the `value`, which may be NULL, of rank `giver` on host 0. */
json_t *averager_client_share(averager_client *self, int64_t step, const char *value, int giver);
