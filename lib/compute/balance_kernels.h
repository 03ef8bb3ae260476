/* The kernels of a mixture's balancing loss. Part of kernels.h.
 *
 * Take a record of n tokens, in a model with L layers of E experts. Over all those tokens and layers, expert e is
 * chosen c[e] times and has probabilities that add up to p[e]. The record's loss is E * sum(c[e] p[e]) / (L n)^2, and
 * counts as much as its targets do. A record without a target, such as a filler, is left out of everything. */
#pragma once

/* What a pass gathers, from its first layer of experts until backward is done. */
typedef struct {
    int64_t tokens, records, experts;
    const int32_t *offsets; /* [records + 1] */
    int32_t *token_records; /* [tokens]: the token's record, or -1 if that is left out */
    float *factors;         /* [records]: the weights of its targets, added up, times E / (L n)^2 */
    int32_t *chosen;        /* [records, experts]: c */
    float *probabilities;   /* [tokens, experts]: summed over the layers */
} balance_state;

/* Fills `token_records` and `factors`, and zeroes `chosen`. */
typedef struct {
    balance_state state;
    int64_t layers;
    const int32_t *target_places; /* [tokens]: the token's place among the targets, or -1 */
    const float *target_weights;  /* [targets], or NULL for ones */
} balance_begin_args;

/* Takes in one layer. */
typedef struct {
    balance_state state;
    bool accumulate; /* add to `probabilities` rather than overwrite them */
    int64_t top_k;
    const int32_t *choices;   /* [tokens, top_k] */
    const activation *logits; /* [tokens, experts] */
    int32_t *load;            /* [experts]: gains the times that each is chosen */
} balance_add_args;

/* *loss += the weighted losses of all records. */
typedef struct {
    balance_state state;
    float *workspace; /* [records] */
    float *loss;
} balance_sum_args;

/* The gradient of `factor` times that sum, for one layer's logits. The choices count as constants. */
typedef struct {
    balance_state state;
    float factor;
    const activation *logits;
    activation *logits_grad;
    bool accumulate; /* add to logits_grad rather than overwrite it */
} balance_grad_args;

#define BALANCE_KERNELS(K) K(balance_begin) K(balance_add) K(balance_sum) K(balance_grad)
