/* status.json in the run folder, which the supervisor keeps current, and `gradpipe status`, which reads it. */
#pragma once

#include "processes.h"

/* What the last supervisor of this folder wrote, or NULL. */
json_t *status_read(const char *folder);

/* Of the run's supervisors, the folder of one that lives on this machine; else the run folder. */
file_path status_nearest_home(const char *folder);

/* `restarts` counts them by process. */
json_t *status_build(const char *state, int64_t step, const process_list *processes, const json_t *restarts);
/* Failing to write it is no reason to stop a run. */
void status_write(const char *folder, const json_t *status);

int status_main(int argc, char **argv);
