#include "base/pulse.h"

#include <stdatomic.h>

static atomic_bool moved;

void pulse(void) {
    if (!atomic_load_explicit(&moved, memory_order_relaxed)) /* a read keeps the cache line shared */
        atomic_store_explicit(&moved, true, memory_order_relaxed);
}

bool pulse_take(void) {
    return atomic_exchange_explicit(&moved, false, memory_order_relaxed);
}
