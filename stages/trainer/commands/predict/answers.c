#include "answers.h"

#include <math.h>

#include "base/file.h"
#include "compute/kernels.h"

typedef struct {
    int64_t *ranked;       /* all classes, the likeliest first */
    double *probabilities; /* by class */
    int64_t chosen;        /* how many of `ranked` are the answer */
} ranking;

static int64_t class_count(const answer_rules *rules) {
    return (int64_t)json_array_size(rules->classes);
}

static const char *class_name(const answer_rules *rules, int64_t id) {
    return json_string_value(json_array_get(rules->classes, (size_t)id));
}

static int64_t fixed_label_count(const answer_rules *rules) {
    return MIN(MAX(rules->top, 1), class_count(rules));
}

static int likeliest_first(const void *a, const void *b, void *context) {
    const float *logits = context;
    const int64_t x = *(const int64_t *)a, y = *(const int64_t *)b;
    if (isnan(logits[x]) || isnan(logits[y]))
        return isnan(logits[x]) == isnan(logits[y]) ? (x > y) - (x < y) : isnan(logits[x]) ? 1 : -1;
    return softmax_precedes(logits[y], y, logits[x], x) - softmax_precedes(logits[x], x, logits[y], y);
}

static ranking rank(const answer_rules *rules, const float *logits) {
    const int64_t classes = class_count(rules);
    const bool are_several = rules->problem == HEAD_MULTI_LABEL;
    ranking made = {NEW_ARRAY(int64_t, classes), .probabilities = NEW_ARRAY(double, classes)};
    for (int64_t id = 0; id < classes; id++)
        made.ranked[id] = id;
    qsort_r(made.ranked, (size_t)classes, sizeof *made.ranked, likeliest_first, (void *)logits);
    const double greatest = logits[made.ranked[0]];
    double sum = 0;
    for (int64_t id = 0; id < classes; id++)
        sum += exp(logits[id] - greatest);
    for (int64_t id = 0; id < classes; id++) {
        made.probabilities[id] = are_several ? 1 / (1 + exp(-(double)logits[id])) : exp(logits[id] - greatest) / sum;
        made.chosen += made.probabilities[id] > rules->threshold;
    }
    if (!are_several || rules->top)
        made.chosen = fixed_label_count(rules);
    return made;
}

static void ranking_free(ranking *self) {
    free(self->ranked);
    free(self->probabilities);
}

static json_t *chosen_names(const answer_rules *rules, const ranking *order) {
    json_t *names = json_array();
    for (int64_t place = 0; place < order->chosen; place++)
        json_array_append_new(names, json_text(class_name(rules, order->ranked[place])));
    return names;
}

/* ---- Lines for people ---- */

static void print_values(const answer_rules *rules, const float *logits, buffer *line) {
    for (int64_t id = 0; id < class_count(rules); id++)
        if (class_count(rules) == 1)
            buffer_print(line, "%.6g", (double)logits[id]);
        else
            buffer_print(line, "%s%s  %.6g", id ? ", " : "", class_name(rules, id), (double)logits[id]);
}

static void print_line(const char *file, buffer *line) {
    char *harmless = text_printable(line->items, line->count, false);
    char *name = file ? text_printable(file, strlen(file), false) : NULL;
    printf("%s%s%s\n", name ? name : "", name ? ": " : "", harmless);
    free(harmless);
    free(name);
    line->count = 0;
}

/* Each text gets as many lines as any other, so that the answers stay beside their texts. */
void answer_print(const answer_rules *rules, const char *file, const float *logits) {
    const bool is_one_line = head_problem_has_values(rules->problem);
    buffer line = {0};
    ranking order = logits && rules->problem != HEAD_REGRESSION ? rank(rules, logits) : (ranking){0};
    if (logits && rules->problem == HEAD_REGRESSION)
        print_values(rules, logits, &line);
    for (int64_t place = 0; place < order.chosen; place++) {
        const int64_t id = order.ranked[place];
        buffer_print(&line, "%s%s  %.4f", line.count ? ", " : "", class_name(rules, id), order.probabilities[id]);
        if (!is_one_line)
            print_line(file, &line);
    }
    for (int64_t left = is_one_line ? 1 : fixed_label_count(rules) - order.chosen; left > 0; left--)
        print_line(file, &line);
    ranking_free(&order);
    free(line.items);
}

/* ---- JSON lines ---- */

/* The probabilities, or without them the logits. */
static json_t *by_class(const answer_rules *rules, const double *probabilities, const float *logits) {
    json_t *figures = json_object();
    for (int64_t id = 0; id < class_count(rules); id++) {
        const char *name = class_name(rules, id); /* ImageNet has two classes called crane. */
        char *key = json_object_get(figures, name) ? text_format("%s (%" PRId64 ")", name, id) : text_copy(name);
        json_object_set_new(figures, key, json_figure(probabilities ? probabilities[id] : logits[id]));
        free(key);
    }
    return figures;
}

static json_t *describe_values(const answer_rules *rules, const float *logits) {
    if (class_count(rules) == 1)
        return json_build("{so}", "value", logits ? json_figure(logits[0]) : json_null());
    return json_build("{so}", "values", logits ? by_class(rules, NULL, logits) : json_null());
}

static json_t *describe_labels(const answer_rules *rules, const float *logits) {
    const bool are_several = rules->problem == HEAD_MULTI_LABEL;
    ranking order = logits ? rank(rules, logits) : (ranking){0};
    json_t *answer = json_object();
    if (!are_several)
        json_object_set_new(answer, "label", json_text(logits ? class_name(rules, order.ranked[0]) : NULL));
    if (are_several || rules->top)
        json_object_set_new(answer, "labels", logits ? chosen_names(rules, &order) : json_null());
    json_object_set_new(answer, "probabilities", logits ? by_class(rules, order.probabilities, logits) : json_null());
    json_object_set_new(answer, "logits", logits ? by_class(rules, NULL, logits) : json_null());
    ranking_free(&order);
    return answer;
}

void answer_print_json(const answer_rules *rules, const char *file, const float *logits) {
    json_t *answer = json_build("{so*}", "file", file ? json_text(file) : NULL);
    json_object_update_new(answer,
                           (rules->problem == HEAD_REGRESSION ? describe_values : describe_labels)(rules, logits));
    json_print(answer);
    json_decref(answer);
}

/* ---- Columns ---- */

json_t *answer_columns(const answer_rules *rules) {
    if (rules->problem == HEAD_REGRESSION)
        return class_count(rules) == 1 ? json_build("[s]", "value") : json_deep_copy(rules->classes);
    if (rules->problem == HEAD_MULTI_LABEL)
        return json_build("[ss]", "labels", "probabilities");
    json_t *names = json_build("[ss]", "label", "probability");
    for (int64_t place = 2; place <= fixed_label_count(rules); place++) {
        json_array_append_new(names, json_sprintf("label_%" PRId64, place));
        json_array_append_new(names, json_sprintf("probability_%" PRId64, place));
    }
    return names;
}

/* Further digits of a float32's result are noise. */
static json_t *rounded(double value) {
    char text[32];
    snprintf(text, sizeof text, "%.7g", value);
    return json_figure(strtod(text, NULL));
}

json_t *answer_values(const answer_rules *rules, const float *logits) {
    if (!logits)
        return json_null();
    json_t *values = json_array();
    if (rules->problem == HEAD_REGRESSION) {
        for (int64_t id = 0; id < class_count(rules); id++)
            json_array_append_new(values, rounded(logits[id]));
        return values;
    }
    ranking order = rank(rules, logits);
    for (int64_t place = 0; place < order.chosen; place++) {
        if (rules->problem != HEAD_MULTI_LABEL)
            json_array_append_new(values, json_text(class_name(rules, order.ranked[place])));
        json_array_append_new(values, rounded(order.probabilities[order.ranked[place]]));
    }
    if (rules->problem == HEAD_MULTI_LABEL)
        values = json_build("[oo]", chosen_names(rules, &order), values);
    ranking_free(&order);
    return values;
}
