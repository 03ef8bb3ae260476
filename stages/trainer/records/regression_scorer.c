/* Scores for a regression. Spreads are summed around the means, by Welford's rule, since labels may lie far from 0. */
#include <math.h>

#include "objectives/label_values.h"
#include "scorer.h"

typedef struct {
    double label, output;
} centre;

/* Sums over the records: of the squared error, and of the products of deviations from a centre. */
typedef struct {
    double error, labels, outputs, both;
} squares;

typedef struct {
    const json_t *classes;
    int64_t class_count;
    double records;
    centre *means;
    squares *sums; /* around those means */
} moments;

static void *open_moments(const json_t *classes) {
    moments *self = NEW(moments);
    const int64_t count = (int64_t)json_array_size(classes);
    *self = (moments){classes, count, 0, NEW_ARRAY(centre, count), NEW_ARRAY(squares, count)};
    return self;
}

static void close_moments(void *state) {
    moments *self = state;
    free(self->means);
    free(self->sums);
    free(self);
}

static bool add(void *state, const head_results *results, int64_t record) {
    moments *self = state;
    const record_values values = values_of_record(results, record);
    bool is_wrong = false;
    self->records++;
    for (int64_t id = 0; id < values.count; id++) {
        centre *mean = &self->means[id];
        squares *sums = &self->sums[id];
        const double label = values.wanted[id], output = values.outputs[id];
        const centre away = {label - mean->label, output - mean->output};
        mean->label += away.label / self->records;
        mean->output += away.output / self->records;
        sums->error += (output - label) * (output - label);
        sums->labels += away.label * (label - mean->label);
        sums->outputs += away.output * (output - mean->output);
        sums->both += away.label * (output - mean->output);
        is_wrong |= output != label;
    }
    return is_wrong;
}

/* Of several numbers, the one that is furthest off. */
static json_t *describe(const void *state, const head_results *results, int64_t record) {
    const moments *self = state;
    const record_values values = values_of_record(results, record);
    int64_t worst = 0;
    for (int64_t id = 1; id < values.count; id++)
        if (fabsf(values.outputs[id] - values.wanted[id]) > fabsf(values.outputs[worst] - values.wanted[worst]))
            worst = id;
    return json_build("{so* so so}", "class", values.count > 1 ? scorer_class_name(self->classes, worst) : NULL,
                      "label", json_figure(values.wanted[worst]), "predicted", json_figure(values.outputs[worst]));
}

/* Moves this trainer's sums to the means of all records, where they can be added to the others'. */
static void pool(moments *self, averager_client *averager, int64_t step, double all_records) {
    centre *totals = NEW_ARRAY(centre, self->class_count);
    for (int64_t id = 0; id < self->class_count; id++)
        totals[id] = (centre){self->records * self->means[id].label, self->records * self->means[id].output};
    scorer_pool(averager, step, (double *)totals, self->class_count * (int64_t)(sizeof(centre) / sizeof(double)));
    for (int64_t id = 0; id < self->class_count; id++) {
        const centre away = {self->means[id].label - totals[id].label / all_records,
                             self->means[id].output - totals[id].output / all_records};
        self->sums[id].labels += self->records * away.label * away.label;
        self->sums[id].outputs += self->records * away.output * away.output;
        self->sums[id].both += self->records * away.label * away.output;
    }
    scorer_pool(averager, step, (double *)self->sums, self->class_count * (int64_t)(sizeof(squares) / sizeof(double)));
    free(totals);
}

/* NaN if the labels or the outputs are all equal. */
static double correlation(const squares *of) {
    const double ratio = of->both / (sqrt(of->labels) * sqrt(of->outputs));
    return isfinite(ratio) ? fmax(-1, fmin(ratio, 1)) : NAN;
}

static void report(void *state, averager_client *averager, int64_t step, json_t *record) {
    moments *self = state;
    const double records = json_get_figure(record, "targets"), count = (double)self->class_count;
    pool(self, averager, step, records);
    json_t *table = self->class_count > 1 ? json_array() : NULL;
    double rmse_sum = 0, pearson_sum = 0;
    for (int64_t id = 0; id < self->class_count; id++) {
        const double rmse = sqrt(self->sums[id].error / records), pearson = correlation(&self->sums[id]);
        rmse_sum += rmse;
        pearson_sum += pearson;
        if (table && id < MOST_LISTED_CLASSES)
            json_array_append_new(table,
                                  json_build("{sI so so so}", "id", id, "class", scorer_class_name(self->classes, id),
                                             "rmse", json_figure(rmse), "pearson", json_figure(pearson)));
    }
    json_object_update_new(record, json_build("{so so so*}", "rmse", json_figure(rmse_sum / count), "pearson",
                                              json_figure(pearson_sum / count), "per_class", table));
}

const scorer regression_scorer = {open_moments, close_moments, add, describe, report};
