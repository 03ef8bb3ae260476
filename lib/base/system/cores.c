#include "base/system/cores.h"

#include <omp.h>

#include "base/memory.h"
#include "base/system/control_group.h"

enum { MOST_THREADS = 1024 };

int cores_for_each(int processes) {
    const char *stated = getenv("OMP_NUM_THREADS");
    /* In a list, the first number is for the outermost level. */
    const long threads = stated ? strtol(stated, NULL, 10) : 0;
    if (threads > 0)
        return (int)MIN(threads, MOST_THREADS);
    const int64_t quota = core_limit_read("/proc/self/cgroup", "/sys/fs/cgroup");
    return MAX((int)MIN(omp_get_num_procs(), quota) / processes, 1);
}
