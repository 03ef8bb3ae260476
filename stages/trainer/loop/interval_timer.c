#include "interval_timer.h"

#include "base/clock.h"

bool interval_timer_is_due(const interval_timer *self, int64_t before, int64_t step, const fed_batch *batch) {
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

void interval_timer_restart(interval_timer *self) {
    self->last_time = clock_seconds();
}
