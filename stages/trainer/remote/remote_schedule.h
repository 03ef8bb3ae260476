/* The pass_schedule of an engine whose layers are remote. Several micro-batches are in flight at once, so that all
 * servers have work. One that is in flight takes only host memory: the blocks before the layers run again for backward,
 * and the head runs forward and backward in one go.
 *
 * Micro-batches pass the head, and finish, in their order, so the sums do not depend on which answer came first. */
#pragma once

#include "relay.h"
#include "stages/trainer/loop/engine.h"

typedef struct remote_schedule remote_schedule;

/* Makes it the engine's schedule, with up to `most` micro-batches in flight. */
remote_schedule *remote_schedule_install(engine *of, relay *by, int64_t most, dtype travel_type);

/* The last batch's time forward, or backward. The two overlap, so the batch's time is divided in proportion to how long
 * its micro-batches spent in each direction. */
double remote_schedule_phase_seconds(const remote_schedule *self, phase which);
