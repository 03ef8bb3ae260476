/* What /proc/PID/stat says of other processes. The files that apportion shared memory are not read, because reading
 * them locks the process's mappings. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

typedef struct {
    pid_t parent, group;
    bool stopped, is_zombie;
    double processor_seconds; /* with those of the children that it has waited for */
    double resident_bytes;
} proc_status;

/* False if there is no such process. */
bool proc_read(pid_t pid, proc_status *out);

typedef struct {
    pid_t group;
    bool stopped; /* any of its processes */
    double processor_seconds, resident_bytes;
} proc_group_usage;

/* Adds each process of this machine to the entry of its process group, if there is one. Set `group`, and zero the
 * rest. */
void proc_sum_groups(proc_group_usage *groups, size_t count);
