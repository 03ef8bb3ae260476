/* The loss of each named task, and spikes: a task's loss over three times its last. Data without named tasks is one. */
#pragma once

#include "stages/trainer/loop/engine.h"
#include "stages/trainer/reduce/averager_client.h"

typedef struct {
    const json_t *names, *files; /* the loader's lists; either may be NULL */
} task_list;

/* Adds each task's share of the batch that the engine last collected to a summary's sums. */
void tasks_add_sums(const task_list *tasks, const engine *from, const token_batch *batch, json_t *sums);
/* The mean loss of each task that has targets in those sums, by name; NULL without named tasks. */
json_t *tasks_losses(const task_list *tasks, const json_t *sums);

/* The fields of each `spike` record, found alike by every replica. Updates `last`, an object of losses by task. */
json_t *tasks_find_spikes(const task_list *tasks, const json_t *sums, json_t *last);
/* Adds to a spike, which has its `step`, the records that did most for it, of all replicas, each of which must call
 * this. */
void tasks_blame_records(const task_list *tasks, const engine *from, const token_batch *batch,
                         averager_client *averager, json_t *spike);
