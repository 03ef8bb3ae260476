/* An engine's passes when its layers are remote. A micro-batch is *in flight* from its embedding until its gradient is
 * back, and several are at once, so that all servers work. Meanwhile it takes only host memory: the blocks before the
 * layers run again for backward, and the head runs forward and backward in one go.
 *
 * Micro-batches pass the head, and land, in their order, so the sums do not depend on which answer came first. */
#pragma once

#include "relay.h"
#include "stages/trainer/loop/engine.h"

remote_schedule *remote_schedule_new(engine *of, relay *by, int64_t most, dtype travel_type);

/* For engine_run: records [first, end) are the next micro-batch. It first lands an earlier one if there is no room. */
void remote_schedule_add(remote_schedule *self, const token_batch *batch, const engine_job *job, int64_t first,
                         int64_t end);
/* Lands them all, and tells the job's listener. False if the relay has given up, and the batch's results are void. */
bool remote_schedule_finish(remote_schedule *self, const engine_job *job);

/* The last batch's time forward, or backward. The two overlap, so its whole time is shared out by how long its
 * micro-batches were on each way. */
double remote_schedule_way_seconds(const remote_schedule *self, phase which);
