#include "tasks.h"

enum { SPIKE_RATIO = 3, MOST_BLAMED = 8 };

step_summary tasks_new_summary(const task_list *tasks) {
    return summary_new(json_array_size(tasks->names));
}

void tasks_add_sums(const task_list *tasks, const engine *from, const data_batch *batch, step_summary *summary) {
    const int32_t *task_of = batch_integers(batch, &tasks_array);
    for (int64_t record = 0; tasks->names && record < batch->record_count; record++) {
        const record_loss *result = &from->results.items[record];
        task_sums *sums = &summary->tasks[task_of[record]];
        sums->loss += result->sum;
        sums->targets += (double)result->count;
    }
}

json_t *tasks_losses(const task_list *tasks, const step_summary *total) {
    json_t *losses = tasks->names ? json_object() : NULL, *name;
    size_t task;
    json_array_foreach (tasks->names, task, name) {
        const task_sums *sums = &total->tasks[task];
        if (sums->targets > 0)
            json_object_set_new(losses, json_string_value(name), json_figure(sums->loss / sums->targets));
    }
    return losses;
}

json_t *tasks_find_spikes(const task_list *tasks, const step_summary *total, json_t *last) {
    json_t *losses =
        tasks->names ? tasks_losses(tasks, total) : json_build("{so}", "", json_figure(summary_mean_loss(total)));
    json_t *spikes = json_array(), *loss;
    const char *task;
    json_object_foreach (losses, task, loss) {
        if (json_is_null(loss))
            continue;
        if (json_number_value(loss) > SPIKE_RATIO * json_get_figure(last, task))
            json_array_append_new(spikes, json_build("{ss* sO sO}", "task", tasks->names ? task : NULL, "loss", loss,
                                                     "previous", json_object_get(last, task)));
        json_object_set(last, task, loss);
    }
    json_decref(losses);
    return spikes;
}

typedef struct {
    int file, line;
    double loss, excess; /* its mean, and what it added to the sum beyond the usual */
} suspect;

typedef VECTOR(suspect) suspect_list;

static int worst_first(const void *a, const void *b) {
    const suspect *x = a, *y = b;
    if (x->excess != y->excess)
        return x->excess < y->excess ? 1 : -1;
    return x->file != y->file ? x->file - y->file : x->line - y->line;
}

static void keep_worst(suspect_list *suspects) {
    if (suspects->count)
        qsort(suspects->items, suspects->count, sizeof *suspects->items, worst_first);
    suspects->count = MIN(suspects->count, MOST_BLAMED);
}

static suspect_list own_suspects(const task_list *tasks, const engine *from, const data_batch *batch,
                                 const json_t *spike) {
    const double previous = json_get_figure(spike, "previous");
    const int32_t *task_of = batch_integers(batch, &tasks_array), *file_of = batch_integers(batch, &files_array),
                  *line_of = batch_integers(batch, &lines_array);
    suspect_list found = {0};
    for (int64_t record = 0; tasks->files && record < batch->record_count; record++) {
        const record_loss *result = &from->results.items[record];
        const double targets = (double)result->count;
        bool of_task = !tasks->names || json_equal(json_array_get(tasks->names, (size_t)task_of[record]),
                                                   json_object_get(spike, "task"));
        if (of_task && result->sum > SPIKE_RATIO * previous * targets)
            PUSH(&found,
                 (suspect){file_of[record], line_of[record], result->sum / targets, result->sum - previous * targets});
    }
    keep_worst(&found);
    return found;
}

/* They travel as peaks, named FILE:LINE for the excess and FILE:LINE:loss. */
void tasks_blame_records(const task_list *tasks, const engine *from, const data_batch *batch, averager_client *averager,
                         json_t *spike) {
    suspect_list suspects = own_suspects(tasks, from, batch, spike);
    json_t *peaks = json_object(), *excess, *records = json_array();
    for (size_t i = suspects.count; i-- > 0;) { /* the worst part of a record stands */
        const suspect *each = &suspects.items[i];
        json_object_set_new(peaks, path_format("%d:%d", each->file, each->line).text, json_figure(each->excess));
        json_object_set_new(peaks, path_format("%d:%d:loss", each->file, each->line).text, json_figure(each->loss));
    }
    peaks = averager_client_peaks(averager, json_get_integer(spike, "step", 0), "spike", peaks);
    suspects.count = 0;
    const char *name;
    json_object_foreach (peaks, name, excess) {
        char *end;
        suspect found = {(int)strtol(name, &end, 10), .excess = json_number_value(excess)};
        found.line = *end ? (int)strtol(end + 1, &end, 10) : 0;
        found.loss = json_get_figure(peaks, path_format("%s:loss", name).text);
        if (!*end)
            PUSH(&suspects, found);
    }
    keep_worst(&suspects);
    EACH (each, &suspects)
        json_array_append_new(records,
                              json_build("{sO? si so}", "file", json_array_get(tasks->files, (size_t)each->file),
                                         "line", each->line, "loss", json_figure(each->loss)));
    json_object_set_new(spike, "records", records);
    json_decref(peaks);
    free(suspects.items);
}
