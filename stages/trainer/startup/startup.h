/* From the options to a trainer that is ready for its first step. */
#pragma once

#include "stages/trainer/trainer.h"

/* Trades facts with the other stages, plans, and loads the state. Returns at go. It calls the rest of these, in about
 * this order. */
bool trainer_start(trainer *self, error *err);

/* ---- subject.c: what is trained ---- */

/* Reads the model's config and the adapter's, and settles the options that depend on them. */
bool trainer_read_model(trainer *self, error *err);
/* The tuning that the files and the options give, with a head for these classes. Before the data is known, and for a
 * language head, `classes` is NULL. */
model_tuning trainer_tuning(const trainer *self, const json_t *classes);
/* The facts `model`, and once the classes are known, `export`. */
void trainer_publish_model(trainer *self);
void trainer_publish_export(trainer *self, const model_tuning *tuning);

/* ---- data_fact.c: on what ---- */

/* Waits for the fact `data`, and holds it against the model and the options. */
bool trainer_learn_of_data(trainer *self, error *err);

/* ---- defaults.c: how fast, and how often it validates ---- */

/* Both settle the keys that are unset, once the data is known. */
bool trainer_settle_schedule(trainer *self, error *err);
void trainer_settle_validation(trainer *self);
/* The values in force, set or not, for the `start` record and `gradpipe check`. */
json_t *trainer_describe_schedule(const trainer *self);

/* ---- memory/planning.c: how it is laid out ---- */

/* The first comes before the fact `model`, and the others once the data is known. */
void trainer_plan_passes(trainer *self, bool training);
void trainer_settle_layout(trainer *self);
bool trainer_check_fit(trainer *self, error *err);
json_t *trainer_describe_plan(const trainer *self);

/* ---- norm_groups.c: the rows that batch norm takes together ---- */

/* Refuses a resume that would change them. */
bool trainer_check_norm_groups(trainer *self, error *err);
/* Puts them into the state. */
void trainer_note_norm_groups(trainer *self);

/* ---- loading.c: its state ---- */

bool trainer_load_state(trainer *self, bool training, error *err);
/* In its place, for `gradpipe check`: finds missing and misshapen tensors without holding the model, reports the plan,
 * and ends the process. */
bool trainer_report_plan(trainer *self, error *err);
