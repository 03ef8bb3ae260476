/* The limits that control groups put on this process, as under Slurm, systemd, Docker or Kubernetes. */
#pragma once

#include <stdint.h>

/* Both functions give the tightest limit from the process's own group up to the root, under either version of control
 * groups. `groups_file` is the path of /proc/self/cgroup, and `mount` that of /sys/fs/cgroup. */

typedef struct {
    int64_t total_bytes, left_bytes; /* INT64_MAX where there is no limit. The page cache counts as left */
} memory_limit;

memory_limit memory_limit_read(const char *groups_file, const char *mount);

/* The quota of processor time in cores, rounded up; INT64_MAX where there is none. */
int64_t core_limit_read(const char *groups_file, const char *mount);
