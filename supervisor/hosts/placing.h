/* This host's place in a group, from the manifest or from srun, and where the others are found. */
#pragma once

#include "supervisor/manifest/pipeline.h"

typedef struct {
    int rank, count;
    char *leader_host; /* of run.leader; NULL if host 0 says in the run folder where it listens */
    int leader_port;
    file_path key;
    bool makes_key; /* host 0 does, in the run folder */
} host_place;

/* Only `run` needs more than the count. Touches no file. */
bool placing_settle(const pipeline *line, const char *command, host_place *out, error *err);

/* Whether this is a command in the shell that `srun --pty` gave. The first answer stands, so ask before detaching. */
bool placing_is_in_srun_shell(void);

/* This host's IPv4 addresses, those first that the others are likeliest to reach. */
json_t *placing_own_addresses(void);
json_t *placing_own_name(void);
