/* What an evaluation says of a classification head beyond its loss and accuracy: F1, the figures of each class, the
 * confusion, RMSE, Pearson's correlation and the worst mistakes. docs/classification.md defines the fields.
 *
 * Each trainer scores its own records, and all then pool their counts through the averager, so the layout cannot change
 * the result. */
#pragma once

#include "stages/trainer/loop/engine.h"
#include "stages/trainer/reduce/averager_client.h"

typedef struct scores scores;

/* NULL for a language model, which the other functions then pass over. `files` is the loader's list, or NULL.
 * `replica` is this trainer's, among those of all hosts. */
scores *scores_new(const model_tuning *tuning, const json_t *files, int64_t replica);
void scores_free(scores *self);

/* Takes in the batch that the engine last collected. */
void scores_add(scores *self, const engine *from, const data_batch *batch);
/* Adds the fields to an `eval` record. Every trainer must call it, also one that has added no batch. */
void scores_report(scores *self, averager_client *averager, int64_t step, json_t *record);
