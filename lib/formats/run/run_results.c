#include "formats/run/run_results.h"

#include <math.h>

#include "base/text.h"
#include "formats/run/run_records.h"

typedef struct {
    run_results *found;
    /* Nearly all records are steps, so only the last ones are parsed. */
    buffer last_steps[RESULTS_LAST_STEPS];
    size_t step_count;
    bool has_trained; /* since the last start */
    double start_time, last_time;
} reader;

static json_t *parse(const buffer *line) {
    return json_loadb(line->items, line->count, JSON_ALLOW_NUL, NULL);
}

static void keep(json_t **place, json_t *record) {
    json_decref(*place);
    *place = json_incref(record);
}

static void close_start(reader *self) {
    json_t *newest = self->has_trained ? parse(&self->last_steps[(self->step_count - 1) % RESULTS_LAST_STEPS]) : NULL;
    self->found->step = json_get_integer(newest, "step", self->found->step);
    const double seconds = fmax(self->last_time, json_get_figure(newest, "time")) - self->start_time;
    self->found->seconds += seconds > 0 && seconds < 1e15 ? seconds : 0;
    self->has_trained = false;
    json_decref(newest);
}

static void take_evaluation(reader *self, json_t *record) {
    run_results *found = self->found;
    if (!text_equal(json_get_text(record, "split"), "valid")) {
        keep(&found->test, record);
        return;
    }
    if (!self->step_count)
        return;
    const double loss = json_get_figure(record, "loss");
    keep(&found->last_valid, record);
    if (isfinite(loss) && !(loss >= json_get_figure(found->best_valid, "loss")))
        keep(&found->best_valid, record);
}

static void take_record(reader *self, json_t *record) {
    const char *event = json_get_text(record, "event");
    if (text_equal(event, "start")) {
        close_start(self);
        self->start_time = self->last_time = json_get_figure(record, "time");
        self->found->step = json_get_integer(record, "step", 0);
        self->found->steps = json_get_integer(record, "steps", 0);
    }
    if (text_equal(event, "eval"))
        take_evaluation(self, record);
    if (text_equal(event, "eval") || text_equal(event, "done") || text_equal(event, "stopped"))
        self->last_time = fmax(self->last_time, json_get_figure(record, "time"));
}

/* A quote within a text has a backslash before it, so no text can hold either spelling. */
static bool is_step(const char *line) {
    return strstr(line, "\"event\":\"step\"") || strstr(line, "\"event\": \"step\"");
}

static bool take_line(const char *line, size_t size, void *context) {
    reader *self = context;
    if (is_step(line)) {
        buffer *kept = &self->last_steps[self->step_count++ % RESULTS_LAST_STEPS];
        kept->count = 0;
        buffer_append(kept, line, size);
        self->has_trained = true;
        keep(&self->found->test, NULL); /* it was of earlier weights */
        return true;
    }
    json_t *record = json_loadb(line, size, JSON_ALLOW_NUL, NULL);
    take_record(self, record);
    json_decref(record);
    return true;
}

static double mean_of_last_losses(const reader *self) {
    const size_t count = MIN(self->step_count, (size_t)RESULTS_LAST_STEPS);
    double sum = 0;
    for (size_t i = 0; i < count; i++) {
        json_t *record = parse(&self->last_steps[i]);
        sum += json_get_figure(record, "loss");
        json_decref(record);
    }
    return count ? sum / (double)count : NAN;
}

bool run_results_read(const char *folder, run_results *out, error *err) {
    *out = (run_results){.loss = NAN};
    reader self = {out, .start_time = NAN, .last_time = NAN};
    const bool ok = run_records_each(folder, take_line, &self, err);
    close_start(&self);
    out->loss = mean_of_last_losses(&self);
    for (size_t i = 0; i < RESULTS_LAST_STEPS; i++)
        free(self.last_steps[i].items);
    return ok;
}

void run_results_free(run_results *self) {
    json_decref(self->best_valid), json_decref(self->last_valid), json_decref(self->test);
}
