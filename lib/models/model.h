/* A model: parameters and blocks, built from three values that never change.
 *
 *   the architecture   what config.json says (architecture.h)
 *   the tuning         which head it has, and which weights train (tuning.h)
 *   the layout         which part of it this process holds, and where
 *
 * To try another adapter or layout, as the memory planner does, make another value and build another model. */
#pragma once

#include "models/tuning.h"
#include "nn/cache/cache_plan.h"
#include "nn/ops/balance.h"
#include "nn/ops/head.h"
#include "nn/ops/ops.h"
#include "nn/tape/blocks.h"

/* Layers `first` to `end` - 1, which users write as first:end. */
typedef struct {
    int64_t first, end;
} layer_range;

/* What saves a device's memory besides sharding. Zeroed, nothing does. A count of layers is from the first on, and may
 * be more than there are. */
typedef struct {
    int64_t recomputed_layers; /* these keep only their input, and run again in backward */
    int64_t offloaded_inputs;  /* of those layers, these keep it on the host */
    int64_t chunk_tokens;      /* for the model's tape */
    table_home embedding;      /* if it is frozen, and the head is not tied to it */
} memory_savings;

enum { ALL_LAYERS = INT32_MAX };

/* The layout does not change the maths. Zeroed, one process holds the whole model on its device. */
typedef struct {
    /* Under tensor parallelism, after architecture_check_split. The model's tape then needs its `tensor_group`. */
    parallel_rank tensor;
    sharding sharding; /* the tape then needs its `shard_prefetch` */
    memory_savings savings;
    /* With remote layers, a trainer holds all but the layers, and a server holds only those in `served`. */
    bool layers_are_remote;
    layer_range served;
} model_layout;

/* The three together, as an argument. */
typedef struct {
    const model_architecture *architecture;
    model_tuning tuning;
    model_layout layout;
} model_spec;

/* A linear layer as the files know it: some outputs of one of ours. */
typedef struct {
    char *name;
    linear_layer *layer;
    int64_t first_output; /* among this rank's */
    int64_t outputs;      /* of all ranks */
    size_t block;
    bool is_router;
    bool is_parameter; /* peft sees no linear layer here, and reaches the weight through `target_parameters` */
} linear_module;

/* A layer's experts. */
typedef struct {
    char *name;
    expert_mlps *mlps;
    int64_t count, top_k, hidden_width;
    size_t block;
    int64_t load; /* where the block sums count their choices */
} experts_module;

typedef enum { TABLE_EMBEDDING, TABLE_HEAD, TABLES } token_table;

/* A tensor of the adapter that starts as one of the base. Both are indices of views. */
typedef struct {
    size_t view, original;
    const json_t *ids; /* of the rows that it takes; NULL for all */
} view_copy;

typedef struct {
    dora_norms norms;
    const linear_layer *layer;
    size_t block;
} dora_layer;

struct model {
    const model_architecture *architecture;
    model_tuning tuning;
    model_layout layout;
    parameter_store parameters;
    block_list blocks;
    output_layer output; /* for the last block's result; its weights are in that block's groups */
    embedding_layer embedding;
    linear_layer head;            /* a language head, as LoRA sees it */
    linear_module tables[TABLES]; /* those two; one that the model lacks has no name */
    VECTOR(view_copy) copies;
    VECTOR(dora_layer *) dora_layers;
    VECTOR(linear_module) modules; /* of the layers */
    VECTOR(experts_module) experts;
    block_sums sums;
    balance_loss balance;
    cache_plan cache;
    page_part carried_pages[MOST_CARRIED]; /* for a slot of keys and values, where generation caches them instead */
    VECTOR(const char *) carried;          /* for each slot, what the blocks carry in it */
    VECTOR(char *) unused_names;           /* of tensors that the files may hold, and that transformers ignores too */
    size_t first_layer;                    /* among the blocks */
    device *own_device;                    /* an outline's; else NULL */
};

/* Whether the device's kernels can run the architecture. */
bool model_check_device(const model_architecture *architecture, const device *on, error *err);

/* `sizes`, with what this architecture needs of its rows. */
ragged_capacity model_capacity(const model_architecture *architecture, ragged_capacity sizes);

/* The weights are allocated and zero. The architecture, the device and what the tuning points to must outlive the
 * model. */
model *model_new(const model_spec *spec, device *on, int64_t positions, frozen_home frozen);
/* The model's names, shapes and blocks, on a counting device of its own, so with no memory behind them. */
model *model_outline(const model_spec *spec);
void model_free(model *self);
/* The first view of one of its parameters. */
const tensor_view *model_view_of(const model *self, const parameter *owner);
/* How many parameters a token meets: all but those of the experts that it does not choose. */
int64_t model_active_parameters(const model *self);
/* Whether a pass copies inputs or looked-up rows between the host and the device. */
bool model_moves_activations(const model *self);
/* How many logits the head gives. */
int64_t model_outputs(const model *self);
