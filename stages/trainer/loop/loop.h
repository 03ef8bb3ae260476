/* The training loop: steps, and between them whatever the vote calls for. Every replica runs it alike. */
#pragma once

#include "stages/trainer/trainer.h"

/* How a run gets to its last step: one step after another with a fixed group of replicas, or by a swarm's orders
 * (swarm/swarm_client.h). */
typedef struct {
    void (*start)(trainer *); /* asks for the first batches */
    /* Trains until the next vote that may call for something, and returns its result. */
    step_votes (*advance)(trainer *);
    bool (*is_finished)(const trainer *);
} training_loop;

extern const training_loop synchronous_loop;

/* Begins a save of the state as it is. */
void loop_save(trainer *t, const char *reason);

bool loop_train(trainer *t, const training_loop *loop, error *err);
