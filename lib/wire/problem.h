/* What a classification head is trained for. The facts `model` and `data` and gradpipe_adapter.json call it `problem`,
 * and transformers' config.json `problem_type`. */
#pragma once

#include <stdbool.h>

/* A head that is left HEAD_UNSETTLED computes as HEAD_SINGLE_LABEL. */
typedef enum { HEAD_UNSETTLED, HEAD_SINGLE_LABEL, HEAD_MULTI_LABEL, HEAD_REGRESSION } head_problem;

/* Both give NULL for HEAD_UNSETTLED. */
const char *head_problem_name(head_problem problem); /* single_label */
const char *head_problem_type(head_problem problem); /* single_label_classification */
/* The inverses. NULL and any other text give HEAD_UNSETTLED. */
head_problem head_problem_of_name(const char *name);
head_problem head_problem_of_type(const char *type);

/* Whether a record's label is a number for each class, and not one class. */
static inline bool head_problem_has_values(head_problem problem) {
    return problem == HEAD_MULTI_LABEL || problem == HEAD_REGRESSION;
}

/* What the records that a head was trained on had: one text each, a pair each, or some of both. The fact `data`,
 * config.json and gradpipe_adapter.json have it under this key. Token ids without types, and images, leave it unknown.
 */
#define HEAD_TEXTS_KEY "text_input"
typedef enum { TEXTS_UNKNOWN, TEXTS_SINGLE, TEXTS_PAIR, TEXTS_MIXED } head_texts;

/* single, pair or mixed; NULL for TEXTS_UNKNOWN, which is also what NULL and any other name give. */
const char *head_texts_name(head_texts texts);
head_texts head_texts_of_name(const char *name);
