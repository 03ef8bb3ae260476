/* Deals a product's work out to threads, and evens it out when one of them falls behind: on a slower core, or one that
 * it shares with another process.
 *
 * The result is a grid of strips (down) by panels (across), and each cell is summed in layers, in order. A thread
 * starts with a rectangle. It takes that a block of panels at a time, each block layer by layer, and each layer band by
 * band, so that one packed block of the right operand serves many bands. A thread that runs out takes over part of what
 * another has left. A cell's layer is dealt only after the one before is done, so who does what never changes a bit. */
#pragma once

#include <omp.h>
#include <stdalign.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct {
    int64_t strips, panels, layers;
    int64_t block_panels, band_strips; /* the most at a time */
    int64_t packing_strips;            /* packing a block costs as much as this many strips */
} share_grid;

typedef struct {
    int64_t top, bottom, left, right, layer;
} share_cells;

/* Whether two bands pass over the same packed block. */
static inline bool share_same_block(const share_cells *a, const share_cells *b) {
    return a->left == b->left && a->right == b->right && a->layer == b->layer;
}

/* One thread's. Only shares.c looks inside. */
typedef struct {
    alignas(128) omp_lock_t lock;
    share_cells rest;    /* with the layer that its first block is at */
    int64_t block_end;   /* where that block ends */
    int64_t done, dealt; /* of that layer: the strips before `done` are finished, those up to `dealt` are under way */
} share;

typedef struct {
    share_grid grid;
    int count;
    share *each; /* the caller's room for `count` */
} shares;

/* How many ways to cut the strips, the panels taking the rest of the threads, so that the busiest thread does least. */
int shares_down(int64_t strips, int64_t panels, int64_t packing_strips, int threads);

void shares_start(const shares *self);
void shares_end(const shares *self);

/* Declares the band that share `own` last gave finished, and gives the next. False when there is none, and none worth
 * taking over. One thread at a time may ask for a share, and each share must be asked until it says false. */
bool shares_next(const shares *self, int own, share_cells *band);
