/* The part of scores.h that depends on the head's problem. */
#pragma once

#include "objectives/objective.h"
#include "stages/trainer/reduce/averager_client.h"

/* These bound the size of a record. */
enum { MOST_LISTED_CLASSES = 1024, MOST_MATRIX_CLASSES = 128, MOST_CONFUSED_PAIRS = 50, MOST_MISTAKES = 20 };

typedef struct {
    void *(*open)(const json_t *classes);
    void (*close)(void *state);
    /* Counts a record, and returns whether the model got it wrong. */
    bool (*add)(void *state, const head_results *results, int64_t record);
    /* What the record's label is, and what the model made of it, as a new object. */
    json_t *(*describe)(const void *state, const head_results *results, int64_t record);
    /* As scores_report. */
    void (*report)(void *state, averager_client *averager, int64_t step, json_t *record);
} scorer;

extern const scorer single_label_scorer, multi_label_scorer, regression_scorer;

/* A class's name as a new text, cut short if it is very long. */
json_t *scorer_class_name(const json_t *classes, int64_t id);
/* Replaces each figure by its sum over all trainers. */
void scorer_pool(averager_client *averager, int64_t step, double *figures, int64_t count);

/* ---- For the two kinds of classification ---- */

/* The records that have a class, those for which it is predicted, and those that are both. */
typedef struct {
    double support, predicted, hits;
} class_counts;

double class_f1(const class_counts *of);
/* The entries of `per_class`: all classes in order or, of too many, those that occur and have the lowest F1. */
json_t *class_table(const json_t *classes, const class_counts *counts);
