/* Which cache files a restarted loader may take as they are. Checking one takes time in proportion to its records, and
 * a predecessor in the same run has checked it already, unless it has been touched since. */
#pragma once

#include "wire/stage.h"

bool trust_is_inherited(const stage *self, const char *path);
/* The file has been found whole. */
void trust_bequeath(stage *self, const char *path);
