/* Saving under run.shard_across_hosts. Each host's checkpointer writes a file for each of its trainers into one draft,
 * with a *receipt* that says what is in them. Host 0 opens the draft, and commits it once all have reported. They speak
 * through the facts `draft` and `shards`, which the supervisors relay. */
#pragma once

#include "intake.h"

/* For host 0. Returns once no host writes to the draft any more, or the stage is finishing. The index lists the
 * tensors already, and gets their files. */
bool spread_gather(stage *self, intake *source, const json_t *header, const char *draft, json_t *index, error *err);
/* For host 0: tells the others how that snapshot ended; it failed if there is a cause. */
void spread_settle(stage *self, const json_t *header, const char *cause);

/* All that another host does, from go until the stage is finishing. */
void spread_follow(stage *self);
