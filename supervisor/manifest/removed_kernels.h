/* `kernels = onednn` named a kernel table that is gone, and the run.pipe of a stored run may still have it. */
#pragma once

#include "pipeline.h"

#define REMOVED_KERNELS_ADVICE \
    "the onednn kernels were removed; delete this key, and gradpipe takes the fastest of its own"

/* `entry` may be NULL. */
bool removed_kernels_are_in(const manifest_entry *entry);
/* Tells the user if the run that is resumed was trained with them. */
void removed_kernels_report(const pipeline *line);
