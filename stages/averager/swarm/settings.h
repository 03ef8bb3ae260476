/* The averager's keys, all of which are about a swarm. */
#pragma once

#include "wire/stage.h"

enum { MODE_SYNC, MODE_SWARM, MODE_DILOCO };

typedef struct {
    int mode, compress;
    const char *key, *listen, *announce;
    text_list peers;
    int64_t steps, min_peers, target_batch, local_steps;
    double outer_lr, outer_momentum;
    interval peer_timeout, join_timeout;
} averager_settings;

extern const option averager_options[];
/* Also fills in the defaults of the mode, but for DiLoCo's outer step. */
bool settings_check(averager_settings *self, error *err);
/* That follows the checkpoint, if the run starts from one. */
void settings_settle_outer_step(averager_settings *self, stage *owner);

/* The fact `averaging`. */
json_t *settings_fact(const averager_settings *self, bool in_swarm);
/* Adds those that all peers must have alike, as texts. */
void settings_add_terms(const averager_settings *self, json_t *terms);
