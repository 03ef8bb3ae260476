/* What metrics.jsonl says of a run, kept up to date and in bounded memory, for `top` and `report`. */
#pragma once

#include "samples.h"
#include "series.h"
#include "stages/logger/console/view.h"
#include "stages/logger/journal/follower.h"
#include "step_line.h"

enum { HISTORY_TASKS = 16, HISTORY_WAITS = 16, HISTORY_NOTES = 50, HISTORY_LATEST = 16 };

typedef enum {
    CURVE_LOSS,
    CURVE_ACCURACY,
    CURVE_VALID_LOSS,
    CURVE_VALID_ACCURACY,
    CURVE_TEST_LOSS,
    CURVE_TEST_ACCURACY,
    CURVE_RATE,
    CURVE_GRAD_NORM,
    CURVE_THROUGHPUT,
    CURVE_DEVICE_BYTES,
    CURVE_HOST_BYTES,
    CURVE_BALANCE_LOSS,
    CURVE_PEAK_LOAD,
    CURVE_IDLE_EXPERTS,
    CURVE_COUNT
} curve_kind;

/* What only an evaluation of a classifier has. */
typedef enum { SCORE_MACRO_F1, SCORE_MICRO_F1, SCORE_RMSE, SCORE_PEARSON, SCORE_COUNT } score_kind;
typedef enum { SCORED_VALID, SCORED_TEST, SCORED_BEST_TEST, SCORED_COUNT } scored_split;

typedef enum {
    NOTE_RESTART,
    NOTE_SWAP,
    NOTE_SPIKE,
    NOTE_SKIP,
    NOTE_WARNING,
    NOTE_BAD_RECORD,
    NOTE_PAUSE, /* those from here on are routine */
    NOTE_CHECKPOINT,
    NOTE_EVAL,
    NOTE_START,
    NOTE_COUNT
} note_kind;

/* The records of one kind. */
typedef struct {
    series marks; /* counts all of them */
    json_t *kept; /* the first and the last HISTORY_NOTES, or NULL. Each has a `step` */
} notes;

typedef struct {
    char *name; /* printable */
    char *spelling;
    size_t spelling_bytes;
    series train, valid; /* a task's losses; of a stage, `train` is the seconds waited for it */
    double recent;       /* of a stage: see `recent_seconds` */
} named_series;

typedef VECTOR(named_series) named_series_list;

typedef struct {
    follower lines;
    step_line line;
    view view;

    bool has_step;
    int64_t step, epoch;              /* the newest */
    int64_t first_step, highest_step; /* of any record; while there is none, first_step is the greater */
    series curves[CURVE_COUNT];
    series valid_scores[SCORE_COUNT], test_scores[SCORE_COUNT];
    series null_losses;
    named_series_list tasks, waits;
    bool has_more_tasks;
    double best_valid_loss; /* NaN without one */
    int64_t best_valid_step;

    bool of_images; /* each of which counts as a token */
    double tokens, step_seconds, forward_seconds, backward_seconds, optimizer_seconds; /* sums */
    double recent_tokens, recent_seconds;          /* sums that decay over the next seconds of training */
    double earlier_seconds, start_time, last_time; /* see history_seconds */

    notes notes[NOTE_COUNT];
    json_t *start, *ending; /* the newest `start`, and the `done` or `stopped` after it; or NULL */
    json_t *finish;         /* that record, if the run has finished early; or NULL */
    sample_book samples;
    json_t *experts;              /* the newest such record, or NULL */
    json_t *scored[SCORED_COUNT]; /* a classifier's newest `eval` of each split, or NULL; the notes lack its lists */
    json_t *latest;               /* the last HISTORY_LATEST records other than `step`, `eval` and the large ones */
    json_t *restarts;             /* a process's name to the number of its `restart` records */
    int64_t unreadable_lines;
} history;

history *history_new(const char *run_folder);
void history_free(history *self);

/* Reads what is new, all of it again after a rollback, for `seconds` at most. Returns whether it reached the end. */
bool history_update(history *self, double seconds);

/* How long the run has trained, without the time between an end and the next start. */
double history_seconds(const history *self);
