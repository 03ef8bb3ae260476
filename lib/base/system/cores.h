/* How many threads to compute with, where no option says. */
#pragma once

/* For each of `processes` that work side by side: OMP_NUM_THREADS if that is set, as it is for PyTorch; else an equal
 * share of the cores that the affinity mask and the control groups' quota allow. At least 1. */
int cores_for_each(int processes);
