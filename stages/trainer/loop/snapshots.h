/* Handing the state table to the checkpointer. A thread copies it into a ring in shared memory
 * while the next forward and backward pass run; only the next update waits for the copy.
 *
 * Where memory allows, the ring holds each snapshot whole until it is saved. Otherwise the copy goes at the disk's
 * pace, and counts as done only once it is saved. Either way a checkpointer that restarts can be given all of it again.
 * The ring's pages are then given back, except with a GPU, for which they are pinned and filled on a side stream.
 *
 * Where the state is sharded, every rank sends what it owns through a ring of its own, and the checkpointer merges the
 * streams. All ranks must then begin the same snapshots, and all learn the same outcome. Otherwise rank 0 sends it all.
 */
#pragma once

#include "state.h"
#include "wire/stage.h"

typedef struct snapshots snapshots;

bool snapshots_are_sharded(const model_layout *layout);
/* Refuses a checkpointer that cannot take this layout's snapshots. */
bool snapshots_check(stage *owner, const model_layout *layout, error *err);

/* What the short rings of a host's trainers take together. */
enum { SHORT_RING_BYTES = 128 << 20 };

/* On every rank; one that has nothing to do with saving gets NULL. Without `long_ring`, the ring is too short
 * for a large snapshot, and training waits for the disk. */
bool snapshots_new(stage *owner, const state_table *state, bool long_ring, snapshots **out, error *err);

typedef struct {
    const char *reason; /* scheduled, best, stop, final or replaced */
    bool weights_only;
    bool last;         /* nothing is left to overlap with, so a short ring will do */
    bool must_succeed; /* or the run fails */
} snapshot_request;

/* Starts a copy of the state as it is, once the last one is copied. The tensors must not change until
 * snapshots_await_copy has returned. */
void snapshots_begin(snapshots *self, snapshot_request request, const char *weights_hash);
/* Both take NULL, and return the seconds waited. */
double snapshots_await_copy(snapshots *self);
double snapshots_await_saved(snapshots *self);
/* Whether the checkpointer is still writing one. */
bool snapshots_in_flight(const snapshots *self);
/* Once none is in flight: why the last one could not be saved, or NULL. */
const char *snapshots_failure(const snapshots *self);
