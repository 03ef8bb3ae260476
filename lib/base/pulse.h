/* How a slow process is told from a stuck one: loops that can run for long take the pulse's flag up, from any thread,
 * and a stage's heartbeat goes out only while it keeps coming up. Kernel launches, file reads and writes, and received
 * messages already do so. */
#pragma once

#include <stdbool.h>

void pulse(void);
/* Whether there was one since the last call. */
bool pulse_take(void);
