/* The skeleton's thread that tells the supervisor that the stage is alive: as long as its loop has a pulse, or is in a
 * wait. It stays silent for a stage that is stuck, and ends the process when the supervisor is gone. */
#pragma once

#include "wire/stage.h"

void heartbeat_start(stage *owner, double interval_seconds);
