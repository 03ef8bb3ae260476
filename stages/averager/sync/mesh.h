/* An all-reduce over hosts, each of which has a link to every other.
 *
 * An array is cut into pieces, which the hosts own in turn. Each sends its *part* of a piece to the owner, who adds the
 * parts in host order and sends the *sum* back: a reduce-scatter and an all-gather, in which a host sends and receives
 * 2 (n - 1) / n of the array. Each sum that comes back lets a host send another part, which bounds the bytes in flight.
 *
 * A *round* is any number of arrays and then a *meeting*, where each host says one value. All hosts give the same sizes
 * in the same order, and all get the same bits. Nothing here blocks, and nothing that is lost is sent again: that is
 * an error, after which the mesh is of no more use. */
#pragma once

#include "compute/device.h"
#include "wire/link.h"

typedef struct mesh mesh;

typedef struct {
    int rank, size;
    const char *session; /* tells this mesh's messages from an earlier one's */
    const link_key *key;
    device *host; /* does the adding */
} mesh_settings;

/* Listens at a free port of `address`. */
bool mesh_open(mesh_settings settings, const char *address, int *port_number, mesh **out, error *err);
/* For each other host, before anything else. */
bool mesh_dial(mesh *self, int host, const char *endpoint, error *err);

/* `own` and `sum` may be the same. Neither may be touched until the round is over. */
void mesh_all_reduce(mesh *self, const float *own, float *sum, int64_t count);
/* Takes over the value. */
void mesh_meet(mesh *self, json_t *value);
/* NULL until the round is over. Then the hosts' values, in order, and the sum of the squares of its sums. */
json_t *mesh_take_meeting(mesh *self, double *square_sum);

/* Sends and adds whatever is ready. Call it after any of the above, when the descriptor is readable, and a few times a
 * second, since it also sends this host's heartbeat. */
bool mesh_attend(mesh *self, error *err);
int mesh_descriptor(const mesh *self);

/* A host whose parcel this one lacks, or -1. */
int mesh_awaited(const mesh *self);
/* When the last parcel came from that host, by clock_seconds; 0 if none has. */
double mesh_heard_time(const mesh *self, int host);
