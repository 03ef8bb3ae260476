/* Tells a slow process from a stuck one. A loop that can run for long calls pulse(), from any thread, and a stage's
 * heartbeat goes out only while such calls keep coming. Kernel launches, file reads and writes, and received messages
 * already call it. */
#pragma once

#include <stdbool.h>

void pulse(void);
/* Whether pulse() was called since the last call of this. */
bool pulse_take(void);
