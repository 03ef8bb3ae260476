#include "history.h"

#include <math.h>

#include "base/clock.h"

static const double fading_seconds = 5;

static const struct {
    const char *event;
    note_kind kind;
} noted[] = {
    {"restart", NOTE_RESTART}, {"swap", NOTE_SWAP},
    {"spike", NOTE_SPIKE},     {"skip", NOTE_SKIP},
    {"warning", NOTE_WARNING}, {"bad_record", NOTE_BAD_RECORD},
    {"pause", NOTE_PAUSE},     {"checkpoint", NOTE_CHECKPOINT},
    {"eval", NOTE_EVAL},       {"start", NOTE_START},
};

static void begin(history *self, const char *run_folder) {
    *self = (history){.lines = follower_new(run_folder),
                      .first_step = INT64_MAX,
                      .best_valid_loss = NAN,
                      .start_time = NAN,
                      .last_time = NAN,
                      .latest = json_array(),
                      .restarts = json_object()};
}

static void free_named(named_series_list *list) {
    EACH (each, list) {
        free(each->name), free(each->spelling);
        series_free(&each->train), series_free(&each->valid);
    }
    free(list->items);
}

static void release(history *self) {
    follower_free(&self->lines);
    step_line_free(&self->line);
    view_free(&self->view);
    for (int i = 0; i < CURVE_COUNT; i++)
        series_free(&self->curves[i]);
    for (int i = 0; i < NOTE_COUNT; i++)
        series_free(&self->notes[i].marks), json_decref(self->notes[i].kept);
    for (int i = 0; i < SCORE_COUNT; i++)
        series_free(&self->valid_scores[i]), series_free(&self->test_scores[i]);
    for (int i = 0; i < SCORED_COUNT; i++)
        json_decref(self->scored[i]);
    series_free(&self->null_losses);
    free_named(&self->tasks), free_named(&self->waits);
    json_decref(self->start), json_decref(self->ending), json_decref(self->latest), json_decref(self->restarts);
    json_decref(self->experts), json_decref(self->finish);
    sample_book_free(&self->samples);
}

history *history_new(const char *run_folder) {
    history *self = NEW(history);
    begin(self, run_folder);
    return self;
}

void history_free(history *self) {
    release(self);
    free(self);
}

/* NULL for a new name when the list is full. */
static named_series *find_named(named_series_list *list, size_t most, const char *name, size_t size) {
    EACH (each, list)
        if (each->spelling_bytes == size && memcmp(each->spelling, name, size) == 0)
            return each;
    if (list->count == most)
        return NULL;
    PUSH(list, (named_series){.name = text_printable(name, size, false),
                              .spelling = memcpy(NEW_ARRAY(char, size + 1), name, size),
                              .spelling_bytes = size});
    return &list->items[list->count - 1];
}

static named_series *find_task(history *self, const char *name, size_t size) {
    named_series *task = find_named(&self->tasks, HISTORY_TASKS, name, size);
    self->has_more_tasks |= !task;
    return task;
}

static bool is_step(double value) {
    return value >= 0 && value < 0x1p53;
}

static double amount(double value) {
    return value > 0 && value < 1e15 ? value : 0;
}

static void cover(history *self, int64_t step) {
    self->first_step = MIN(self->first_step, step);
    self->highest_step = MAX(self->highest_step, step);
}

static void pass_time(history *self, double time) {
    self->start_time = isnan(self->start_time) ? time : self->start_time;
    self->last_time = fmax(self->last_time, time);
}

double history_seconds(const history *self) {
    return fmax(self->earlier_seconds + amount(self->last_time - self->start_time), self->step_seconds);
}

static void take_timing(history *self, const step_line *line) {
    double seconds = amount(line->step_seconds), kept = exp(-seconds / fading_seconds);
    self->of_images |= line->images_per_second > 0;
    self->tokens += amount(line->tokens);
    self->step_seconds += seconds;
    self->forward_seconds += amount(line->forward_seconds);
    self->backward_seconds += amount(line->backward_seconds);
    self->optimizer_seconds += amount(line->optimizer_seconds);
    self->recent_tokens = self->recent_tokens * kept + amount(line->tokens);
    self->recent_seconds = self->recent_seconds * kept + seconds;
    EACH (stage, &self->waits)
        stage->recent = stage->recent > 1e-9 ? stage->recent * kept : 0;
    EACH (wait, &line->wait_seconds) {
        named_series *stage = find_named(&self->waits, HISTORY_WAITS, wait->name, wait->name_bytes);
        if (!stage)
            continue;
        series_add(&stage->train, self->step, amount(wait->value));
        stage->recent += amount(wait->value);
    }
    view_follow_step(&self->view, line->time, line->step_seconds);
    pass_time(self, line->time);
}

static void take_step(history *self, const step_line *line) {
    int64_t step = self->step = (int64_t)line->step;
    self->has_step = true;
    self->epoch = (int64_t)amount(line->epoch);
    cover(self, step);
    series_add(&self->curves[CURVE_LOSS], step, line->loss);
    series_add(&self->curves[CURVE_ACCURACY], step, line->accuracy);
    series_add(&self->curves[CURVE_RATE], step, line->lr);
    series_add(&self->curves[CURVE_GRAD_NORM], step, line->grad_norm);
    series_add(&self->curves[CURVE_THROUGHPUT], step, line->tokens_per_second);
    series_add(&self->curves[CURVE_DEVICE_BYTES], step, line->device_bytes);
    series_add(&self->curves[CURVE_HOST_BYTES], step, line->host_bytes);
    series_add(&self->curves[CURVE_BALANCE_LOSS], step, line->balance_loss);
    series_add(&self->curves[CURVE_PEAK_LOAD], step, line->peak_expert_load);
    series_add(&self->curves[CURVE_IDLE_EXPERTS], step, line->idle_expert_share);
    if (!isfinite(line->loss))
        series_add(&self->null_losses, step, 1);
    EACH (loss, &line->task_loss) {
        named_series *task = isfinite(loss->value) ? find_task(self, loss->name, loss->name_bytes) : NULL;
        if (task)
            series_add(&task->train, step, loss->value);
    }
    take_timing(self, line);
}

/* The lists are large, so they leave the record that the notes keep. */
static void take_scores(history *self, json_t *record, scored_split split, int64_t step) {
    static const char *const fields[SCORE_COUNT] = {"macro_f1", "micro_f1", "rmse", "pearson"};
    static const char *const lists[] = {"per_class", "confusion", "most_confused", "mistakes"};
    json_decref(self->scored[split]);
    self->scored[split] = json_copy(record);
    for (size_t i = 0; i < COUNT(lists); i++)
        json_object_del(record, lists[i]);
    for (int i = 0; i < SCORE_COUNT && split != SCORED_BEST_TEST; i++)
        series_add(split == SCORED_TEST ? &self->test_scores[i] : &self->valid_scores[i], step,
                   json_get_figure(record, fields[i]));
}

static void take_evaluation(history *self, json_t *record, int64_t step) {
    const bool is_test = text_equal(json_get_text(record, "split"), "test"),
               is_of_best = json_object_get(record, "best_step");
    if (json_object_get(record, "classes"))
        take_scores(self, record, is_of_best ? SCORED_BEST_TEST : is_test ? SCORED_TEST : SCORED_VALID, step);
    if (is_of_best) /* not of this step's weights */
        return;
    double loss = json_get_figure(record, "loss");
    series_add(&self->curves[is_test ? CURVE_TEST_LOSS : CURVE_VALID_LOSS], step, loss);
    series_add(&self->curves[is_test ? CURVE_TEST_ACCURACY : CURVE_VALID_ACCURACY], step,
               json_get_figure(record, "accuracy"));
    if (is_test)
        return;
    if (!isnan(loss) && !(loss >= self->best_valid_loss)) {
        self->best_valid_loss = loss;
        self->best_valid_step = step;
    }
    const char *name;
    json_t *value;
    json_object_foreach (json_object_get(record, "task_loss"), name, value) {
        named_series *task = json_is_number(value) ? find_task(self, name, strlen(name)) : NULL;
        if (task)
            series_add(&task->valid, step, json_number_value(value));
    }
}

static void take_start(history *self, json_t *record, int64_t step) {
    self->earlier_seconds += amount(self->last_time - self->start_time);
    self->start_time = self->last_time = json_get_figure(record, "time");
    self->step = step;
    self->recent_tokens = self->recent_seconds = 0;
    EACH (stage, &self->waits)
        stage->recent = 0;
    json_decref(self->start), json_decref(self->ending);
    self->start = json_incref(record);
    self->ending = NULL;
}

static void take_note(notes *self, json_t *record, int64_t step) {
    series_add(&self->marks, step, 1);
    if (!self->kept)
        self->kept = json_array();
    if (json_array_size(self->kept) == 2 * (size_t)HISTORY_NOTES)
        json_array_remove(self->kept, HISTORY_NOTES);
    json_object_set_new(record, "step", json_integer(step));
    json_array_append(self->kept, record);
}

static void take_record(history *self, json_t *record, const char *event) {
    double own_step = json_get_figure(record, "step");
    int64_t step = is_step(own_step) ? (int64_t)own_step : self->step;
    view_follow(&self->view, record);
    for (size_t i = 0; i < COUNT(noted); i++) {
        if (!text_equal(event, noted[i].event))
            continue;
        take_note(&self->notes[noted[i].kind], record, step);
        if (is_step(own_step))
            cover(self, step);
    }
    const char *stage = json_get_text(record, "stage");
    if (text_equal(event, "restart") && stage)
        json_object_set_new(self->restarts, stage, json_integer(json_get_integer(self->restarts, stage, 0) + 1));
    if (text_equal(event, "start"))
        take_start(self, record, step);
    if (text_equal(event, "finish")) {
        json_decref(self->finish);
        self->finish = json_incref(record);
    }
    if (text_equal(event, "done") || text_equal(event, "stopped")) {
        json_decref(self->ending);
        self->ending = json_incref(record);
        pass_time(self, json_get_figure(record, "time"));
    }
    if (text_equal(event, "eval")) {
        take_evaluation(self, record, step);
        pass_time(self, json_get_figure(record, "time"));
    } else if (text_equal(event, "sample")) {
        sample_book_add(&self->samples, record, step);
    } else if (text_equal(event, "experts")) {
        json_decref(self->experts);
        self->experts = json_incref(record);
    } else if (!text_equal(event, "inspect") && !text_equal(event, "profile")) {
        json_array_append(self->latest, record);
        if (json_array_size(self->latest) > HISTORY_LATEST)
            json_array_remove(self->latest, 0);
    }
}

static void take_line(history *self, const char *line, size_t size) {
    if (step_line_read(&self->line, line, size) && is_step(self->line.step)) {
        take_step(self, &self->line);
        return;
    }
    json_t *record = json_loadb(line, size, JSON_ALLOW_NUL, NULL);
    const char *event = json_get_text(record, "event");
    if (event && !text_equal(event, "step"))
        take_record(self, record, event);
    else
        self->unreadable_lines++;
    json_decref(record);
}

bool history_update(history *self, double seconds) {
    if (follower_is_stale(&self->lines)) {
        file_path folder = path_folder(self->lines.path.text);
        release(self);
        begin(self, folder.text);
    }
    double deadline = clock_seconds() + seconds;
    size_t size, count = 0;
    for (const char *line; (line = follower_next(&self->lines, &size));) {
        take_line(self, line, size);
        if (++count % 1024 == 0 && clock_seconds() > deadline)
            return false;
    }
    return true;
}
