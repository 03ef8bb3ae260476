/* The two ops of a mixture of experts:
 *
 *     tensor *logits = op_linear(t, x, &layer->router, NULL);
 *     const routing chosen = op_route(t, logits, &layer->rule);
 *     return op_experts(t, consume(x), &chosen, &layer->mlps, residual);
 *
 * No token is dropped, every buffer has room for the capacity times top_k, and nothing is read back from the device.
 * Backward keeps the logits, the choices, and the results of `gate_up`. It makes the rest again. */
#pragma once

#include "nn/ops/ops.h"

/* A token takes the top_k experts with the highest logits, and weighs them by the softmax over all logits. */
typedef struct {
    int64_t top_k;
    bool rescales;     /* a token's weights then sum to 1, which is also the softmax over the top_k logits alone */
    parameter *scales; /* a vector [experts], which multiplies the weights last; or NULL */
} routing_rule;

/* It lives as the op's tensors do, so copy the struct to keep it for a backward pass. */
typedef struct {
    expert_groups groups; /* on the device, for any kernel to read; filler tokens make choices too */
    tensor *weights;      /* [tokens, top_k] */
} routing;

/* `logits` is [tokens, experts]. It is saved for backward, and may have other readers before or after. */
routing op_route(tape *t, tensor *logits, const routing_rule *rule);

/* A linear layer for each expert, in one parameter. */
typedef struct {
    parameter *weight; /* [experts * out, in] */
    parameter *bias;   /* a vector [experts * out], or NULL */
    bool transposed;   /* the weight is [experts * in, out], as gpt-oss's files have it */
    /* LoRA, in the layout of peft's files for `target_parameters`, whether or not the weight is transposed. Expert e
     * gains lora_scale * x A[e]^T B[e]^T. */
    parameter *lora_a; /* [experts * rank, in], with row e * rank + r; or NULL */
    parameter *lora_b; /* [out, rank * experts], with column r * experts + e */
    float lora_scale;
} grouped_linear;

/* Each expert is down(gate(gate_up(x))).
 *
 * Under tensor parallelism each rank has a slice of every expert's hidden width. So split the outputs of `gate_up`,
 * with its bias and the rows of its lora_b, and the inputs of `down`, with the columns of its lora_a. The rest is
 * replicated, as is the router. Where gate and up alternate, a slice must hold whole pairs. The op does all the sums.
 */
typedef struct {
    grouped_linear gate_up, down;
    gate_kind gate;
    gate_clamp clamp; /* for GATE_CLAMPED */
} expert_mlps;

/* The weighted sum of each token's experts, and + residual unless that is NULL. */
tensor *op_experts(tape *t, tensor *x, const routing *chosen, const expert_mlps *mlps, tensor *residual);
