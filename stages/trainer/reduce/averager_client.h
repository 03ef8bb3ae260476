/* The trainer's messages to its averager, in *rounds*: it may say things that need no answer, and then asks a question
 * and waits. All trainers ask the same questions in the same order. An averager that restarts is told the round again.
 * Every function takes over the JSON that it is given, and returns a new reference. */
#pragma once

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

void averager_client_send(averager_client *self, const char *type, int64_t step, json_t *fields);
/* Waits for the message of the type `answer` about that step. */
json_t *averager_client_ask(averager_client *self, const char *question, const char *answer, int64_t step,
                            json_t *fields);
/* The same for an answer with `sums`. This wait counts in waited_seconds. */
json_t *averager_client_ask_sums(averager_client *self, const char *question, const char *answer, int64_t step,
                                 json_t *fields);

/* The total of all trainers' summaries (parallel/verdict.h). `topic` tells apart the totals of one step. */
json_t *averager_client_total(averager_client *self, int64_t step, const char *topic, json_t *summary);
/* Returns once every trainer has come here, with the `value`, which may be NULL, of rank `giver` on host 0. */
json_t *averager_client_share(averager_client *self, int64_t step, const char *value, int giver);
