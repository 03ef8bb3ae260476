/* The tape: ops record how to run backward, and it replays them in reverse.
 *
 * Every tensor has room for `capacity` rows whatever it holds, so a step asks the device for the same few sizes each
 * time. A tensor lives until the op that made it has run backward, or until the tape forgets it. */
#pragma once

#include "compute/device.h"

typedef struct {
    int64_t rows, width;
    float *data;
    float *grad; /* NULL until something flows back */
    int64_t bytes;
} tensor;

typedef struct tape tape;

typedef struct {
    void (*backward)(tape *t, const void *saved);
    size_t first_tensor;
    _Alignas(max_align_t) char saved[96];
} tape_node;

struct tape {
    device *device;
    int64_t capacity;
    bool recording; /* false in evaluation */
    double flops;   /* the matmuls' and attention's, forward; backward takes twice as many */
    VECTOR(tape_node) nodes;
    VECTOR(tensor *) tensors, spare;
    size_t claimed; /* tensors that belong to a node */
};

void tape_free(tape *t);

tensor *tape_tensor(tape *t, int64_t rows, int64_t width);

/* Ends an op. `saved` is copied; the tensors made since the last op are this one's. */
void tape_record(tape *t, void (*backward)(tape *, const void *), const void *saved, size_t size);
#define RECORD(t, backward, saved) tape_record(t, backward, &(saved), sizeof(saved))

/* Runs backward until `node_count` nodes are left. */
void tape_unwind(tape *t, size_t node_count);
/* When not recording: releases every tensor but `kept`, which may be NULL. */
void tape_forget(tape *t, tensor *kept);

/* x's gradient, to be written. *accumulate says whether it already holds something. */
float *tape_grad(tape *t, tensor *x, bool *accumulate);
/* Adds `*grad`, a buffer like x's own, to x's gradient. Takes the buffer over, which saves a pass if x has none yet. */
void tape_give_grad(tape *t, tensor *x, float **grad);
