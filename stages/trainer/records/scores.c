#include "scores.h"

#include <math.h>

#include "scorer.h"

typedef struct {
    double loss;
    int64_t file, line;
    json_t *details; /* the scorer's */
} mistake;

struct scores {
    const scorer *kind;
    void *state;
    const json_t *classes, *files;
    int64_t replica;
    size_t mistake_count;
    mistake worst[MOST_MISTAKES + 1]; /* the worst first; the last place is for the one that drops out */
};

scores *scores_new(const model_tuning *tuning, const json_t *files, int64_t replica) {
    if (!tuning->classes)
        return NULL;
    scores *self = NEW(scores);
    self->kind = tuning->problem == HEAD_MULTI_LABEL  ? &multi_label_scorer
                 : tuning->problem == HEAD_REGRESSION ? &regression_scorer
                                                      : &single_label_scorer;
    self->state = self->kind->open(tuning->classes);
    self->classes = tuning->classes;
    self->files = files;
    self->replica = replica;
    return self;
}

static void forget_mistakes(scores *self) {
    while (self->mistake_count)
        json_decref(self->worst[--self->mistake_count].details);
}

void scores_free(scores *self) {
    if (!self)
        return;
    forget_mistakes(self);
    self->kind->close(self->state);
    free(self);
}

static bool is_worse(const mistake *a, const mistake *b) {
    if (a->loss != b->loss)
        return a->loss > b->loss;
    return a->file != b->file ? a->file < b->file : a->line < b->line;
}

static bool is_among_worst(const scores *self, const mistake *found) {
    return isfinite(found->loss) &&
           (self->mistake_count < MOST_MISTAKES || is_worse(found, &self->worst[MOST_MISTAKES - 1]));
}

/* Takes over its details. */
static void keep(scores *self, mistake found) {
    size_t place = self->mistake_count++;
    for (; place > 0 && is_worse(&found, &self->worst[place - 1]); place--)
        self->worst[place] = self->worst[place - 1];
    self->worst[place] = found;
    if (self->mistake_count > MOST_MISTAKES)
        json_decref(self->worst[--self->mistake_count].details);
}

void scores_add(scores *self, const engine *from, const data_batch *batch) {
    if (!self || from->tally.abandoned)
        return;
    const head_results results = engine_head_results(from, batch);
    const int32_t *file_of = batch_integers(batch, &files_array), *line_of = batch_integers(batch, &lines_array);
    for (int64_t record = 0; record < batch->record_count; record++) {
        if (!self->kind->add(self->state, &results, record) || !file_of)
            continue;
        mistake found = {from->results.items[record].sum, file_of[record], line_of[record], NULL};
        if (!is_among_worst(self, &found))
            continue;
        found.details = self->kind->describe(self->state, &results, record);
        keep(self, found);
    }
}

/* Each travels as a peak: its loss, under the name [FILE, LINE, DETAILS, REPLICA, PLACE] in JSON. The last two keep
 * apart records that share a line and are wrong in the same way. */
static void pool_mistakes(scores *self, averager_client *averager, int64_t step) {
    json_t *peaks = json_object(), *loss;
    for (const mistake *each = self->worst; each < self->worst + self->mistake_count; each++) {
        json_t *entry = json_build("[I I O I I]", each->file, each->line, each->details, self->replica,
                                   (int64_t)(each - self->worst));
        buffer name = {0};
        json_append(&name, entry, 0);
        json_object_set_new(peaks, name.items, json_figure(each->loss));
        free(name.items);
        json_decref(entry);
    }
    forget_mistakes(self);
    peaks = averager_client_peaks(averager, step, "mistakes", peaks);
    const char *name;
    json_object_foreach (peaks, name, loss) {
        json_t *entry = json_loads(name, 0, NULL);
        mistake found = {.loss = json_number_value(loss)};
        if (entry && json_take(entry, &(error){0}, "a mistake", "[I I O *]", &found.file, &found.line, &found.details))
            keep(self, found);
        json_decref(entry);
    }
    json_decref(peaks);
}

void scores_report(scores *self, averager_client *averager, int64_t step, json_t *record) {
    if (!self)
        return;
    json_object_set_new(record, "classes", json_integer((json_int_t)json_array_size(self->classes)));
    self->kind->report(self->state, averager, step, record);
    if (!self->files)
        return;
    pool_mistakes(self, averager, step);
    json_t *list = json_array();
    for (const mistake *each = self->worst; each < self->worst + self->mistake_count; each++) {
        json_t *entry = json_build("{sO? sI so}", "file", json_array_get(self->files, (size_t)each->file), "line",
                                   each->line, "loss", json_figure(each->loss));
        json_object_update(entry, each->details);
        json_array_append_new(list, entry);
    }
    json_object_set_new(record, "mistakes", list);
}
