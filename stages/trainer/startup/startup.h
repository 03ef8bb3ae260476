/* From the options to a trainer that is ready for its first step.
 *
 * The model's three values (models/model.h) are made in this order, and each once. The architecture is read from the
 * model's files, and gets the tokens that the loader adds. The tuning is made when the loader has told the classes. The
 * layout is chosen last, by the memory plan, since it depends on the size of the loader's rows. */
#pragma once

#include "stages/trainer/trainer.h"

/* Exchanges facts with the other stages, plans the memory, and loads the state. Returns at go. It calls the other
 * functions here, in about this order. */
bool trainer_start(trainer *self, error *err);
/* The part of that which needs nothing from the loader. It ends with the fact `model`, which the loader awaits. */
bool trainer_prepare_model(trainer *self, bool training, error *err);

/* ---- model_files.c ---- */

/* Reads the architecture and the adapter's settings, and resolves the options that depend on them. */
bool trainer_open_model(trainer *self, error *err);
/* The checkpoint that a branch began from; false if the run is no branch. */
bool trainer_locate_parent(trainer *self, file_path *out);
/* Returns the tuning that the files and the options give, with a head for these classes. `classes` is NULL for a
 * language head, and for planning before the data is known. */
model_tuning trainer_tuning(const trainer *self, const json_t *classes);

/* ---- facts.c ---- */

/* The loader waits for the fact `model`. */
void trainer_publish_model(trainer *self);
/* The fact `export` has the files that the checkpointer writes beside the weights. */
void trainer_publish_export(trainer *self, const model_tuning *tuning);

/* ---- dataset.c ---- */

/* Waits for the loader's fact `data`, checks it against the model and the options, and makes the tuning. */
bool trainer_read_dataset(trainer *self, error *err);

/* ---- prompting.c ---- */

/* The one that the loader uses. */
bool trainer_open_tokenizer(trainer *self, tokenizer **out, error *err);
/* Tokenizes trainer.sample_prompts, if that is set. */
bool trainer_open_samples(trainer *self, error *err);

/* ---- added_tokens.c ---- */

/* For trainer_read_dataset: amends the architecture and the adapter by the tokens that the loader has added. */
bool trainer_add_tokens(trainer *self, const json_t *data, error *err);

/* ---- defaults.c ---- */

/* For trainer_open_model: chooses weight_decay and router_balance where they are unset. */
bool trainer_resolve_regularization(trainer *self, error *err);
/* These choose lr, warmup and eval_every where they are unset. They need the dataset. */
bool trainer_resolve_schedule(trainer *self, error *err);
void trainer_resolve_validation(trainer *self);
/* The values in force, set or not, for the `start` record and `gradpipe check`. */
json_t *trainer_describe_schedule(const trainer *self);

/* ---- memory/planning.c ---- */

/* Chooses pass_tokens for the fact `model`, so before the dataset is known. */
bool trainer_choose_pass_size(trainer *self, bool training, error *err);
/* Makes the model's layout, with the cheapest savings that fit where those are `auto`. */
bool trainer_choose_layout(trainer *self, bool training, error *err);
/* Whether a whole snapshot may wait in shared memory while training goes on. */
bool trainer_wants_long_ring(const trainer *self);
bool trainer_check_fit(trainer *self, error *err);
/* For `gradpipe check`, and the part of it that the `start` record has too. */
json_t *trainer_describe_plan(const trainer *self);
json_t *trainer_describe_savings(const trainer *self);

/* ---- batch_norm.c ---- */

/* Refuses a resume that would change which rows batch norm normalises together. */
bool trainer_check_norm_groups(trainer *self, error *err);
/* Puts the number and size of those groups into the state. */
void trainer_record_norm_groups(trainer *self);

/* ---- loading.c ---- */

/* Builds the model and the engine, and loads the weights and the optimizer's state. */
bool trainer_load_state(trainer *self, bool training, error *err);
/* `gradpipe check` calls this instead. It finds missing and misshapen tensors without allocating the model, reports the
 * plan, and ends the process. */
bool trainer_report_plan(trainer *self, error *err);
