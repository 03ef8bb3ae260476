/* The loss of each named task, and spikes: a task's loss over three times its last. Data without named tasks is one. */
#pragma once

#include "stages/trainer/loop/engine.h"
#include "stages/trainer/reduce/averager_client.h"

typedef struct {
    const json_t *names, *files; /* the loader's lists; either may be NULL */
} task_list;

/* Zeros, with room for each task's sums. */
step_summary tasks_new_summary(const task_list *tasks);
/* Adds each task's share of the batch that the engine last collected. */
void tasks_add_sums(const task_list *tasks, const engine *from, const data_batch *batch, step_summary *summary);
/* The mean loss of each task that has targets in the total, by name; NULL without named tasks. */
json_t *tasks_losses(const task_list *tasks, const step_summary *total);

/* The fields of each `spike` record, found alike by every replica. Updates `last`, an object of losses by task. */
json_t *tasks_find_spikes(const task_list *tasks, const step_summary *total, json_t *last);
/* Adds to a spike, which has its `step`, the records that did most for it, of all replicas, each of which must call
 * this. */
void tasks_blame_records(const task_list *tasks, const engine *from, const data_batch *batch, averager_client *averager,
                         json_t *spike);
