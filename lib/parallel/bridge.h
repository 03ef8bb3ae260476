/* Rounds of exchange, as in slots.h, between one process on each host, over links of their own.
 *
 * Nothing that is lost is sent again: a gap ends the process, so that all hosts roll back. If a rank dies, the
 * supervisor ends the others. */
#pragma once

#include "parallel/slots.h"
#include "wire/link_key.h"

/* Touches no socket. Its long waits call the settings' `attend`. */
bridge *bridge_new(process_group_settings settings);
/* Listens at a free port of `address`. `session` tells this bridge's messages from any other's. */
bool bridge_listen(bridge *self, const link_key *key, const char *session, const char *address, int *port_number,
                   error *err);
/* Then for each other host, before the first exchange. */
bool bridge_dial(bridge *self, int host, const char *endpoint, error *err);
/* Once all ranks are known to be past their last exchange. */
void bridge_free(bridge *self);

/* The job's unit is the byte. With `by_rows`, a slot has a row for each rank, and each rank is sent only its row.
 * Returns the seconds waited. */
double bridge_exchange(bridge *self, const slot_exchange *job, bool by_rows);
