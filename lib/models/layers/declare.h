/* Declaring a model: what maps the tensors in its files to the parameters of a layer, and the blocks of the embedding
 * and the head. The order of the declarations is the order of the parameters in memory and in every sum. */
#pragma once

#include "models/model.h"

/* One group's tensors, whose names start with `prefix`. They belong to the block that is pushed next. */
typedef struct {
    model *model;
    parameter_group *group;
    char prefix[64];
} scope;

/* In a wrapped model, the prefix becomes the wrapper's (models/wrapped.h). */
scope scope_new(model *self, const char *prefix_format, ...) PRINTF_LIKE(2);
/* The same group, for the tensors within the module `name`. */
scope scope_within(const scope *in, const char *name);

typedef struct {
    const char *name;
    int64_t outputs;
    float gain; /* of its random weights; 0 is 1 */
} module;

#define MODULES(...) ((const module[]){__VA_ARGS__, {0}})

/* How tensor parallelism shares a layer out. Attention and the MLP each start with a layer whose outputs are split, and
 * end with one whose inputs are. */
typedef enum {
    SHARE_INPUTS,
    SHARE_OUTPUTS,
    SHARE_HALVES, /* each half of the outputs is split, for a module of the gate and the up projection */
    SHARE_THIRDS, /* each third of the outputs is split, for a module of all queries, all keys and all values */
    SHARE_NONE,   /* every rank has all of it */
} linear_share;

/* The modules, which end with a zeroed one, are stacked into one matmul. A transposed `layer`
 * takes only one module. For a first module of unequal sections, set the layer's `sections` first. */
void declare_linear(const scope *in, linear_layer *layer, linear_share share, int64_t inputs, bool bias,
                    const module *modules);
parameter *declare_table(const scope *in, const char *name, int64_t rows);
/* A table with a row for each token, which tensor parallelism splits by tokens. The row `padding_id`, unless that is
 * -1, starts at zero. */
parameter *declare_token_table(const scope *in, const char *name, int64_t tokens, int64_t width, int32_t padding_id);
/* The weight of a depthwise convolution, [channels, 1, taps], which tensor parallelism splits by channels. */
parameter *declare_taps(const scope *in, const char *name, int64_t channels, int64_t taps, row_sections sections);
/* Here `name` is the tensor's, not a module's. */
parameter *declare_vector(const scope *in, const char *name, int64_t size, view_init init);
/* The same, of which each rank of a tensor-parallel group has its share. */
parameter *declare_split_vector(const scope *in, const char *name, int64_t size, view_init init);
dropout_site declare_dropout(const scope *in, const char *name, float rate);
/* A slot for blocks_carry. `what` is for messages, and must outlive the architecture. */
carried_slot declare_carried(model *self, const char *what);
/* Loading passes over this module's weight and bias, if the files hold them. */
void declare_unused(const scope *in, const char *name);

/* Pushes the block of the token embedding, and returns its table. */
parameter *declare_embedding(model *self, const char *name, int32_t padding_id);
/* The same for Gemma's, whose rows are multiplied by `scale`. A tuned prompt is not. */
parameter *declare_scaled_embedding(model *self, const char *name, int32_t padding_id, float scale);
/* Rows of a table times `scale`, which is first rounded to the precision's type of weights, as transformers does. */
tensor *embed_scaled(tape *t, const parameter *table, int32_t padding_id, float scale);
/* Pushes a block that multiplies the first layer's input, with any tuned prompt in it. */
void declare_input_scale(model *self, float factor);
/* Pushes the block of `norm`, which lies in `in`, and of the language or classification head. */
void declare_head(const scope *in, norm_layer norm, parameter *embedding);
/* After declare_head. A classification head is left as it is, as in transformers. */
void declare_logits(model *self, logit_options logits);
