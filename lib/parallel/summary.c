#include "parallel/summary.h"

step_summary summary_new(size_t task_count) {
    return (step_summary){.task_count = task_count, .tasks = task_count ? NEW_ARRAY(task_sums, task_count) : NULL};
}

void summary_free(step_summary *self) {
    free(self->tasks);
    free(self->counts.items);
    *self = (step_summary){0};
}

void summary_add_count(step_summary *self, size_t place, int64_t count) {
    while (self->counts.count <= place)
        PUSH(&self->counts, 0);
    self->counts.items[place] += count;
}

void summary_merge(step_summary *total, const step_summary *more) {
    CHECK(total->task_count == more->task_count);
    total->loss += more->loss;
    total->targets += more->targets;
    total->rows += more->rows;
    total->tokens += more->tokens;
    named_sums_merge(&total->named, &more->named);
    for (size_t task = 0; task < total->task_count; task++) {
        total->tasks[task].loss += more->tasks[task].loss;
        total->tasks[task].targets += more->tasks[task].targets;
    }
    for (size_t place = 0; place < more->counts.count; place++)
        summary_add_count(total, place, more->counts.items[place]);
    total->flops += more->flops;
    total->host_bytes += more->host_bytes;
    total->forward_bytes = MAX(total->forward_bytes, more->forward_bytes);
    total->backward_bytes = MAX(total->backward_bytes, more->backward_bytes);
    total->inspect |= more->inspect;
    total->abandoned |= more->abandoned;
    total->timed_out |= more->timed_out;
}

void summary_drop_rows(step_summary *self) {
    self->loss = self->targets = 0;
    self->rows = self->tokens = 0;
    self->named.count = 0;
    self->counts.count = 0;
    for (size_t task = 0; task < self->task_count; task++)
        self->tasks[task] = (task_sums){0};
}
