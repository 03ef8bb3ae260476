/* The averager as a peer of a swarm: the state machine of swarm.h, joined to the sockets, the clock, the trainers'
 * segments and the run's records. */
#pragma once

#include "settings.h"
#include "wire/stage.h"

typedef struct swarm_peer swarm_peer;

/* Before go. It joins the swarm at the trainers' first question. */
bool peer_new(stage *owner, const averager_settings *settings, swarm_peer **out, error *err);
/* Says goodbye and closes the sockets, before the process ends. */
void peer_leave(swarm_peer *self);

/* Takes in what the others have sent. False when this peer has to give up. */
bool peer_attend(swarm_peer *self, error *err);
/* `question` is rank 0's `next`, and `total` has all ranks' figures. Call it again while *order is NULL. */
bool peer_answer(swarm_peer *self, const json_t *question, const json_t *total, json_t **order, error *err);
/* As stage_wait. */
void peer_wait(swarm_peer *self);
/* Before the trainers get a total that may have their vote to stop, as in a pause. */
void peer_hear_votes(swarm_peer *self, const json_t *total);
