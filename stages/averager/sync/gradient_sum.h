/* The summed gradient, in the averager's segment. The trainers announce ranges of their own segments, and each is added
 * here at once, or handed to the mesh if there are other hosts.
 *
 * `announced` has one message from each of this host's trainers, in rank order. One that points outside a segment ends
 * the process, naming its sender. False means that there was no memory for the sum. */
#pragma once

#include "mesh.h"
#include "wire/port.h"

typedef struct {
    port *trainers;
    device *host;      /* does the adding */
    mesh *mesh;        /* NULL on one host */
    double square_sum; /* of the buckets that were added without a mesh, since its user last cleared this */
} gradient_sum;

/* The same range of each replica's gradient. */
bool gradient_sum_add_bucket(gradient_sum *self, const json_t *announced, error *err);
/* Each rank's own range, which is already this host's sum, and is all-reduced with the same rank's on the other hosts.
 */
bool gradient_sum_add_shards(gradient_sum *self, const json_t *announced, error *err);
