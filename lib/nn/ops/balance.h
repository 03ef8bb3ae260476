/* A mixture's balancing loss, and its experts' load. compute/balance_kernels.h has the formulas. */
#pragma once

#include "nn/ops/experts.h"
#include "nn/tape/block_sums.h"

/* One for a model, since the loss pools all of its layers. Empty when zeroed. */
typedef struct {
    int64_t layers, experts;
    float weight; /* of the loss in the gradient. The sum that the records get is not multiplied by it */
    int sum;      /* this and the next are places in the block sums */
    int64_t scratch;
} balance_loss;

typedef struct {
    const balance_loss *loss;
    int64_t index; /* among the layers of experts */
    int64_t load;  /* where the block sums count the choices of its experts */
} balance_layer;

/* Call it for each layer in the order in which they run. All must have the same number of experts. */
balance_layer balance_declare(balance_loss *loss, block_sums *sums, int64_t experts, float weight);

/* Adds a layer's choices to the load, and its term to the loss. It does nothing on a tape without sums. */
void op_balance(tape *t, tensor *logits, const routing *chosen, const balance_layer *layer);
