#include "chore.h"

#include "base/clock.h"

bool chore_is_due(const chore *self, int64_t before, int64_t step, const fed_batch *batch) {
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

void chore_restart(chore *self) {
    self->last_time = clock_seconds();
}
