/* Scores for one label a record. All follow from the confusion matrix. That may have billions of cells, so only those
 * that occur are kept, and they are pooled a part at a time. */
#include <math.h>

#include "base/file.h"
#include "base/random.h"
#include "scorer.h"

enum { CELLS_A_ROUND = 1 << 14 };

typedef struct {
    int64_t index; /* label * classes + prediction */
    int64_t count;
} cell;

typedef VECTOR(cell) cell_list;

typedef struct {
    const json_t *classes;
    int64_t class_count;
    cell_list own;       /* an index may stand more than once */
    size_t merged_count; /* how long that list was after the last merge */
} confusion;

static void *open_confusion(const json_t *classes) {
    confusion *self = NEW(confusion);
    *self = (confusion){classes, .class_count = (int64_t)json_array_size(classes)};
    return self;
}

static void close_confusion(void *state) {
    confusion *self = state;
    free(self->own.items);
    free(self);
}

static int by_index(const void *a, const void *b) {
    const cell *x = a, *y = b;
    return (x->index > y->index) - (x->index < y->index);
}

static int most_first(const void *a, const void *b) {
    const cell *x = a, *y = b;
    return x->count != y->count ? (x->count < y->count ? 1 : -1) : by_index(a, b);
}

static void sort_cells(cell_list *cells, int (*order)(const void *, const void *)) {
    if (cells->count)
        qsort(cells->items, cells->count, sizeof *cells->items, order);
}

static void merge_equal_cells(confusion *self) {
    sort_cells(&self->own, by_index);
    size_t count = 0;
    EACH (each, &self->own) {
        if (count && self->own.items[count - 1].index == each->index)
            self->own.items[count - 1].count += each->count;
        else
            self->own.items[count++] = *each;
    }
    self->merged_count = self->own.count = count;
}

static bool add(void *state, const head_results *results, int64_t record) {
    confusion *self = state;
    const int64_t label = batch_integers(results->batch, &label_array)[record],
                  predicted = results->predictions[record];
    PUSH(&self->own, (cell){label * self->class_count + predicted, 1});
    if (self->own.count > 2 * self->merged_count + 1024)
        merge_equal_cells(self);
    return label != predicted;
}

static json_t *describe(const void *state, const head_results *results, int64_t record) {
    const confusion *self = state;
    return json_build("{so so so}", "label",
                      scorer_class_name(self->classes, batch_integers(results->batch, &label_array)[record]),
                      "predicted", scorer_class_name(self->classes, results->predictions[record]), "probability",
                      json_figure(1 / (double)results->statistics[record].sum));
}

/* What is kept of the pooled cells. */
typedef struct {
    class_counts *counts;
    int64_t *matrix; /* NULL if there are too many classes */
    cell_list most_confused;
} totals;

static void take_cell(const confusion *self, cell pooled, totals *out) {
    const int64_t label = pooled.index / self->class_count, predicted = pooled.index % self->class_count;
    out->counts[label].support += (double)pooled.count;
    out->counts[predicted].predicted += (double)pooled.count;
    if (label == predicted)
        out->counts[label].hits += (double)pooled.count;
    else
        PUSH(&out->most_confused, pooled);
    if (out->matrix)
        out->matrix[pooled.index] = pooled.count;
}

/* A cell travels under its index, in the round that a hash of the index picks. */
static void pool_cells(confusion *self, averager_client *averager, int64_t step, totals *out) {
    merge_equal_cells(self);
    const int64_t rounds =
        divide_up(averager_client_sum(averager, step, "scores", "cells", (int64_t)self->own.count), CELLS_A_ROUND);
    for (int64_t round = 0; round < rounds; round++) {
        json_t *sums = json_object(), *count;
        EACH (each, &self->own)
            if (random_mix((uint64_t)each->index) % (uint64_t)rounds == (uint64_t)round)
                json_object_set_new(sums, path_format("%" PRId64, each->index).text, json_integer(each->count));
        sums = averager_client_sums(averager, step, "scores", sums);
        const char *name;
        json_object_foreach (sums, name, count) {
            char *end;
            const int64_t index = strtoll(name, &end, 10);
            if (!*end && index >= 0 && index < self->class_count * self->class_count)
                take_cell(self, (cell){index, llround(json_number_value(count))}, out);
        }
        json_decref(sums);
        sort_cells(&out->most_confused, most_first);
        out->most_confused.count = MIN(out->most_confused.count, MOST_CONFUSED_PAIRS);
    }
}

/* As in scikit-learn, a class that is neither a label nor a prediction does not count. */
static double macro_f1(const class_counts *counts, int64_t class_count) {
    double sum = 0, present = 0;
    for (const class_counts *each = counts; each < counts + class_count; each++) {
        sum += class_f1(each);
        present += each->support + each->predicted > 0;
    }
    return sum / present;
}

static json_t *matrix_json(const int64_t *matrix, int64_t size) {
    json_t *rows = json_array();
    for (int64_t label = 0; label < size; label++) {
        json_t *row = json_array();
        for (int64_t predicted = 0; predicted < size; predicted++)
            json_array_append_new(row, json_integer(matrix[label * size + predicted]));
        json_array_append_new(rows, row);
    }
    return rows;
}

static void report(void *state, averager_client *averager, int64_t step, json_t *record) {
    confusion *self = state;
    const int64_t size = self->class_count;
    totals all = {NEW_ARRAY(class_counts, size),
                  .matrix = size <= MOST_MATRIX_CLASSES ? NEW_ARRAY(int64_t, size * size) : NULL};
    pool_cells(self, averager, step, &all);
    json_t *pairs = json_array();
    EACH (each, &all.most_confused)
        json_array_append_new(
            pairs, json_build("{so so sI}", "label", scorer_class_name(self->classes, each->index / size), "predicted",
                              scorer_class_name(self->classes, each->index % size), "count", each->count));
    json_object_update_new(record,
                           json_build("{so so so* so}", "macro_f1", json_figure(macro_f1(all.counts, size)),
                                      "per_class", class_table(self->classes, all.counts), "confusion",
                                      all.matrix ? matrix_json(all.matrix, size) : NULL, "most_confused", pairs));
    free(all.counts);
    free(all.matrix);
    free(all.most_confused.items);
}

const scorer single_label_scorer = {open_confusion, close_confusion, add, describe, report};
