/* A mixture of experts, in place of a layer's MLP: a router, the experts among which it chooses for each token, and
 * perhaps a shared expert that serves every token. Tensor parallelism splits each expert's hidden width.
 *
 * The experts of a layer are two tensors, `gate_up_proj` and `down_proj`, as in transformers' memory. Files that keep
 * them in another way are read and written through formats/published/expert_files.h. */
#pragma once

#include "models/layers/mlp.h"

/* Names are those of transformers' modules. A field left at zero turns its feature off. */
typedef struct {
    const char *router;    /* such as mlp.gate */
    const char *experts;   /* such as mlp.experts */
    bool router_is_linear; /* it is an nn.Linear in transformers, so that peft takes it for a module */
    int64_t count, top_k, hidden_width;
    bool rescales;      /* a token's weights add up to 1 */
    const char *scales; /* the vector with a factor for each expert's weight */
    gate_kind kind;     /* one with two inputs */
    gate_clamp clamp;   /* for GATE_CLAMPED */
    bool bias;          /* of the router and of the experts */
    bool transposed;    /* an expert's matrices are [in, out], with gate and up in turns */
    /* If it has a hidden width, sigmoid(shared_gate(x)) * shared(x) is added. */
    mlp_options shared;
    const char *shared_gate;
} experts_options;

typedef struct {
    linear_layer router;
    routing_rule rule;
    balance_layer balance;
    expert_mlps mlps;
    mlp_layer shared;
    linear_layer shared_gate;
} experts_layer;

/* Reads how many experts a layer has, under `key` or `other_key`, and how many serve a token, under `top_k_key`. The
 * options hold the defaults. `other_key` may be NULL. */
void experts_read_counts(config_reader *reader, const model_architecture *config, const char *key,
                         const char *other_key, const char *top_k_key, experts_options *options);

/* The model keeps pointers into `layer`, which must be zeroed and must not move. */
void experts_declare(const scope *in, experts_layer *layer, const experts_options *options);
/* mixture(x), and + residual unless that is NULL. x may be given as consume(x). */
tensor *experts_apply(tape *t, const experts_layer *layer, tensor *x, tensor *residual);
/* The same, where the router has an input of its own. */
tensor *experts_apply_apart(tape *t, const experts_layer *layer, tensor *router_x, tensor *x, tensor *residual);
