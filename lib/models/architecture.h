/* A model's architecture: what its config.json says. It is read once, and changes only where a tuning amends
 * its vocabulary (adapters/vocabulary.h). To add a family, write its file
 * and list it in families/families.h. */
#pragma once

#include "formats/published/wrapper.h"
#include "models/config.h"
#include "wire/problem.h"

typedef struct model model;
typedef struct model_architecture model_architecture;

typedef struct {
    const char *type;                      /* config.json's model_type */
    const char *architecture, *classifier; /* transformers' classes; NULL if it has no classifier */
    /* Fills in the common fields, and returns the family's own `shape`: one allocation. */
    void *(*read)(config_reader *reader, model_architecture *architecture);
    /* Declares the parameters and the blocks, for records of up to `positions` tokens. */
    void (*build)(model *self, int64_t positions);
} model_family;

/* Where transformers has no class for a classifier, its config.json names none, and has this key set to "score". */
#define CLASSIFIER_KEY "classification_head"

typedef enum { INPUT_TOKENS, INPUT_PIXELS } model_input;

/* Ids `first` to `end` - 1. */
typedef struct {
    int64_t first, end;
} token_range;

/* What a model can do. No family states these: they are read off the parameters that it declares. */
typedef struct {
    bool linear_modules;   /* which LoRA needs */
    bool split_parameters; /* which tensor parallelism needs */
    bool batch_norm;       /* so the rows that share a pass are part of the maths */
    bool convolutions;
    const char *carried; /* what goes from layer to layer besides the hidden state; or NULL */
    bool experts;
    /* The least hidden width of its experts, and whether a split must divide that. */
    int64_t expert_width;
    bool splits_experts_evenly;
} model_features;

struct model_architecture {
    const model_family *family;
    json_t *json; /* config.json, naming the family's default class; see tuning_export_config */
    /* If the language model lies in a wrapper, `json` is the text_config within `outer_json`; else both are NULL. */
    const model_wrapper *wrapper;
    json_t *outer_json;
    model_input input;
    int64_t width, layers;
    /* Where layers differ, `head_width` is the widest, and `kv_heads` the greatest that divides each layer's. */
    int64_t vocabulary, max_positions, heads, kv_heads, head_width, mlp_width; /* 0 where the family has none */
    int64_t linear_key_heads;                                                  /* of its DeltaNets */
    int64_t channels;                                                          /* of its pixels */
    int64_t image_size;                                                        /* the only one that it takes; or 0 */
    const char *image_processor; /* the class of a preprocessor's file that names none; or NULL */
    bool has_timm_transform;     /* in its config, in place of a preprocessor's file */
    bool learns_positions;       /* so max_positions cannot be passed */
    int64_t short_positions;     /* if not 0, all tokens of a longer record get other positions than in a shorter one */
    bool reads_per_layer_config; /* which any other family refuses */
    bool is_encoder;             /* it reads a text in both directions, and only classifies */
    int64_t token_types;         /* how many it tells apart; or 0 */
    int32_t first_position;      /* as in ragged_capacity; max_positions leaves out those before it */
    const char *head_module; /* of an encoder's head, which peft's modules_to_save needs beside `classifier`; or NULL */
    bool says_bnb;           /* its config had bitsandbytes' 4-bit quantization_config */
    float init_deviation;
    double router_balance;          /* the weight that the config gives a mixture's balancing loss */
    const char *base_prefix;        /* which the files of a model without a head leave out of their tensors' names */
    const char *tied_source;        /* the tensor that the language head is tied to, or NULL */
    const char *buffer_suffixes[2]; /* of the names of tensors that older files hold and that the model computes */
    const char *unused_prefixes[3]; /* of the names of tensors that files may hold, and that transformers ignores too */
    /* For a config that spells its classes in a way of its own: rewrites the one that is exported. Or NULL. */
    void (*respell_export)(json_t *config, const json_t *classes);
    void *shape;
    json_t *classes;      /* the labels of the classification head that config.json describes, or NULL */
    head_problem problem; /* of that head */
    head_texts texts;     /* that it was trained on */
    model_features has;
    /* What a tuning has amended. Zeroed, nothing. */
    int64_t stored_vocabulary; /* of the files, if `vocabulary` is another */
    token_range new_tokens;    /* whose rows start at the mean of those before them */
    bool unties_head;          /* which then starts as a copy of `tied_source` */
};

/* A failure leaves nothing to free. */
bool architecture_read(const char *path, model_architecture *out, error *err);
void architecture_free(model_architecture *self);

static inline bool architecture_ties_head(const model_architecture *self) {
    return self->tied_source && !self->unties_head;
}

/* How many tokens an image is. To a convolutional network it is one. */
static inline int64_t architecture_image_tokens(const model_architecture *self) {
    return MAX(self->max_positions, 1);
}

/* Whether the model can be split over this many processes. The error lists the sizes that work. */
bool architecture_check_split(const model_architecture *self, int64_t ranks, error *err);
/* Whether its layers can run on block servers. */
bool architecture_check_remote(const model_architecture *self, error *err);
