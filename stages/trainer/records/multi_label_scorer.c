/* Scores for several labels a record: each class is a choice between yes and no. */
#include "objectives/label_values.h"
#include "scorer.h"

enum { MOST_NAMED = 8 }; /* of a mistake's missed classes, and of its extra ones */

typedef struct {
    const json_t *classes;
    int64_t class_count;
    class_counts *counts;
} class_tally;

static void *open_tally(const json_t *classes) {
    class_tally *self = NEW(class_tally);
    const int64_t count = (int64_t)json_array_size(classes);
    *self = (class_tally){classes, count, NEW_ARRAY(class_counts, count)};
    return self;
}

static void close_tally(void *state) {
    class_tally *self = state;
    free(self->counts);
    free(self);
}

static bool add(void *state, const head_results *results, int64_t record) {
    class_tally *self = state;
    const record_values values = values_of_record(results, record);
    bool is_wrong = false;
    for (int64_t id = 0; id < values.count; id++) {
        const bool has = values_have_class(&values, id), predicts = values_predict_class(&values, id);
        self->counts[id].support += has;
        self->counts[id].predicted += predicts;
        self->counts[id].hits += has && predicts;
        is_wrong |= has != predicts;
    }
    return is_wrong;
}

static json_t *describe(const void *state, const head_results *results, int64_t record) {
    const class_tally *self = state;
    const record_values values = values_of_record(results, record);
    json_t *missed = json_array(), *extra = json_array();
    int64_t wrong = 0;
    for (int64_t id = 0; id < values.count; id++) {
        const bool has = values_have_class(&values, id);
        if (has == values_predict_class(&values, id))
            continue;
        wrong++;
        if (json_array_size(has ? missed : extra) < MOST_NAMED)
            json_array_append_new(has ? missed : extra, scorer_class_name(self->classes, id));
    }
    return json_build("{so so sI}", "missed", missed, "extra", extra, "wrong", wrong);
}

/* For each entry of the table, as scikit-learn's multilabel_confusion_matrix has it. */
static json_t *matrices_of(const class_tally *self, const json_t *table, int64_t records) {
    json_t *matrices = json_array(), *entry;
    size_t index;
    json_array_foreach (table, index, entry) {
        const class_counts *of = &self->counts[json_get_integer(entry, "id", 0)];
        const int64_t hits = (int64_t)of->hits, missed = (int64_t)of->support - hits,
                      extra = (int64_t)of->predicted - hits;
        json_array_append_new(matrices,
                              json_build("[[II] [II]]", records - hits - missed - extra, extra, missed, hits));
    }
    return matrices;
}

static void report(void *state, averager_client *averager, int64_t step, json_t *record) {
    class_tally *self = state;
    scorer_pool(averager, step, (double *)self->counts,
                self->class_count * (int64_t)(sizeof(class_counts) / sizeof(double)));
    class_counts all = {0};
    double f1_sum = 0;
    for (const class_counts *each = self->counts; each < self->counts + self->class_count; each++) {
        all = (class_counts){all.support + each->support, all.predicted + each->predicted, all.hits + each->hits};
        f1_sum += class_f1(each);
    }
    json_t *table = class_table(self->classes, self->counts);
    json_t *matrices = matrices_of(self, table, json_get_integer(record, "targets", 0));
    json_object_update_new(record, json_build("{so so so so}", "macro_f1",
                                              json_figure(f1_sum / (double)self->class_count), "micro_f1",
                                              json_figure(class_f1(&all)), "per_class", table, "confusion", matrices));
}

const scorer multi_label_scorer = {open_tally, close_tally, add, describe, report};
