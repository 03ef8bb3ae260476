/* PEFT's adapter folders: adapter_config.json and adapter_model.safetensors. What that config has no field for stands
 * in gradpipe_adapter.json: a classifier's labels and problem, the size of a changed vocabulary, and what tells its
 * base from any other. */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "wire/problem.h"

#define ADAPTER_CONFIG "adapter_config.json"
#define ADAPTER_WEIGHTS "adapter_model.safetensors"
#define ADAPTER_EXTRAS "gradpipe_adapter.json"
#define ADAPTER_PREFIX "base_model.model." /* before a module's name in those of its tensors */
#define ADAPTER_PROMPT_TENSOR "prompt_embeddings"
#define ADAPTER_DEEP_PROMPT_TENSOR "deep_prompt_embeddings"
#define ADAPTER_TOKEN_ROWS "token_adapter.trainable_tokens_delta" /* after a table's name; rows, not their change */
#define ADAPTER_ALL_LINEAR "all-linear"
/* Follows the name of experts in that of their gate_up_proj's LoRA, if their down_proj has one too. */
#define ADAPTER_INNER ".base_layer"

enum { MOST_TUNED_VOCABULARY = 1 << 24 };

typedef enum { ADAPTER_NONE, ADAPTER_LORA, ADAPTER_PROMPT, ADAPTER_DEEP_PROMPT } adapter_kind;

/* For an option's `choices`, in the enum's order. */
#define ADAPTER_CHOICES "full|lora|prompt|deep_prompt"

typedef struct {
    adapter_kind kind;
    bool stabilised; /* rsLoRA */
    bool dora;
    bool keeps_tied; /* peft's ensure_weight_tying */
    int64_t rank;
    double alpha, dropout;
    text_list targets; /* ends of the names of modules, and of experts' parameters */
    int64_t prompt_rows;
    json_t *patterns;          /* an object that may have peft's rank_pattern and alpha_pattern; or NULL */
    text_list trained_modules; /* peft's modules_to_save */
    json_t *token_indices;     /* its trainable_token_indices: a list of ids, or one for each table; or NULL */

    /* Only of one that was read. */
    json_t *config;
    json_t *classes;      /* NULL without a classification head */
    bool lacks_labels;    /* so the classes are only numbered */
    bool has_towers;      /* tensors for a wrapped model's, which do not train and are passed on (models/wrapped.h) */
    bool has_tables;      /* the frozen embedding or head, which then stands in for the base's */
    head_problem problem; /* of that head */
    head_texts texts;     /* that it was trained on */
    int64_t vocabulary;   /* or 0 */
    int64_t base_seed;    /* or -1 */
    figure base_hash;     /* of the weights that it was tuned on (weights_hash.h); empty if it does not say */
    bool base_is_nf4;     /* they were quantised as they were read */
    char *base_source;    /* where a base that its run keeps came from (run/origin.h); or NULL */
} adapter_settings;

/* Whether the folder has an adapter, alone or beside a model. */
bool adapter_folder_has(const char *folder);
/* Whether it stands for an adapter alone, on the base that this names. As in transformers, a model beside the adapter
 * is its base instead, unless the folder is a repository of the hub. */
bool adapter_folder_is(const char *folder);
/* Refuses, by name, each setting that would change the maths and is not built. The targets are taken from the tensors,
 * which the config must select. */
bool adapter_read(const char *folder, adapter_settings *out, error *err);
void adapter_free(adapter_settings *self);
/* For one list of `token_indices`. */
bool adapter_check_token_ids(const json_t *ids, error *err);
/* What model_locate takes. */
bool adapter_base(const adapter_settings *self, file_path *out, error *err);

/* As in PEFT, a target matches the end of a module's name, from a dot on. */
bool adapter_target_names(const char *target, const char *module, bool any_case);

double adapter_scale(const adapter_settings *self);
json_t *adapter_alpha_json(double alpha);                    /* an integer if it is whole, as peft's own are */
int64_t adapter_prompt_rows(const adapter_settings *self);   /* 0 for the other kinds */
const char *adapter_kind_name(adapter_kind kind);            /* lora */
const char *adapter_peft_type(const adapter_settings *self); /* LORA */

/* `side` is 'A' or 'B'. */
file_path adapter_low_rank_name(const char *module, char side);
file_path adapter_embedding_factor_name(const char *module, char side);
file_path adapter_magnitude_name(const char *module);
/* The name in an adapter's file of a tensor that trains whole, such as score.weight. */
file_path adapter_head_name(adapter_kind kind, const char *tensor);
/* Whether the module is, or lies within, one of `trained_modules`. */
bool adapter_trains_module(const adapter_settings *self, const char *module);
/* Whether a module of a classifier's head trains whole beside the adapter. In a new one, each does. */
bool adapter_saves_module(const adapter_settings *self, const char *module);
