/* A model as one of llama.cpp's architectures: which one it is, whether that computes the same, and the keys that
 * describe it. llama.cpp fixes in its code much that a config may vary, and would load such a model without a word. */
#pragma once

#include "base/text.h"
#include "formats/gguf/container.h"
#include "models/layers/rope.h"
#include "models/model.h"

/* What llama.cpp's code for an architecture does, or can do. */
enum {
    PAIRS_NEIGHBOURS = 1 << 0, /* in RoPE, where transformers pairs the halves of a head */
    TAKES_DIVISORS = 1 << 1,   /* one for each of RoPE's frequencies */
    TAKES_QKV_BIAS = 1 << 2,
    TAKES_OUTPUT_BIAS = 1 << 3,
    TAKES_MLP_BIAS = 1 << 4,
    NEEDS_FULL_HEADS = 1 << 5,   /* which together are as wide as the model */
    NEEDS_OWN_HEAD = 1 << 6,     /* so a tied embedding is stored twice */
    HAS_POST_NORM_NAME = 1 << 7, /* post_attention_layernorm is post_attention_norm, and not ffn_norm */
    HAS_FUSED_MLP = 1 << 8,      /* the gate and up are one tensor */
};

typedef struct gguf_model gguf_model;

typedef struct {
    const char *model_type, *name;
    int traits;
    gate_kind gate;
    /* If not 0 it has sliding layers, and by default each layer of this period is full. */
    int64_t window_period;
    bool (*describe)(gguf_model *self, error *err);
} gguf_architecture;

/* A vector that the file has and the model does not. */
typedef struct {
    const char *name;
    int64_t count;
    float *values;
} gguf_constant;

struct gguf_model {
    const model_architecture *config;
    const gguf_architecture *target;
    gguf_header *header;
    text_list *notes;
    /* What the tensors need. */
    bool has_offset_norms;
    int64_t experts;    /* in a layer */
    float query_factor; /* which makes up for a scale of the scores that llama.cpp does not read */
    delta_layout delta; /* zeroed without DeltaNets */
    VECTOR(gguf_constant) constants;
};

/* Puts the keys into `header`, or refuses the model and says which setting llama.cpp lacks. Where llama.cpp differs for
 * every model of the kind, a sentence is added to `notes`. Free `out` after a failure too. */
bool gguf_model_describe(gguf_model *out, const model_architecture *config, gguf_header *header, text_list *notes,
                         error *err);
void gguf_model_free(gguf_model *self);

/* For the files of this folder. It is false. */
bool gguf_model_refuse(const gguf_model *self, error *err, const char *lacking);
/* From positions.c: the keys and constants of the full layers' RoPE. */
bool gguf_describe_rope(gguf_model *self, const rope_settings *rope, int64_t head_width, error *err);
