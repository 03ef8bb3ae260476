#include "periodic_task.h"

#include "base/clock.h"

bool periodic_task_is_due(const periodic_task *self, int64_t before, int64_t step, const fed_batch *batch) {
    const interval every = self->every;
    switch (every.unit) {
    case EVERY_STEPS:
        return step / (int64_t)every.length > before / (int64_t)every.length;
    case EVERY_EPOCHS:
        return batch->ends_epoch && batch->epoch % (int64_t)every.length == 0;
    case EVERY_SECONDS:
        return clock_seconds() - self->last_time >= every.length;
    default:
        return false;
    }
}

void periodic_task_restart(periodic_task *self) {
    self->last_time = clock_seconds();
}
