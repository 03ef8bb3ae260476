/* An open list of figures that add up over micro-batches and replicas, such as the number of correct answers. Whoever
 * computes a figure names it. The step carries the list to the records without knowing any of the names. */
#pragma once

#include <stdbool.h>

enum { MOST_NAMED_SUMS = 32, SUM_NAME_BYTES = 32 };

typedef struct {
    char name[SUM_NAME_BYTES];
    double value;
} named_sum;

/* A plain value that owns no memory. Empty when zeroed. */
typedef struct {
    int count;
    named_sum items[MOST_NAMED_SUMS];
} named_sums;

/* A new name starts from 0. It must fit, and must not be one of the protocol's own (`loss`, `targets`, `rows`...).
 * A swarm also takes `batches` and `square_sum`, and room for them. */
void named_sums_add(named_sums *sums, const char *name, double value);
void named_sums_merge(named_sums *total, const named_sums *more);
/* NaN if nothing was added under that name. */
double named_sums_get(const named_sums *sums, const char *name);
bool named_sums_has(const named_sums *sums, const char *name);

/* A field of the `step` and `eval` records: one sum divided by another, such as {"accuracy", .sum = "hits"}.
 * A list of metrics ends with {0}. A record leaves out a metric to whose sum no replica has added. */
typedef struct {
    const char *field, *sum;
    const char *per; /* a named sum; NULL for the number of targets */
} metric;
