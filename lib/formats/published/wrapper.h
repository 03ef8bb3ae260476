/* Checkpoints that wrap a language model with towers for images or sound. Their config.json has the language model's
 * under `text_config`. Here *towers* are all tensors but the language model's: also the projectors, and heads that
 * predict several tokens. formats/published/towers.h copies them, and models/wrapped.h reads the config.
 *
 * A language model's tensor has several spellings. Models and adapters use the name that transformers has in memory,
 * model.language_model.X. Files may also have language_model.model.X, and are written as the wrapper is published. */
#pragma once

#include "formats/tensor_store.h"

#define WRAPPED_PREFIX "model.language_model."

typedef struct {
    const char *type, *text_type;          /* the model_type of config.json, and that of its text_config */
    const char *architecture, *classifier; /* transformers' classes; NULL if it has no classifier */
    bool text_type_varies;                 /* else transformers ignores the one that text_config states */
    bool has_older_names;                  /* on disk: language_model.model.X and language_model.lm_head.weight */
    bool tied;                             /* the default of tie_word_embeddings, which is read outside text_config */
    const char *ignored_key;               /* of text_config: the family alone heeds it, and the wrapper does not */
} model_wrapper;

/* Ends with a zeroed row. */
extern const model_wrapper wrappers[];

/* The row of a config.json, or NULL if it wraps nothing. If its text type is unknown, the first of its own type. */
const model_wrapper *wrapper_of(const json_t *config);
/* The part of a config.json that describes the language model: all of it, unless it is a wrapper's. */
json_t *wrapper_text_config(const json_t *config);

/* The name in memory of a module or a tensor in any spelling. That of a tower stays as it is. */
file_path wrapper_name_in_memory(const char *name);
/* The name under which a tensor of the language model is saved. `wrapper` may be NULL. */
file_path wrapper_name_on_disk(const model_wrapper *wrapper, const char *name);
/* The tensor of a model or an adapter that has this name in memory, in any spelling; or NULL. */
const stored_tensor *wrapper_find_tensor(const tensor_store *files, const char *name);

/* For the name of a module or a tensor. */
bool wrapper_is_tower(const char *name);
/* For the name of an adapter's tensor. */
bool wrapper_adapts_tower(const char *name);
