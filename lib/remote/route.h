/* Which servers a pass goes through, and where a new server belongs. Pure functions. */
#pragma once

#include "models/model.h"

/* A server as planning sees it. */
typedef struct {
    layer_range layers;
    double speed;         /* tokens a second through one layer, forward */
    double delay_seconds; /* before it would start on one more call: the round trip, and what is queued there */
} holder;

typedef VECTOR(holder) holder_list;

typedef struct {
    size_t holder;
    layer_range layers;
} hop;

typedef VECTOR(hop) route;

/* The quickest way for `tokens` through all of `wanted`, for the caller to free; empty if a layer has no holder. With
 * `in_one_hop`, a holder of it all is taken if there is one, however slow: backward through two costs a further forward
 * pass. */
route route_plan(const holder_list *holders, layer_range wanted, int64_t tokens, bool in_one_hop);

/* The layers of the model that nobody holds, as "0:2, 5:6", for the caller to free; NULL if there are none. */
char *route_gaps(const holder_list *holders, int64_t layers);

/* The `count` consecutive layers that are served worst: those whose least throughput is least, then whose second least
 * is, and so on; of equals, the first. A layer's throughput is the sum of its holders' tokens a second through their
 * whole spans. A holder of speed 0 has yet to measure it, and counts as the mean of the others. */
layer_range route_weakest(const holder_list *holders, int64_t layers, int64_t count);

static inline int64_t layer_count(layer_range range) {
    return range.end - range.first;
}

static inline bool layers_cover(layer_range outer, layer_range inner) {
    return outer.first <= inner.first && inner.end <= outer.end;
}

figure layers_text(layer_range range); /* 2:5 */
