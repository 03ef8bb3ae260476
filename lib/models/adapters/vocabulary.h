/* What a tuning does to the two tables of a model's vocabulary, by peft's rules: which trains whole, which of its rows
 * train alone (`trainable_token_indices`), how many rows there are, and whether a tied head stays tied. */
#pragma once

#include "formats/tensor_store.h"
#include "models/model.h"

/* Whether the head reads the embedding's own table. */
bool vocabulary_is_tied(const model *of);
bool vocabulary_trains_whole(const model *of, const adapter_settings *adapter, token_table which);
/* The ids whose rows train alone, as a list; or NULL. Two tables that share such rows give the same pointer. */
const json_t *vocabulary_token_ids(const model *of, const adapter_settings *adapter, token_table which);
/* Whether the id's row trains, alone or with its table. */
bool vocabulary_trains_token(const model *of, const adapter_settings *adapter, token_table which, int64_t id);
/* A new `token_indices` under which `ids` train in each table that does not train whole; NULL if none is left. */
json_t *vocabulary_token_indices(const model *of, const adapter_settings *adapter, const json_t *ids);
/* Refuses what peft would not load. */
bool vocabulary_check(const model *of, const adapter_settings *adapter, error *err);

/* The frozen table that peft saved whole in an adapter's `files`; or NULL. */
const stored_tensor *vocabulary_saved_table(const model *of, const tensor_store *files, token_table which);
/* Whether an adapter's tensor is such a table, or one of the copies that peft saves with it. */
bool vocabulary_knows_tensor(const model *of, const char *name);

/* These amend an architecture, before any lasting model is built from it. */

bool vocabulary_resize(model_architecture *architecture, int64_t vocabulary, error *err);
/* A tied head gets a table of its own if the adapter trains only one of the two whole, or each by itself. */
void vocabulary_untie_for_training(model_architecture *architecture, const adapter_settings *adapter);
/* The same if the adapter changes them differently in any way, so that no one matrix could hold both. */
void vocabulary_untie_for_merging(model_architecture *architecture, const adapter_settings *adapter);
/* For an adapter that was read from `folder`: takes on its vocabulary's size, and unties for training. */
bool vocabulary_fit_adapter(model_architecture *architecture, const char *folder, adapter_settings *adapter,
                            error *err);
